package pool

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// watcher is a user whose server answers pings after a delay.
type watcher struct {
	*Server
	delay atomic.Int64
	// others holds the delays of the other servers, by address. It never changes.
	others map[string]time.Duration
}

// These delays stand for servers that fail a ping at once.
const (
	refuses time.Duration = -1 - iota
	lostEtcd
)

func (*watcher) Reconsider(Standing) {}

func (w *watcher) Pinger() Pinger {
	return func(ctx context.Context, s *Server) (Fault, string) {
		delay := time.Duration(w.delay.Load())
		if s != w.Server {
			delay = w.others[s.Target().HostPort]
		}
		if fault := map[time.Duration]Fault{refuses: Unreachable, lostEtcd: NoStorage}[delay]; fault != None {
			return fault, ""
		}
		select {
		case <-time.After(delay):
			return None, ""
		case <-ctx.Done():
			return Silent, ""
		}
	}
}

// fallSilent lets the server send events and then stop, and returns the worst
// standing in the time after. Pings take as long as the delay.
func (w *watcher) fallSilent(delay, lasts time.Duration) (worst Standing) {
	w.delay.Store(int64(delay))
	for range 2 * busyEvents {
		w.Heard(true)
		time.Sleep(60 * time.Millisecond)
	}
	for end := time.Now().Add(lasts); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		worst = max(worst, w.Standing())
	}
	return worst
}

func members(first balancer.Health) snapshot.Snapshot {
	return snapshot.Snapshot{Members: []snapshot.Member{
		{Address: "a:1", Endpoint: balancer.Endpoint{Name: "a", Health: first}},
		{Address: "b:1", Endpoint: balancer.Endpoint{Name: "b", Weight: 1 << 30}},
		{Address: "c:1", Endpoint: balancer.Endpoint{Name: "c"}},
	}}
}

func TestAFalseAlarmMakesAClientWaryForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := New(Config{})
		defer p.Close()
		p.Update(members(balancer.Healthy))
		w := &watcher{Server: p.servers["a:1"]}
		w.Begin(w, true)
		const hiccup = 400 * time.Millisecond

		if got := w.fallSilent(hiccup, time.Second); got != Flee {
			t.Errorf("the first late ping gave standing %d", got)
		}
		before := w.pings.Load()
		for range 5 {
			if got := w.fallSilent(hiccup, 800*time.Millisecond); got != Keep {
				t.Errorf("a further late ping gave standing %d", got)
			}
		}
		if pings := w.pings.Load() - before; pings > 2 {
			t.Errorf("%d pings in ten wary seconds", pings)
		}

		w.fallSilent(0, wariness+idlePing)
		if got := w.fallSilent(hiccup, time.Second); got != Flee {
			t.Errorf("after a calm time, a late ping gave standing %d", got)
		}

		// Work that is overdue, such as a write, gets its ping all the same.
		before = w.pings.Load()
		w.Overdue(time.Now())
		if time.Sleep(busyPing); w.pings.Load() == before {
			t.Error("overdue work got no ping")
		}

		// Wariness does not delay what the control plane confirms.
		p.Update(members(balancer.Unhealthy))
		if got := w.fallSilent(time.Hour, 2500*time.Millisecond); got != Gone {
			t.Errorf("a server that both ends find silent has standing %d", got)
		}
	})
}

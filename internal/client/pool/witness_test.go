package pool

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

func TestAServerIsLeftOnlyIfAnotherIsNotInTheSameTrouble(t *testing.T) {
	const ms, never = time.Millisecond, time.Hour
	for name, test := range map[string]struct {
		// own, b and c are how long each takes over a ping. The client would move to b.
		own, b, c time.Duration
		lasts     time.Duration
		want      Standing
		// witnesses counts the pings to b and c.
		witnesses int64
	}{
		"a timely answer":            {own: 80 * ms, lasts: time.Second, want: Keep},
		"one hangs":                  {own: never, b: 20 * ms, lasts: 420 * ms, want: Flee, witnesses: 1},
		"one stays hung":             {own: never, b: 20 * ms, lasts: 2 * time.Second, want: Gone, witnesses: 1},
		"two hang":                   {own: never, b: never, c: 20 * ms, lasts: 2 * time.Second, want: Flee, witnesses: 2},
		"the next is dead":           {own: never, b: refuses, c: 20 * ms, lasts: 420 * ms, want: Flee, witnesses: 2},
		"all the others are dead":    {own: never, b: refuses, c: refuses, lasts: 2 * time.Second, want: Gone, witnesses: 2},
		"one loses etcd":             {own: lostEtcd, b: 20 * ms, lasts: 300 * ms, want: Abandon, witnesses: 1},
		"two lose etcd":              {own: lostEtcd, b: lostEtcd, c: 20 * ms, lasts: 300 * ms, want: Abandon, witnesses: 2},
		"all lose etcd":              {own: lostEtcd, b: lostEtcd, c: lostEtcd, lasts: 9 * time.Second, want: Keep, witnesses: 4},
		"all are busy":               {own: 800 * ms, b: 240 * ms, c: 240 * ms, lasts: 1100 * ms, want: Keep, witnesses: 1},
		"all pause":                  {own: 400 * ms, b: 320 * ms, c: 320 * ms, lasts: time.Second, want: Keep, witnesses: 1},
		"it is last out of a stall":  {own: 2500 * ms, b: 2000 * ms, c: 2000 * ms, lasts: 4 * time.Second, want: Keep, witnesses: 2},
		"it stays behind in a stall": {own: never, b: time.Second, c: time.Second, lasts: 3500 * ms, want: Flee, witnesses: 1},
		"all stall for long":         {own: never, b: never, c: never, lasts: 5 * time.Second, want: Keep, witnesses: 2},
		"none answers twice":         {own: never, b: never, c: never, lasts: 10 * time.Second, want: Gone, witnesses: 4},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := New(Config{})
				defer p.Close()
				p.Update(members(balancer.Healthy))
				w := &watcher{Server: p.servers["a:1"], others: map[string]time.Duration{"b:1": test.b, "c:1": test.c}}
				w.Begin(w, true)
				got := w.fallSilent(test.own, test.lasts)
				if witnesses := p.servers["b:1"].pings.Load() + p.servers["c:1"].pings.Load(); got != test.want || witnesses != test.witnesses {
					t.Errorf("standing %d after %d pings to the others, want %d after %d", got, witnesses, test.want, test.witnesses)
				}
			})
		})
	}
}

func TestAVerdictThatOutlastsItsFaultDoesNotHideTheLastGoodServer(t *testing.T) {
	for name, condemned := range map[string][]string{"as a witness": {"c:1"}, "when all are dead": {"a:1", "b:1", "c:1"}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := New(Config{})
				defer p.Close()
				p.Update(members(balancer.Healthy))
				w := &watcher{Server: p.servers["a:1"], others: map[string]time.Duration{"b:1": time.Hour}}
				w.delay.Store(int64(time.Hour))
				w.Heard(true)
				w.Begin(w, false)
				for _, address := range condemned {
					p.servers[address].Fail(Silent, "", nil)
				}
				time.Sleep(time.Millisecond)
				w.Overdue(time.Now())
				// This is less than any hold.
				time.Sleep(2 * time.Second)
				if c := p.servers["c:1"]; c.Health() == balancer.Dead || w.Standing() < Flee {
					t.Errorf("the good server is %s, and the hung one has standing %d", c.Health(), w.Standing())
				}
			})
		})
	}
}

func TestAFailedPingMayHaveMetARestartedServer(t *testing.T) {
	starting := func(context.Context, *Server) (Fault, string) { return Unready, "" }
	for name, ping := range map[string]func(*Server){
		"recheck": func(s *Server) { s.Recheck(t.Context(), starting) },
		"witness": func(s *Server) { s.testify(t.Context(), starting) },
		"vet":     func(s *Server) { s.Vet(t.Context(), starting) },
	} {
		p := New(Config{})
		p.Update(members(balancer.Healthy))
		s := p.Home()
		s.Vet(t.Context(), func(context.Context, *Server) (Fault, string) { return None, "" })
		if ping(s); s.Vetted() {
			t.Errorf("after a failed %s, the server's refusals would be believed", name)
		}
		p.Close()
	}
}

func TestAShortStallOfAllIsNotFollowedByABurstOfPings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := New(Config{})
		defer p.Close()
		p.Update(members(balancer.Healthy))
		home := &watcher{Server: p.servers["a:1"], others: map[string]time.Duration{"b:1": 700 * time.Millisecond}}
		home.delay.Store(int64(900 * time.Millisecond))
		home.Heard(true)
		home.Begin(home, false)
		start := time.Now().Add(time.Millisecond)
		time.Sleep(100 * time.Millisecond)
		home.Overdue(start)
		hedge := &watcher{Server: p.servers["b:1"]}
		hedge.Begin(hedge, false)
		// A second read is overdue while the ping is out.
		time.Sleep(300 * time.Millisecond)
		home.Overdue(start)
		time.Sleep(1500 * time.Millisecond)
		for address, want := range map[string]int64{"a:1": 1, "b:1": 1, "c:1": 0} {
			if got := p.servers[address].pings.Load(); got != want {
				t.Errorf("%s got %d pings, want %d", address, got, want)
			}
		}
		if time.Sleep(busyPing); home.pings.Load() != 2 {
			t.Error("the second read never got its ping")
		}
	})
}

func TestBeingAskedAsAWitnessDoesNotHideAHungServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := New(Config{})
		defer p.Close()
		p.Update(members(balancer.Healthy))
		// This one is slow enough to call a witness at each ping, but is never late.
		slow := &watcher{Server: p.servers["a:1"], others: map[string]time.Duration{"b:1": time.Hour}}
		slow.Begin(slow, true)
		slow.fallSilent(100*time.Millisecond, time.Second)
		hung := &watcher{Server: p.servers["b:1"]}
		hung.delay.Store(int64(time.Hour))
		hung.Heard(true)
		hung.Begin(hung, true)
		if slow.fallSilent(100*time.Millisecond, time.Second); hung.Standing() < Flee {
			t.Errorf("the hung server has standing %d", hung.Standing())
		}
	})
}

func TestAStallOfAllCostsEachServerOnePing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := New(Config{})
		defer p.Close()
		p.Update(members(balancer.Healthy))
		stalled := map[string]time.Duration{"a:1": time.Hour, "b:1": time.Hour, "c:1": time.Hour}
		// A read is hedged from each server to the next.
		for _, address := range []string{"a:1", "b:1", "c:1"} {
			w := &watcher{Server: p.servers[address], others: stalled}
			w.delay.Store(int64(time.Hour))
			w.Heard(true)
			w.Begin(w, false)
			time.Sleep(100 * time.Millisecond)
		}
		time.Sleep(idlePing - time.Second)
		for _, s := range p.Status() {
			if s.Pings != 1 || s.Health != balancer.Healthy {
				t.Errorf("%s is %s after %d pings", s.Advertised, s.Health, s.Pings)
			}
		}
	})
}

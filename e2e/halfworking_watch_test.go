package e2e

import (
	"testing"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/halfworking"
	"github.com/apilb/apilb/e2e/traffic"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

func TestWatchesOnAStuckCache(t *testing.T) {
	// Most of its time is spent waiting for the quiet watches. No other parallel test may use the shared cluster.
	t.Parallel()
	t.Run("one", watchesLeaveOneStuckCache)
	undisturbed(t, "all", watchesStayIfAllCachesAreStuck)
}

func watchesLeaveOneStuckCache(t *testing.T) {
	const clients, quietLimit = 2, 2 * time.Minute
	c := shared(t)
	victim := c.Servers[0]
	quiet := halfworking.QuietWatchers(t, c, halfworking.On(victim), clients, plainAndSeeing...)
	busy := halfworking.BusyWatchers(t, c, halfworking.On(victim), clients, plainAndSeeing...)
	operator := newOperator(t, busy.Field.XDS)

	heal := halfworking.StuckCache.Inject(t, victim)
	busy.Mark()
	quiet.Mark()
	delivers := func(name string, w *halfworking.Watchers, limit time.Duration) {
		t.Helper()
		w.AwaitDelivery(limit, seeing...)
		for _, contender := range plainAndSeeing {
			stale, waited := w.Delivery(contender)
			t.Logf("%s watches of %s: %d of %d are stale, and the longest wait was %v", name, contender, stale, clients, waited.Round(10*time.Millisecond))
			if contender == halfworking.Plain && stale != clients {
				t.Errorf("the fault spared plain client-go, so it proves nothing")
			} else if contender != halfworking.Plain && stale > 0 {
				t.Errorf("the %s watches of %s did not leave", name, contender)
			}
		}
	}
	delivers("busy", busy, traffic.UnhedgedWait)
	operator.isTold(t, victim, cause{apilbv1.ProblemKind_PROBLEM_KIND_REPORTED, "watch configmaps"})
	delivers("quiet", quiet, quietLimit)
	cluster.Must(t, victim.Ready(t.Context()))

	// The stuck server now sends all that it held, none of which may be delivered again.
	heal()
	busy.Await()
	quiet.Mark()
	quiet.AwaitDelivery(cluster.Patience, plainAndSeeing...)
	busy.Finish().Allowing(traffic.UnhedgedWait).Keeps(t, string(halfworking.Reading), string(halfworking.ClientLB))
	for _, contender := range seeing {
		if stale, _ := quiet.Delivery(contender); stale > 0 {
			t.Errorf("%d quiet watches of %s got no event after the fault", stale, contender)
		}
	}
	quiet.Finish().Allowing(quietLimit).Keeps(t, string(halfworking.Reading), string(halfworking.ClientLB))
}

func watchesStayIfAllCachesAreStuck(t trial) {
	c := shared(t.T)
	busy := halfworking.BusyWatchers(t, c, halfworking.Spread(c), len(c.Servers), sideBySide...)
	since := time.Now()
	heal := halfworking.StuckCache.InjectAll(t, c.Servers...)
	busy.Mark()
	cluster.Sleep(t, 10*time.Second)
	t.skipIfStarved(since, busy.Field.XDS)
	for _, contender := range sideBySide {
		if stale, _ := busy.Delivery(contender); stale != len(c.Servers) {
			t.Errorf("only %d watches of %s are stale, so the fault proves nothing", stale, contender)
		}
	}
	publishedNoChange(t, since, busy.Field.XDS)

	heal()
	busy.Await()
	h := busy.Finish().Allowing(cluster.Patience)
	for _, contender := range sideBySide {
		h.Keeps(t, string(contender))
		if cut := h.Between(string(contender), since, h.End).CutWatches; cut > 0 {
			t.Errorf("%d watches of %s were cut", cut, contender)
		}
	}
}

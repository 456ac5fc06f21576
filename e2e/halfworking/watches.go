package halfworking

import (
	"slices"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

// StuckCache is the fault that Watchers meet.
var StuckCache = cluster.StallResource("configmaps")

// Watchers are clients that do nothing but watch one ConfigMap. Each contender is a group of the run.
type Watchers struct {
	*traffic.Run
	// Field is theirs alone, so that they learn nothing from other clients of a proxy.
	Field *Field

	quiet   bool
	clients map[Contender][]*traffic.Client
	// since is when the fault began, and seen the newest stamp from before it.
	since time.Time
	seen  int64
}

// BusyWatchers get five events a second. It returns when they have had some seconds of that.
func BusyWatchers(t cluster.T, c *cluster.Cluster, place Placement, clients int, contenders ...Contender) *Watchers {
	t.Helper()
	w := watch(NewField(t, c, place, Workload{}), traffic.Start(t, c), clients, contenders)
	w.Await()
	cluster.Sleep(t, 3*time.Second)
	return w
}

// QuietWatchers get no event until Mark.
func QuietWatchers(t cluster.T, c *cluster.Cluster, place Placement, clients int, contenders ...Contender) *Watchers {
	t.Helper()
	w := watch(NewField(t, c, place, Workload{}), traffic.StartEvery(t, c, time.Hour), clients, contenders)
	w.quiet = true
	for contender, clients := range w.clients {
		for _, client := range clients {
			cluster.Eventually(t, string(contender)+" watches", func() error {
				record := client.Record()
				return cluster.Expect(len(record.Events) > 0 && len(record.Watches) > 0, "it has not begun")
			})
		}
	}
	return w
}

// watch has every other client list first, and the rest stream their list.
func watch(f *Field, run *traffic.Run, clients int, contenders []Contender) *Watchers {
	w := &Watchers{Run: run, Field: f, clients: map[Contender][]*traffic.Client{}}
	for _, contender := range contenders {
		for n := range clients {
			w.clients[contender] = append(w.clients[contender], run.Add(string(contender), f.Config(contender, n), traffic.Mix{ClassicList: n%2 == 1}))
		}
	}
	return w
}

// Mark notes that the fault has just begun. Quiet watchers are then owed three events, and no more come.
func (w *Watchers) Mark() {
	w.since, w.seen = time.Now(), int64(len(w.Peek().Stamps))
	if !w.quiet {
		// One more may have been on its way.
		w.seen++
		return
	}
	for range 3 {
		w.Stamp()
	}
}

// Delivery returns how many of a contender's clients have had no event that was written after Mark, and
// the longest that any waited for one. For those that still wait, that is the time so far.
func (w *Watchers) Delivery(contender Contender) (stale int, longest time.Duration) {
	for _, client := range w.clients[contender] {
		events, at := client.Record().Events, time.Now()
		if i := slices.IndexFunc(events, func(e traffic.Event) bool { return e.Stamp > w.seen }); i >= 0 {
			at = events[i].At
		} else {
			stale++
		}
		longest = max(longest, at.Sub(w.since))
	}
	return stale, longest
}

// AwaitDelivery returns when no client of the contenders is stale, or when the fault has lasted for a time.
func (w *Watchers) AwaitDelivery(limit time.Duration, contenders ...Contender) {
	for _, contender := range contenders {
		for stale, _ := w.Delivery(contender); stale > 0 && time.Since(w.since) < limit; stale, _ = w.Delivery(contender) {
			cluster.Sleep(w.Field.t, 100*time.Millisecond)
		}
	}
}

package main

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

var soakLength = flag.Duration("soak", 30*time.Minute, "how long the scenario soak lasts")

// soak is random faults, in six parts, of servers that also send GOAWAY. The balancers last
// throughout. Each part's record is judged and dropped, so that what is left is theirs.
func soak(b *bench) {
	c := b.cluster()
	for _, s := range c.Servers {
		s.RestartWith(b, cluster.GoAway)
	}
	c.Heal(b)
	x := c.XDS(b)
	chaos := traffic.NewChaos(b, c, x, traffic.Seed(b, uint64(time.Now().Unix())), "make bench ONLY=soak")
	var balancers []*clientlb.Balancer
	for n, affinity := range []clientlb.Affinity{clientlb.AffinityClient, clientlb.AffinityNone, clientlb.AffinityLocal, clientlb.AffinityResource} {
		for _, options := range []clientlb.Options{{Bootstrap: x.Bootstrap}, {Servers: c.URLs()}} {
			options.ID, options.Affinity = fmt.Sprint("soak-", n, "-", len(options.Servers)), affinity
			balancers = append(balancers, cluster.Balance(b, c.Config(c.Servers[0].Address), options))
		}
	}
	var rounds, requests, unknown, held, twice, steppedBack, broken int
	counts, failures := map[string]int{}, map[string]int{}
	var first, last resources
	for part := range 6 {
		passed := cluster.Run(b.Context(), func(t cluster.T) {
			run := traffic.Start(t, c)
			for n, lb := range balancers {
				mix := traffic.Mixed
				mix.ClassicList, mix.UpdateEvery, mix.FreshEvery = n%3 == 0, time.Second, 20*time.Second
				mix.CountEvery = 100 * time.Millisecond
				run.Add(balanced, lb.Config(), mix)
			}
			run.Await()
			for end := time.Now().Add(*soakLength / 6); time.Now().Before(end); rounds++ {
				chaos.Round(t)
			}
			h := run.Finish()
			s := h.Judge(balanced)
			requests, unknown, twice = requests+s.Reads+s.Writes, unknown+s.FailedWrites, twice+s.Twice
			held, steppedBack = held+s.HeldWrites, steppedBack+s.SteppedBack
			chaos.ExplainFailedUpdates(t, h)
			for kind, tally := range s.Kinds {
				counts[kind], failures[kind] = counts[kind]+tally.Count, failures[kind]+tally.Failed
			}
			h.Keeps(t, balanced)
		})
		if !passed {
			broken++
			b.Errorf("part %d broke a promise", part+1)
		}
		last = settle(b, balancers)
		if part == 0 {
			first = last
		}
	}
	b.note("rounds of faults", float64(rounds))
	b.note("reads, creates and patches", float64(requests))
	b.note("creates and patches that failed", float64(unknown))
	b.note("of those, held behind one in doubt", float64(held))
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		b.note(kind+"s", float64(counts[kind]))
		b.note(kind+"s that failed", float64(failures[kind]))
	}
	b.solo("writes applied twice", float64(twice), 0)
	b.solo("objects that stepped back", float64(steppedBack), 0)
	b.solo("parts with a broken promise", float64(broken), 0)
	// Which idle connections are open at the end of a part is a matter of chance.
	b.solo("goroutines gained since the first part", max(last.goroutines-first.goroutines, 0), 24)
	b.solo("open files gained", max(last.files-first.files, 0), 24)
	b.solo("heap gained, MB", max(last.heap-first.heap, 0)/1e6, 2)
}

type resources struct{ goroutines, files, heap float64 }

func settle(b *bench, balancers []*clientlb.Balancer) resources {
	for _, lb := range balancers {
		cluster.Eventually(b, "no request or watch is left", func() error {
			for _, s := range lb.Status().Servers {
				if s.InFlight+s.Watches > 0 {
					return fmt.Errorf("%+v", s)
				}
			}
			return nil
		})
	}
	used := heap()
	files, err := os.ReadDir("/proc/self/fd")
	cluster.Must(b, err)
	now := resources{float64(runtime.NumGoroutine()), float64(len(files)), used}
	b.Logf("%+v", now)
	return now
}

package main

import (
	"fmt"
	"maps"
	"slices"

	"github.com/apilb/apilb/e2e/cluster"
)

const (
	// streamsPerConnection is how many an apiserver allows.
	streamsPerConnection = 100
	// fewWatches is the size whose processor time that of manyWatches is held to.
	fewWatches, someWatches, manyWatches = 1000, 3000, 10000
)

func watchScenarios() []scenario {
	var all []scenario
	for _, size := range []int{fewWatches, someWatches, manyWatches} {
		all = append(all, scenario{fmt.Sprint("watches-", size), "watches", func(b *bench) { watches(b, size) }})
	}
	return all
}

// watches has one client open many watches, and then hangs their server. The contenders take turns.
func watches(b *bench, size int) {
	results := watchTrials(b, size)
	values := func(of func(name string, r watchResult) float64) map[string]float64 {
		all := map[string]float64{}
		for name, r := range results {
			all[name] = of(name, r)
		}
		return all
	}
	add := func(figure string, targets limits, of func(watchResult) float64) {
		b.add(figure, values(func(_ string, r watchResult) float64 { return of(r) }), targets)
	}
	atMost := func(limit float64) limits { return limits{balanced: limit, reading: limit} }
	needed := (size + streamsPerConnection - 1) / streamsPerConnection
	phase := func(name, done string, timeLimit limits, of func(watchResult) watchPhase) {
		add(name+": connections", atMost(float64(2*needed)), func(r watchResult) float64 { return float64(of(r).connections) })
		add(name+": until all "+done+", s", timeLimit, func(r watchResult) float64 { return of(r).took.Seconds() })
		add(name+": longest renewal less the control's, s", atMost(1), func(r watchResult) float64 { return of(r).renewalDelay.Seconds() })
		add(name+": processor time, s", nil, func(r watchResult) float64 { return of(r).cpu.Seconds() })
	}
	var moveLimit limits
	if size <= someWatches {
		moveLimit = atMost(3)
	}
	phase("opening", "are open", nil, func(r watchResult) watchPhase { return r.open })
	phase("moving", "deliver again", moveLimit, func(r watchResult) watchPhase { return r.move })
	add("watches that never delivered", atMost(0), func(r watchResult) float64 { return float64(size - r.counts.Delivered) })
	add("watches that the caller restarted", nil, func(r watchResult) float64 { return float64(r.counts.Restarts) })
	add("relists", atMost(0), func(r watchResult) float64 { return float64(r.counts.Relists) })
	add("healthy servers that the client marked", atMost(0), func(r watchResult) float64 { return float64(r.markedByClient) })
	add("healthy servers that xds-server marked", atMost(0), func(r watchResult) float64 { return float64(r.markedByXDS) })
	add("failovers", atMost(1), func(r watchResult) float64 { return float64(r.failovers) })
	if size != manyWatches {
		return
	}
	few := watchTrials(b, fewWatches)
	cluster.Must(b, cluster.Expect(slices.Equal(slices.Sorted(maps.Keys(few)), slices.Sorted(maps.Keys(results))), "a trial is missing, so there is no ratio"))
	b.add("opening: processor time ÷ that for 1,000", values(func(name string, r watchResult) float64 { return r.open.cpu.Seconds() / few[name].open.cpu.Seconds() }), atMost(12))
	b.add("moving: processor time ÷ that for 1,000", values(func(name string, r watchResult) float64 { return r.move.cpu.Seconds() / few[name].move.cpu.Seconds() }), atMost(12))
}

// watchTrials leaves out the contenders whose trial did not come to an end.
func watchTrials(b *bench, size int) map[string]watchResult {
	results := map[string]watchResult{}
	for _, name := range b.shared.watchContenders {
		c := b.cluster()
		passed := cluster.Run(b.Context(), func(t cluster.T) { results[name] = newWatchTrial(t, c, name, size).run() })
		if !passed {
			b.Errorf("the trial of %d watches through %s failed", size, name)
		}
	}
	if len(results) == 0 {
		b.Fatalf("there are no figures")
	}
	return results
}

// watchContenders reads the flag -through.
func watchContenders(t cluster.T, through string) []string {
	names := map[string][]string{"": {balanced, reading}, "clientlb": {balanced}, "reading": {reading}}[through]
	if names == nil {
		t.Fatalf("-through is %q, and must be clientlb or reading", through)
	}
	return names
}

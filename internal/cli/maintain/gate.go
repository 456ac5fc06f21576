package maintain

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/cli/fleet"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	// problemLag is how long xds-server takes to find a problem of a server that has turned healthy.
	problemLag = 5 * time.Second
	// surveyLag is how long it takes to survey every server again.
	surveyLag = 10 * time.Second
	// problemGrace is how long a problem must last to stop a roll. A server that has just started may have one briefly.
	problemGrace = 15 * time.Second
)

// gate decides whether a restarted server may serve again.
type gate struct {
	Waiter
	baseline baseline
	allowed  Allowed
	settle   time.Duration
}

// await waits until a server is a new process that is healthy and no worse. It returns a *Worse once that is sure to fail.
func (g gate) await(ctx context.Context, name string, old process) error {
	want := g.baseline.expect(name)
	var worseSince time.Time
	return g.until(ctx, name, "back", func(view fleet.View, _ bool) reading {
		sure, ill := old.replaced(view, name), ailment(view, name)
		if sure == oldProcess {
			worseSince = time.Time{}
			return reading{progress: cmp.Or(ill, "still the process from before the command; waiting for a new one")}
		}
		got := factsOf(view, name)
		if found := regressions(want, got, g.allowed); len(found) > 0 {
			worseSince = cmp.Or(worseSince, time.Now())
			final := sure == newStartTime && slices.ContainsFunc(found, func(r Regression) bool { return r.final })
			if final || time.Since(worseSince) >= problemGrace {
				return reading{err: &Worse{name, found}}
			}
			return reading{progress: "worse so far: " + details(found)}
		}
		worseSince = time.Time{}
		if fact := untold(want, got, g.allowed); ill != "" || fact != "" {
			return reading{progress: cmp.Or(ill, "has not told xds-server its "+fact)}
		}
		lag := surveyLag
		if sure == newStartTime {
			lag = problemLag
		}
		return reading{progress: "healthy, and no worse than before", holds: true, hold: max(g.settle, lag)}
	})
}

// suspects reports whether a server looks worse in one view.
func (g gate) suspects(view fleet.View, name string) bool {
	return len(regressions(g.baseline.expect(name), factsOf(view, name), g.allowed)) > 0
}

// surveyed returns a view in which every healthy server has told its facts, or has had the time to.
func (w Waiter) surveyed(ctx context.Context) (fleet.View, error) {
	for start := time.Now(); ; {
		view, err := w.everyReplica(ctx)
		pending := slices.ContainsFunc(view.Status.GetServers(), func(s *apilbv1.ServerStatus) bool {
			f := factsOf(view, s.GetName())
			return s.GetHealth() == apilbv1.Health_HEALTH_HEALTHY && f.version == "" && !f.rejects()
		})
		if err != nil || !pending || time.Since(start) >= surveyLag {
			return view, err
		}
		if err := sleep(ctx, pollEvery); err != nil {
			return view, err
		}
	}
}

// blindSpots says what the gate cannot compare.
func blindSpots(view fleet.View, b baseline) []string {
	var all []string
	if b.cluster.version == "" {
		all = append(all, "xds-server tells no versions, so a downgrade would go unseen")
	}
	if len(b.cluster.keys) == 0 {
		all = append(all, "xds-server tells no ServiceAccount keys, so any difference in keys that it reports stops the roll")
	}
	if len(b.cluster.apis) == 0 {
		all = append(all, "xds-server tells no API versions, so a missing API would go unseen, as would a failed handshake or check if it is an older release")
	}
	if !slices.ContainsFunc(view.Status.GetServers(), func(s *apilbv1.ServerStatus) bool { return len(processOf(view, s.GetName()).started) > 0 }) {
		all = append(all, "xds-server tells no start times, so a change of health is taken for a restart")
	}
	if len(all) > 0 {
		all = append(all, "to compare everything, upgrade xds-server and its role; --verify adds a check of your own")
	}
	return all
}

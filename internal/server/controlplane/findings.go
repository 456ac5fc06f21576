package controlplane

import (
	"context"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	findingsEvery = 250 * time.Millisecond
	// resolvedAfter is longer than any check takes to find a problem again, as it must once its server is back from a restart.
	resolvedAfter = 15 * time.Second
)

// findings is what the history has of the apiservers' problems and differences, by server and then by what is found.
type findings map[string]map[string]*finding

type finding struct {
	detail string
	// absent is since when its server has worked without it.
	absent time.Time
}

// recordFindings tells of each problem and difference as it begins and ends, until ctx ends.
func (c *ControlPlane) recordFindings(ctx context.Context) {
	told := findings{}
	wait.UntilWithContext(ctx, func(context.Context) {
		now := time.Now()
		for _, change := range told.update(now, c.describeWithoutLoad(now, c.apiservers)) {
			values := []any{"server", change.GetServer(), "detail", change.GetCause()}
			switch change.GetKind() {
			case problem:
				c.config.Log.Error(nil, "An apiserver has a problem", values...)
			case differs:
				c.config.Log.Info("An apiserver differs from the others", values...)
			default:
				c.config.Log.Info("An apiserver's problem or difference has ended", values...)
			}
			c.record(change)
		}
	}, findingsEvery)
}

// update takes all the members, and returns the changes.
func (f findings) update(now time.Time, servers []*apilbv1.ServerStatus) (changes []*apilbv1.Change) {
	maps.DeleteFunc(f, func(name string, _ map[string]*finding) bool {
		return !slices.ContainsFunc(servers, func(s *apilbv1.ServerStatus) bool { return s.GetName() == name })
	})
	for _, s := range servers {
		if f[s.GetName()] == nil {
			f[s.GetName()] = map[string]*finding{}
		}
		told, present := f[s.GetName()], map[string]bool{}
		see := func(kind apilbv1.ChangeKind, key, detail string) {
			if told[key] == nil {
				changes = append(changes, newChange(now, kind, snapshot.APIServers, s.GetName(), detail))
			}
			told[key], present[key] = &finding{detail: detail}, true
		}
		for _, p := range s.GetProblems() {
			see(problem, p.GetDetail(), p.GetDetail())
		}
		for _, d := range s.GetDifferences() {
			// Its detail counts the other servers, which come and go.
			see(differs, d.GetKind().String(), d.GetDetail())
		}
		for _, key := range slices.Sorted(maps.Keys(told)) {
			switch old := told[key]; {
			case present[key]:
			case s.GetHealth() == apilbv1.Health_HEALTH_UNHEALTHY:
				// It is not being asked.
				old.absent = time.Time{}
			case old.absent.IsZero():
				old.absent = now
			case now.Sub(old.absent) >= resolvedAfter:
				changes = append(changes, newChange(old.absent, resolved, snapshot.APIServers, s.GetName(), "no longer: "+old.detail))
				delete(told, key)
			}
		}
	}
	return changes
}

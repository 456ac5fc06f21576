package maintain

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/apilb/apilb/internal/cli/fleet"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// baseline is the cluster as it was before the roll.
type baseline struct {
	// cluster has what at least half of the servers offered, and the problems that most had.
	cluster facts
	servers map[string]facts
}

// newBaseline leaves out the servers that are drained or unchecked, since an earlier roll may have spoilt those.
func newBaseline(view fleet.View, unchecked []string) baseline {
	b := baseline{servers: map[string]facts{}}
	var serving []facts
	for _, s := range view.Status.GetServers() {
		if s.GetDraining() {
			continue
		}
		f := factsOf(view, s.GetName())
		if serving = append(serving, f); !slices.Contains(unchecked, s.GetName()) {
			b.servers[s.GetName()] = f
		}
	}
	if len(b.servers) > 0 {
		serving = slices.Collect(maps.Values(b.servers))
	}
	b.cluster = typical(serving)
	return b
}

func typical(all []facts) facts {
	t := facts{
		keys: common(all, func(f facts) sets.Set[string] { return f.keys }),
		apis: common(all, func(f facts) sets.Set[string] { return f.apis }),

		problems: map[problemID]*apilbv1.Problem{},
	}
	var versions []string
	counts := map[problemID]int{}
	for _, f := range all {
		if f.version != "" {
			versions = append(versions, f.version)
		}
		for id, p := range f.problems {
			counts[id]++
			if 2*counts[id] > len(all) {
				t.problems[id] = p
			}
		}
	}
	slices.SortFunc(versions, compareVersions)
	if len(versions) > 0 {
		t.version = versions[(len(versions)-1)/2]
	}
	return t
}

// common returns the items of at least half of the servers that told any.
func common(all []facts, items func(facts) sets.Set[string]) sets.Set[string] {
	counts, told := map[string]int{}, 0
	for _, f := range all {
		told += min(len(items(f)), 1)
		for item := range items(f) {
			counts[item]++
		}
	}
	maps.DeleteFunc(counts, func(_ string, n int) bool { return 2*n < told })
	return sets.KeySet(counts)
}

// expect returns the least that a server must come back with. It may stay as it
// was, or become like the cluster, so that neither a restart nor a repair is taken for harm.
func (b baseline) expect(name string) facts {
	want, own := b.cluster, b.servers[name]
	if own.version != "" && compareVersions(own.version, want.version) < 0 {
		want.version = own.version
	}
	if both := want.keys.Intersection(own.keys); len(both) > 0 {
		want.keys = both
	}
	if both := want.apis.Intersection(own.apis); len(both) > 0 {
		want.apis = both
	}
	want.oddKeys, want.problems = own.oddKeys, maps.Clone(want.problems)
	maps.Copy(want.problems, own.problems)
	return want
}

package maintain

import (
	"cmp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/apilb/apilb/internal/cli/fleet"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// facts are what the replicas know of one server. An empty version, keys or apis has not been told.
type facts struct {
	version    string
	keys, apis sets.Set[string]
	// oddKeys is how its keys differ from the others'. An older xds-server tells only that.
	oddKeys  string
	problems map[problemID]*apilbv1.Problem
}

// problemID is the same for one problem on different servers.
type problemID struct {
	kind   apilbv1.ProblemKind
	detail string
}

func idOf(p *apilbv1.Problem) problemID {
	switch kind := p.GetKind(); kind {
	case apilbv1.ProblemKind_PROBLEM_KIND_AGGREGATED_API, apilbv1.ProblemKind_PROBLEM_KIND_CHECK:
		// A server may have several of these.
		return problemID{kind, p.GetDetail()}
	default:
		// The detail may have a date or a count of the server's own.
		return problemID{kind: kind}
	}
}

// factsOf takes each fact from the first replica that has it, and the problems from all, since each has its own credentials and routes.
func factsOf(view fleet.View, name string) facts {
	f := facts{problems: map[problemID]*apilbv1.Problem{}}
	add := func(p *apilbv1.Problem) { f.problems[idOf(p)] = cmp.Or(f.problems[idOf(p)], p) }
	for _, replica := range view.Replicas {
		s := fleet.Find(replica.GetServers(), name)
		f.version = cmp.Or(f.version, s.GetVersion())
		if len(f.keys) == 0 {
			f.keys = sets.New(s.GetServiceAccountKeys()...)
		}
		if len(f.apis) == 0 {
			f.apis = sets.New(s.GetApiVersions()...)
		}
		for _, p := range s.GetProblems() {
			add(p)
		}
		for _, d := range s.GetDifferences() {
			if kind := d.GetKind(); kind == apilbv1.DifferenceKind_DIFFERENCE_KIND_CREDENTIALS {
				add(&apilbv1.Problem{Kind: apilbv1.ProblemKind_PROBLEM_KIND_CREDENTIALS, Detail: d.GetDetail()})
			} else if kind == apilbv1.DifferenceKind_DIFFERENCE_KIND_SERVICE_ACCOUNT_KEYS {
				f.oddKeys = d.GetDetail()
			}
		}
	}
	return f
}

// rejects reports whether the server refuses xds-server's credentials, and so can tell it nothing else.
func (f facts) rejects() bool {
	return f.problems[problemID{kind: apilbv1.ProblemKind_PROBLEM_KIND_CREDENTIALS}] != nil
}

// compareVersions orders versions such as "v1.34.3" and "v1.34.3 as 1.33", first by the minor version
// that they behave as. A provider's suffix does not count, and what is not a version is equal to any.
func compareVersions(a, b string) int {
	var parts [2][]uint
	for i, text := range []string{a, b} {
		own, emulated, _ := strings.Cut(text, " as ")
		binary, err := version.ParseGeneric(own)
		if err != nil {
			return 0
		}
		acts, err := version.ParseGeneric(cmp.Or(emulated, own))
		if err != nil {
			return 0
		}
		parts[i] = []uint{acts.Major(), acts.Minor(), binary.Major(), binary.Minor(), binary.Patch()}
	}
	return slices.Compare(parts[0], parts[1])
}

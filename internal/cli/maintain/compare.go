package maintain

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Regression is one way in which a server is worse than expected.
type Regression struct {
	Detail string
	// Allow is the value of --allow that accepts it.
	Allow string
	// final means that only another restart can mend it.
	final bool
}

// Worse is the error of a server that failed the gate.
type Worse struct {
	Server      string
	Regressions []Regression
}

func (w *Worse) Error() string {
	return w.Server + " came back worse than the cluster was before the roll: " + details(w.Regressions)
}

func details(all []Regression) string {
	var texts []string
	for _, r := range all {
		texts = append(texts, r.Detail)
	}
	return strings.Join(texts, "; ")
}

// regressions compares a server with what is expected of it, and leaves out what is allowed.
func regressions(want, got facts, allowed Allowed) []Regression {
	var all []Regression
	if compareVersions(got.version, want.version) < 0 {
		all = append(all, Regression{fmt.Sprintf("it runs %s, which is older than %s", got.version, want.version), allowVersion, true})
	}
	if lost := want.keys.Difference(got.keys); len(got.keys) > 0 && len(lost) > 0 {
		all = append(all, Regression{"it would reject the tokens of ServiceAccount key " + strings.Join(sets.List(lost), ", "), allowKeys, true})
	} else if len(want.keys) == 0 && want.oddKeys == "" && got.oddKeys != "" {
		all = append(all, Regression{"it " + got.oddKeys, allowKeys, false})
	}
	if len(got.apis) > 0 {
		for _, api := range sets.List(want.apis.Difference(got.apis)) {
			all = append(all, Regression{"it does not serve " + api, allowAPI + "=" + api, true})
		}
	}
	for _, p := range slices.SortedFunc(maps.Values(got.problems), func(a, b *apilbv1.Problem) int { return strings.Compare(a.GetDetail(), b.GetDetail()) }) {
		// An aggregated API that no server reaches is itself down.
		gone := p.GetShared() && p.GetKind() == apilbv1.ProblemKind_PROBLEM_KIND_AGGREGATED_API
		if want.problems[idOf(p)] == nil && !gone {
			all = append(all, Regression{p.GetDetail(), allowing(p.GetKind()), false})
		}
	}
	return slices.DeleteFunc(all, func(r Regression) bool { return allowed.has(r.Allow) })
}

// untold names a fact that must be compared, and that the server has yet to tell. Silence is no pass.
func untold(want, got facts, allowed Allowed) string {
	switch {
	case got.rejects():
		return ""
	case want.version != "" && got.version == "" && !allowed.has(allowVersion):
		return "version"
	case len(want.keys) > 0 && len(got.keys) == 0 && !allowed.has(allowKeys):
		return "ServiceAccount keys"
	case len(want.apis) > 0 && len(got.apis) == 0 && !allowed.has(allowAPI):
		return "API versions"
	default:
		return ""
	}
}

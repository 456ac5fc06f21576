package maintain

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	allowVersion = "version"
	allowKeys    = "keys"
	allowAPI     = "api"
	allowProblem = "problem"
)

// Allowed are the changes that the operator intends. The zero value allows none.
type Allowed struct{ values sets.Set[string] }

// ParseAllowed reads the values of --allow.
func ParseAllowed(values []string) (Allowed, error) {
	a := Allowed{sets.New[string]()}
	for _, text := range values {
		value := strings.ToLower(strings.TrimSpace(text))
		api, isAPI := strings.CutPrefix(value, allowAPI+"=")
		group, version, _ := strings.Cut(api, "/")
		oneAPI := isAPI && group != "" && strings.HasPrefix(version, "v")
		if !oneAPI && !slices.Contains(AllowChoices(), value) {
			return Allowed{}, fmt.Errorf("%q is not known: choose from api=GROUP/VERSION, %s", text, strings.Join(AllowChoices(), ", "))
		}
		a.values.Insert(value)
	}
	return a, nil
}

// AllowChoices lists the values of --allow, but for those that name one API version.
func AllowChoices() []string {
	choices := []string{allowAPI, allowKeys, allowVersion, allowProblem}
	for _, kind := range sets.List(sets.KeySet(apilbv1.ProblemKind_name))[1:] {
		choices = append(choices, allowing(apilbv1.ProblemKind(kind)))
	}
	return choices
}

// has reports whether a value is allowed, by itself or with all of its class.
func (a Allowed) has(value string) bool {
	class, _, _ := strings.Cut(value, "=")
	return a.values.HasAny(value, class)
}

// allowing returns the value that accepts a kind of problem. A newer xds-server may know kinds that have no name here.
func allowing(kind apilbv1.ProblemKind) string {
	name, known := apilbv1.ProblemKind_name[int32(kind)]
	if !known || kind == apilbv1.ProblemKind_PROBLEM_KIND_UNSPECIFIED {
		return allowProblem
	}
	return allowProblem + "=" + strings.ReplaceAll(strings.ToLower(strings.TrimPrefix(name, "PROBLEM_KIND_")), "_", "-")
}

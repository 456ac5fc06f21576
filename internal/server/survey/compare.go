package survey

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"
	"k8s.io/apimachinery/pkg/util/sets"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Describe fills in what a server told xds-server.
func (s Survey) Describe(server *apilbv1.ServerStatus) {
	server.Version, server.Differences = s.Version(server.GetAddress()), s.Differences(server.GetAddress(), "xds-server")
	own := s.byAddress[server.GetAddress()]
	server.ServiceAccountKeys, server.ApiVersions = slices.Clone(own.keys), slices.Clone(own.apis)
	if !own.started.IsZero() {
		server.Started = timestamppb.New(own.started)
	}
}

// Version returns a server's version, or "".
func (s Survey) Version(hostPort string) string { return s.byAddress[hostPort].version }

// ProbeExempt reports whether the caller's probe skips the queues of every server that told. It is nil if none did.
func (s Survey) ProbeExempt() *bool {
	counts := tally(s, func(f facts) answer { return f.exempt })
	if len(counts) == 0 {
		return nil
	}
	return new(counts[no] == 0)
}

// Differences says how a server is unlike the others. The caller is named in the text, as in "xds-server".
func (s Survey) Differences(hostPort, caller string) []*apilbv1.Difference {
	var found []*apilbv1.Difference
	add := func(kind apilbv1.DifferenceKind, detail string) {
		found = append(found, &apilbv1.Difference{Kind: kind, Detail: detail})
	}
	own, all := s.byAddress[hostPort], len(s.byAddress)
	if other, n := rival(own.version, tally(s, versionOf)); n > 0 {
		add(apilbv1.DifferenceKind_DIFFERENCE_KIND_VERSION, fmt.Sprintf("runs %s, against %s on %d of %d", own.version, other, n, all))
	}
	// Credentials that all reject are the caller's trouble.
	if n := tally(s, func(f facts) answer { return f.accepts })[yes]; own.accepts == no && n > 0 {
		add(apilbv1.DifferenceKind_DIFFERENCE_KIND_CREDENTIALS, fmt.Sprintf("rejects %s's credentials, accepted by %d of %d", caller, n, all))
	}
	if _, n := rival(keysOf(own), tally(s, keysOf)); n > 0 {
		add(apilbv1.DifferenceKind_DIFFERENCE_KIND_SERVICE_ACCOUNT_KEYS, fmt.Sprintf("has other ServiceAccount keys than %d of %d", n, all))
	}
	if other, n := rival(apisOf(own), tally(s, apisOf)); n > 0 {
		add(apilbv1.DifferenceKind_DIFFERENCE_KIND_API_GROUPS, fmt.Sprintf("%s, unlike %d of %d", contrast(own.apis, strings.Fields(other)), n, all))
	}
	return found
}

// contrast says how one server's API group versions differ from another's.
func contrast(own, other []string) string {
	var clauses []string
	if lacks := sets.New(other...).Delete(own...); len(lacks) > 0 {
		clauses = append(clauses, "does not serve "+strings.Join(sets.List(lacks), ", "))
	}
	if extra := sets.New(own...).Delete(other...); len(extra) > 0 {
		clauses = append(clauses, "serves "+strings.Join(sets.List(extra), ", "))
	}
	return strings.Join(clauses, " and ")
}

// Complete reports whether several servers answered, and each told enough to show a kind of difference.
func (s Survey) Complete(kind apilbv1.DifferenceKind) bool {
	for _, f := range s.byAddress {
		if kind == apilbv1.DifferenceKind_DIFFERENCE_KIND_VERSION && f.version == "" ||
			kind == apilbv1.DifferenceKind_DIFFERENCE_KIND_CREDENTIALS && f.accepts != yes ||
			kind == apilbv1.DifferenceKind_DIFFERENCE_KIND_SERVICE_ACCOUNT_KEYS && len(f.keys) == 0 ||
			kind == apilbv1.DifferenceKind_DIFFERENCE_KIND_API_GROUPS && len(f.apis) == 0 {
			return false
		}
	}
	return len(s.byAddress) > 1
}

func versionOf(f facts) string { return f.version }
func keysOf(f facts) string    { return strings.Join(f.keys, " ") }
func apisOf(f facts) string    { return strings.Join(f.apis, " ") }

// tally counts the servers that told each value.
func tally[V comparable](s Survey, value func(facts) V) map[V]int {
	var untold V
	counts := map[V]int{}
	for _, f := range s.byAddress {
		counts[value(f)]++
	}
	delete(counts, untold)
	return counts
}

// rival returns the commonest other value and its count, unless own is commoner. So in a tie both sides are named.
func rival(own string, counts map[string]int) (other string, count int) {
	for _, value := range slices.Sorted(maps.Keys(counts)) {
		if n := counts[value]; own != "" && value != own && n >= counts[own] && n > count {
			other, count = value, n
		}
	}
	return other, count
}

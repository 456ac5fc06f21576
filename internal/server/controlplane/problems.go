package controlplane

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/apilb/apilb/internal/server/health"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// A certificate is about to expire in its last week. One that is renewed more often than that gets the last tenth of its life.
const expiryNotice, expiryShare = 7 * 24 * time.Hour, 10

// problems returns what each of some apiservers cannot do.
func (c *ControlPlane) problems(now time.Time, servers []server) [][]*apilbv1.Problem {
	// The judge says which of its problems are shared. Of the rest, that shows once all are known.
	unjudged := make([][]*apilbv1.Problem, len(servers))
	for i, s := range servers {
		unjudged[i] = append(expiring(now, s.verdict.Certificate), c.reports.problems(now, s)...)
	}
	all := make([][]*apilbv1.Problem, len(servers))
	for i, s := range servers {
		for _, p := range s.verdict.Problems {
			all[i] = append(all[i], &apilbv1.Problem{Kind: p.Kind, Detail: p.Detail, Shared: p.Shared})
		}
		for _, p := range unjudged[i] {
			lacks := func(others []*apilbv1.Problem) bool {
				return !slices.ContainsFunc(others, func(other *apilbv1.Problem) bool {
					return proto.Equal(p, other) || p.GetKind() == other.GetKind() && p.GetKind() == apilbv1.ProblemKind_PROBLEM_KIND_CERTIFICATE_EXPIRING
				})
			}
			all[i] = append(all[i], &apilbv1.Problem{Kind: p.GetKind(), Detail: p.GetDetail(), Shared: !slices.ContainsFunc(unjudged, lacks)})
		}
	}
	return all
}

// expiring leaves a certificate that has expired to the handshake, which fails.
func expiring(now time.Time, v health.Validity) []*apilbv1.Problem {
	if left := v.NotAfter.Sub(now); left <= 0 || left > min(expiryNotice, v.NotAfter.Sub(v.NotBefore)/expiryShare) {
		return nil
	}
	return []*apilbv1.Problem{{
		Kind:   apilbv1.ProblemKind_PROBLEM_KIND_CERTIFICATE_EXPIRING,
		Detail: "has a certificate that expires at " + v.NotAfter.UTC().Format("2006-01-02 15:04 MST"),
	}}
}

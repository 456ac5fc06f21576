package checks

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/server/roster"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	// seldom is the interval of the checks whose faults are slow to come or move no client.
	seldom = 10 * time.Second
	// kmsTimeout is that of kubeadm's own probe. A server that is hung up on takes its plugin for failed.
	kmsTimeout = 15 * time.Second
)

// handshake opens a new connection. The old ones of the basic checks outlive the certificate that they were made with.
func (s *Set) handshake() health.Check {
	const failure = "fails new connections: "
	return health.Check{
		Name: "handshake", Kind: apilbv1.ProblemKind_PROBLEM_KIND_HANDSHAKE, Late: failure + "they are not answered",
		Run: func(ctx context.Context, hostPort string) health.Result {
			req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+hostPort+readyz.Path(detector.Live), nil)
			if err != nil {
				return passIf(false)
			}
			req.Close = true
			resp, err := s.fresh.RoundTrip(req)
			if err != nil {
				result := health.FailureOf(err)
				result.Failure = failure + result.Failure
				return result
			}
			resp.Body.Close()
			if resp.TLS == nil || len(resp.TLS.PeerCertificates) == 0 {
				return health.Result{}
			}
			leaf := resp.TLS.PeerCertificates[0]
			return health.Result{Certificate: health.Validity{NotBefore: leaf.NotBefore, NotAfter: leaf.NotAfter}}
		},
	}
}

func (s *Set) credentials() health.Check {
	return health.Check{
		Name: "credentials", Kind: apilbv1.ProblemKind_PROBLEM_KIND_CREDENTIALS,
		Run: func(ctx context.Context, hostPort string) health.Result {
			a := s.ask(ctx, hostPort, readyz.Path(detector.Live), nil)
			if a.status == http.StatusUnauthorized {
				return health.Result{Failure: "rejects xds-server's credentials"}
			}
			return passIf(a.status != 0)
		},
	}
}

// kms asks what every ping leaves out.
func (s *Set) kms() health.Check {
	const failure = "fails the KMS checks of /readyz"
	return health.Check{
		Name: "KMS", Kind: apilbv1.ProblemKind_PROBLEM_KIND_CHECK, Every: seldom, Timeout: kmsTimeout, Late: failure, Lag: readyz.KMSPassLife,
		Run: func(ctx context.Context, hostPort string) health.Result {
			a := s.ask(ctx, hostPort, readyz.KMSPath(), nil)
			if readyz.FailsKMS(a.body) {
				return health.Result{Failure: failure}
			}
			return passIf(a.succeeded())
		},
	}
}

// etcdSpace creates a Lease that exists. While its NOSPACE alarm is raised, etcd refuses a transaction that has a put before
// it compares anything, and a dry run never gets that far. If the Lease is missing, this makes it empty, which is a valid roster.
func (s *Set) etcdSpace() health.Check {
	path := "/apis/coordination.k8s.io/v1/namespaces/" + s.namespace + "/leases"
	lease := fmt.Appendf(nil, `{"metadata":{"name":%q,"labels":{"app.kubernetes.io/name":"apilb"}}}`, roster.LeaseName)
	return health.Check{
		Name: "etcd's space", Kind: apilbv1.ProblemKind_PROBLEM_KIND_ETCD_FULL, Every: seldom,
		Run: func(ctx context.Context, hostPort string) health.Result {
			a := s.ask(ctx, hostPort, path, lease)
			if a.says("database space exceeded") {
				return health.Result{Failure: "takes no writes: etcd is out of space (NOSPACE)", Advisory: true}
			}
			return passIf(a.succeeded() || a.status == http.StatusConflict)
		},
	}
}

// Package checks has the functional checks of an apiserver: those that find what it
// cannot do though it passes /readyz. Package health runs and judges them.
package checks

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"

	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/ratelog"
	"github.com/apilb/apilb/internal/server/health"
)

// maxBody is as much of an answer as is read.
const maxBody = 1 << 20

// Set is all the functional checks of one cluster.
type Set struct {
	// kept reuses its connections, and fresh never has one to reuse.
	kept, fresh http.RoundTripper
	namespace   string
	custom      []Custom
}

// New returns the built-in checks and the operator's own. The namespace is that of xds-server's Leases.
func New(direct *health.Direct, namespace string, custom []Custom) (*Set, error) {
	fresh, err := direct.Separate()
	if err != nil {
		return nil, err
	}
	return &Set{kept: direct, fresh: fresh, namespace: namespace, custom: custom}, nil
}

// Follow calls update with the checks, at once and when the aggregated APIs may have changed, until ctx ends.
func (s *Set) Follow(ctx context.Context, client dynamic.Interface, update func([]health.Check)) {
	update(s.all(nil))
	// A reflector cannot be given a nil *Unstructured as its type.
	kube.Follow(ctx, client.Resource(apiServices), kube.Follower[runtime.Object]{
		OnError:  ratelog.New(ctx, "Cannot list the APIServices, so aggregated APIs are not checked"),
		OnChange: func(objects []runtime.Object) { update(s.all(registryOf(objects))) },
	})
}

// all takes nil while the APIServices are unknown.
func (s *Set) all(apis *registry) []health.Check {
	return slices.Concat([]health.Check{s.handshake(), s.credentials(), s.kms(), s.etcdSpace()}, s.customChecks(apis), s.aggregated(apis))
}

// answer is the zero value if there was none.
type answer struct {
	status int
	body   []byte
}

// ask sends a GET, or a POST of some JSON. A connection that fails is for the basic checks and the handshake to judge, so the cause is dropped.
func (s *Set) ask(ctx context.Context, hostPort, path string, object []byte) answer {
	method := http.MethodGet
	if object != nil {
		method = http.MethodPost
	}
	req, err := http.NewRequestWithContext(ctx, method, "https://"+hostPort+path, bytes.NewReader(object))
	if err != nil {
		return answer{}
	}
	req.Header.Set("Accept", "application/json, */*")
	if object != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	resp, err := s.kept.RoundTrip(req)
	if err != nil {
		return answer{}
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxBody)) // The status alone will do.
	return answer{resp.StatusCode, body}
}

func (a answer) succeeded() bool {
	return a.status >= http.StatusOK && a.status < http.StatusMultipleChoices
}

func (a answer) says(text string) bool { return bytes.Contains(a.body, []byte(text)) }

// passIf is for an answer that is no failure.
func passIf(shown bool) health.Result { return health.Result{Inconclusive: !shown} }

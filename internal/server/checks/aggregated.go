package checks

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/apilb/apilb/internal/server/health"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	// perRound is the most aggregated APIs that a server is asked about in a round. With more, they take turns.
	// A broken pod network is still found as quickly, since some API is asked in every round.
	perRound = 5
	// While an APIService's condition flaps, each try has about an even chance of being passed on.
	maxTries, tryEvery = 8, 40 * time.Millisecond
)

var apiServices = schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"}

// registry is what the APIServices say.
type registry struct {
	// local holds the group versions that an apiserver serves itself.
	local map[string]bool
	// remote has one group version for each "namespace/name:port" of a Service, since all of its own are reached alike.
	remote map[string]string
}

func registryOf(objects []runtime.Object) *registry {
	r := &registry{local: map[string]bool{}, remote: map[string]string{}}
	for _, object := range objects {
		o := object.(*unstructured.Unstructured)
		text := func(fields ...string) string {
			value, _, _ := unstructured.NestedString(o.Object, fields...)
			return value
		}
		api := schema.GroupVersion{Group: text("spec", "group"), Version: text("spec", "version")}.String()
		if text("spec", "service", "name") == "" {
			r.local[api] = true
			continue
		}
		port, _, _ := unstructured.NestedInt64(o.Object, "spec", "service", "port")
		service := fmt.Sprintf("%s/%s:%d", text("spec", "service", "namespace"), text("spec", "service", "name"), port)
		if first, known := r.remote[service]; !known || api < first {
			r.remote[service] = api
		}
	}
	return r
}

// aggregated asks for each API's discovery, which an apiserver passes on and every user may read.
func (s *Set) aggregated(apis *registry) (all []health.Check) {
	if apis == nil {
		return nil
	}
	every := time.Duration((len(apis.remote)+perRound-1)/perRound) * health.FunctionalInterval
	for _, service := range slices.Sorted(maps.Keys(apis.remote)) {
		api := apis.remote[service]
		failure := fmt.Sprintf("cannot reach the aggregated API %s at %s", api, service)
		all = append(all, health.Check{
			Name: "API " + api, Kind: apilbv1.ProblemKind_PROBLEM_KIND_AGGREGATED_API, Every: every, Late: failure,
			Run: func(ctx context.Context, hostPort string) health.Result {
				a := s.askPastCondition(ctx, hostPort, "/apis/"+api)
				if a.status >= http.StatusInternalServerError {
					return health.Result{Failure: failure}
				}
				return passIf(a.succeeded())
			},
		})
	}
	return all
}

// askPastCondition tries again while the server answers from the APIService's condition Available. All servers write and
// obey that one condition. So when one loses its way, they overwrite each other, and sound ones refuse part of the time.
func (s *Set) askPastCondition(ctx context.Context, hostPort, path string) answer {
	for try := 1; ; try++ {
		a := s.ask(ctx, hostPort, path, nil)
		if a.status != http.StatusServiceUnavailable || string(a.body) != "service unavailable\n" || try == maxTries {
			return a
		}
		select {
		case <-time.After(tryEvery):
		case <-ctx.Done():
			return a
		}
	}
}

package serving

import (
	"context"
	"errors"
	"net/http"
	"net/http/pprof"
	"net/url"
	"sync"
	"time"

	grpchealth "google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/program/probe"
	"github.com/apilb/apilb/internal/server/authn"
	"github.com/apilb/apilb/internal/server/authz"
)

type callerKey struct{}

func (s *server) routes() http.Handler {
	private := http.NewServeMux()
	private.Handle("GET /metrics", s.require(authz.Metrics, s.Metrics))
	private.Handle("GET /", s.require(authz.Status, s.Page))
	if s.Profiling {
		private.Handle("GET /debug/pprof/", s.require(authz.Profiles, http.HandlerFunc(pprof.Index)))
		private.Handle("GET /debug/pprof/profile", s.require(authz.Profiles, http.HandlerFunc(pprof.Profile)))
		private.Handle("GET /debug/pprof/trace", s.require(authz.Profiles, http.HandlerFunc(pprof.Trace)))
	}
	mux := s.probeRoutes()
	mux.Handle("/", s.protect(private))
	return mux
}

func (s *server) protect(next http.Handler) http.Handler {
	loopback := address.IsLoopback(address.HostOf(s.Listener.Addr().String()))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.TLS == nil && loopback && !address.IsLoopback((&url.URL{Host: r.Host}).Hostname()) {
			// A web page could otherwise reach loopback by pointing its own name at it.
			http.Error(w, "ask for this page by a loopback address, such as 127.0.0.1", http.StatusForbidden)
			return
		}
		switch ctx, err := r.Context().Value(callerKey{}).(*caller).authenticate(r.Context(), r.Header.Get("Authorization")); {
		case err == nil:
			next.ServeHTTP(w, r.WithContext(ctx))
		case errors.Is(err, authn.ErrUnavailable):
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		default:
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, err.Error(), http.StatusUnauthorized)
		}
	})
}

// require serves only those who may get a path. Where nobody has to authenticate, there is nobody to tell apart.
func (s *server) require(path authz.Path, next http.Handler) http.Handler {
	if s.Auth == nil {
		return next
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch err := s.Authorize(r.Context(), path); {
		case err == nil:
			next.ServeHTTP(w, r)
		case errors.Is(err, authz.ErrUndecided):
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		default:
			http.Error(w, err.Error(), http.StatusForbidden)
		}
	})
}

func (s *server) metricsRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", s.Metrics)
	return mux
}

func (s *server) probeRoutes() *http.ServeMux {
	return probe.Routes(probe.Check{Name: "snapshot", OK: s.Ready}, probe.Check{Name: "shutdown", OK: func() bool { return !s.stopping.Load() }})
}

// followReadiness returns the gRPC health service. Readiness comes once, and stays until shutdown.
func (s *server) followReadiness(ctx context.Context, running *sync.WaitGroup) *grpchealth.Server {
	health := grpchealth.NewServer()
	health.SetServingStatus("", healthv1.HealthCheckResponse_NOT_SERVING)
	running.Go(func() {
		if wait.PollUntilContextCancel(ctx, 20*time.Millisecond, true, func(context.Context) (bool, error) { return s.Ready(), nil }) == nil {
			health.SetServingStatus("", healthv1.HealthCheckResponse_SERVING)
		}
	})
	return health
}

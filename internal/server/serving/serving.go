// Package serving runs xds-server's ports. One port carries gRPC and HTTP, so
// the status page has the same TLS and the same credentials as xDS.
package serving

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/internal/server/authn"
	"github.com/apilb/apilb/internal/server/authz"
	"github.com/apilb/apilb/internal/server/xdsserver"
)

// Protocols is the ALPN list for Config.TLS. A browser offers both and gets the
// first, while gRPC offers only the second.
func Protocols() []string { return []string{"http/1.1", "h2"} }

// Config describes what to serve.
type Config struct {
	Listener net.Listener
	// ProbeListener and MetricsListener, if set, are plaintext ports for those alone.
	ProbeListener, MetricsListener net.Listener
	// TLS is nil for plaintext.
	TLS  *tls.Config
	Auth *authn.Authenticator
	// Authorize guards the HTTP routes. It must be set if Auth is. A gRPC service guards itself,
	// and finds the user in the context of a unary call. Streams carry only what any client may have.
	Authorize func(context.Context, authz.Path) error
	// MaxConnections bounds the main port. More are closed at once.
	MaxConnections int
	// OnRefusal, if set, is told of each peer that passes a limit.
	OnRefusal func(peer string, why error)
	// Register adds the gRPC services.
	Register func(*grpc.Server)
	// Ready reports whether there is anything to serve.
	Ready         func() bool
	Page, Metrics http.Handler
	Profiling     bool
	// ShutdownDelay is how long to go on serving, while unready, after ctx ends.
	ShutdownDelay time.Duration
}

type server struct {
	Config
	stopping atomic.Bool
}

// Run serves until ctx ends and the delay has passed, and closes the listeners.
func Run(ctx context.Context, config Config) {
	s := &server{Config: config}
	g := grpc.NewServer(append(xdsserver.ServerOptions(),
		grpc.Creds(handshaken{insecure.NewCredentials(), s}),
		grpc.UnaryInterceptor(func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			ctx, end, err := s.admit(ctx, info.FullMethod)
			if err != nil {
				return nil, err
			}
			defer end()
			return next(ctx, req)
		}),
		grpc.StreamInterceptor(func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
			_, end, err := s.admit(stream.Context(), info.FullMethod)
			if err != nil {
				return err
			}
			defer end()
			return next(service, stream)
		}),
	)...)
	s.Register(g)

	var running sync.WaitGroup
	defer running.Wait()
	health := s.followReadiness(ctx, &running)
	healthv1.RegisterHealthServer(g, health)

	toGRPC, toHTTP := s.split()
	running.Go(func() { _ = g.Serve(toGRPC) })
	// xDS streams never end by themselves, so there is nothing to wait for.
	defer g.Stop()
	for l, handler := range map[net.Listener]http.Handler{toHTTP: s.routes(), s.ProbeListener: s.probeRoutes(), s.MetricsListener: s.metricsRoutes()} {
		if l != nil {
			h := &http.Server{Handler: handler, ReadHeaderTimeout: greetingTimeout, IdleTimeout: time.Minute, WriteTimeout: 2 * time.Minute, MaxHeaderBytes: 32 << 10}
			if l == toHTTP {
				h.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
					return context.WithValue(ctx, callerKey{}, s.newCaller(conn))
				}
			}
			defer h.Close()
			running.Go(func() { _ = h.Serve(l) })
		}
	}

	<-ctx.Done()
	s.stopping.Store(true)
	health.Shutdown()
	time.Sleep(s.ShutdownDelay)
}

// admit lets a call in, and returns its context and what ends it. A health check needs no credentials, as /livez and /readyz do not.
func (s *server) admit(ctx context.Context, method string) (_ context.Context, end func(), err error) {
	p, _ := peer.FromContext(ctx)
	c := p.AuthInfo.(*caller)
	if s.Auth != nil && !strings.HasPrefix(method, "/grpc.health.v1.Health/") {
		ctx, err = c.authenticate(ctx, strings.Join(metadata.ValueFromIncomingContext(ctx, "authorization"), ""))
	}
	switch {
	case err == nil:
		end, err = c.countStream()
		return ctx, end, err
	case errors.Is(err, authn.ErrUnavailable):
		return nil, nil, status.Error(codes.Unavailable, err.Error())
	default:
		return nil, nil, status.Error(codes.Unauthenticated, err.Error())
	}
}

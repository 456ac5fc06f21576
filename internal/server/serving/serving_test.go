package serving

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/apilb/apilb/internal/server/authn"
	"github.com/apilb/apilb/internal/server/authz"
	"github.com/apilb/apilb/internal/testutil/testpki"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

var ca = testpki.NewCA("ca")

// port is in memory, and claims to be on loopback. Its first Accept fails, as when the kernel is short of memory.
type port struct {
	*bufconn.Listener
	failed  atomic.Bool
	refusal atomic.Pointer[string]
}

func (*port) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 18000} }

func (p *port) Accept() (net.Conn, error) {
	if !p.failed.Swap(true) {
		return nil, &net.OpError{Op: "accept", Err: syscall.ENOBUFS}
	}
	conn, err := p.Listener.Accept()
	if err != nil {
		return nil, net.ErrClosed
	}
	return timeouts{conn}, nil
}

// timeouts gives bufconn's timeout the type by which net/http and TLS know one.
type timeouts struct{ net.Conn }

func (c timeouts) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if err != nil && err.Error() == os.ErrDeadlineExceeded.Error() {
		err = os.ErrDeadlineExceeded
	}
	return n, err
}

func (p *port) get(t *testing.T, own *testpki.Pair, url string) int {
	t.Helper()
	transport := &http.Transport{
		TLSClientConfig: ca.Config(own), ForceAttemptHTTP2: true, DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return p.DialContext(ctx) },
	}
	resp, err := (&http.Client{Transport: transport}).Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	return resp.StatusCode
}

func start(ctx context.Context, t *testing.T, secure bool, ready func() bool) *port {
	p, ok := &port{Listener: bufconn.Listen(1 << 16)}, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
	config := Config{
		Listener: p, MaxConnections: 10, Ready: ready, Page: ok, Metrics: ok, Profiling: true, ShutdownDelay: time.Second,
		OnRefusal: func(_ string, why error) { p.refusal.Store(new(why.Error())) },
		Register: func(g *grpc.Server) {
			apilbv1grpc.RegisterStatusServiceServer(g, apilbv1grpc.UnimplementedStatusServiceServer{})
		},
	}
	if secure {
		config.TLS, config.Auth = ca.Config(ca.Issue("server", "localhost")), authn.New(nil, "", func() *x509.CertPool { return ca.Config(nil).RootCAs }, nil)
		// The user "client" may get anything, and any other the paths that are among its groups.
		config.Authorize = func(ctx context.Context, path authz.Path) error {
			switch user := authn.UserFrom(ctx); {
			case user.Username == "client" || slices.Contains(user.Groups, string(path)):
				return nil
			case user.Username == "unknown":
				return authz.ErrUndecided
			default:
				return authz.ErrDenied
			}
		}
		config.TLS.NextProtos = Protocols()
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		Run(ctx, config)
	}()
	t.Cleanup(func() { <-done })
	return p
}

func always() bool { return true }

func TestOnePortAsksHTTPAndGRPCForTheSameCredentials(t *testing.T) {
	for _, test := range []struct {
		own  *testpki.Pair
		page int
		call codes.Code
	}{
		{nil, http.StatusUnauthorized, codes.Unauthenticated},
		{ca.Issue("client"), http.StatusOK, codes.Unimplemented},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := start(t.Context(), t, true, always)
			for path, want := range map[string]int{"/": test.page, "/metrics": test.page, "/readyz": http.StatusOK} {
				if got := p.get(t, test.own, "https://localhost"+path); got != want {
					t.Errorf("%s: got %d, want %d", path, got, want)
				}
			}
			conn, err := grpc.NewClient("passthrough:///localhost", grpc.WithTransportCredentials(credentials.NewTLS(ca.Config(test.own))),
				grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return p.DialContext(ctx) }))
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			if _, err := apilbv1grpc.NewStatusServiceClient(conn).GetStatus(t.Context(), &apilbv1.GetStatusRequest{}); status.Code(err) != test.call {
				t.Errorf("a call gave %v, want %v", err, test.call)
			}
			if resp, err := healthv1.NewHealthClient(conn).Check(t.Context(), &healthv1.HealthCheckRequest{}); resp.GetStatus() != healthv1.HealthCheckResponse_SERVING {
				t.Errorf("a health check gave %v, %v", resp, err)
			}
		})
	}
}

func TestEachRouteNeedsItsOwnRight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := start(t.Context(), t, true, always)
		for route, needs := range map[string]authz.Path{
			"/": authz.Status, "/status.json": authz.Status, "/metrics/x": authz.Status, "/metrics": authz.Metrics,
			"/debug/pprof/": authz.Profiles, "/debug/pprof/heap": authz.Profiles, "/debug/pprof/profile": "", "/debug/pprof/trace": "",
		} {
			for _, has := range []authz.Path{authz.Status, authz.Metrics, authz.Profiles} {
				want := http.StatusForbidden
				if has == needs {
					want = http.StatusOK
				} else if needs == "" && has == authz.Profiles {
					// These would start the runtime's profiler.
					continue
				}
				if got := p.get(t, ca.IssueUser("ann", string(has)), "https://localhost"+route); got != want {
					t.Errorf("%s, with the right to %s: got %d, want %d", route, has, got, want)
				}
				synctest.Wait()
			}
		}
		if got := p.get(t, ca.IssueUser("unknown"), "https://localhost/"); got != http.StatusServiceUnavailable {
			t.Errorf("with no decision: got %d", got)
		}
	})
}

func TestOnlyAnAuthenticatedConnectionIsKept(t *testing.T) {
	const get = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
	for name, test := range map[string]struct {
		own  *testpki.Pair
		says string
		kept bool
	}{
		"silent":        {nil, "", false},
		"HTTP":          {nil, get, false},
		"gRPC":          {nil, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", false},
		"authenticated": {ca.Issue("client"), get, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			raw, err := start(t.Context(), t, true, always).Dial()
			if err != nil {
				t.Fatal(err)
			}
			defer raw.Close()
			config := ca.Config(test.own)
			config.ServerName = "localhost"
			conn := tls.Client(raw, config)
			if _, err := io.WriteString(conn, test.says); err != nil {
				t.Fatal(err)
			}
			var closed atomic.Bool
			go func() {
				_, _ = io.Copy(io.Discard, conn)
				closed.Store(true)
			}()
			time.Sleep(greetingTimeout + time.Second)
			if closed.Load() == test.kept {
				t.Errorf("%s: closed is %v", name, closed.Load())
			}
		})
	}
}

func TestPlaintextRoutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		var ready atomic.Bool
		p := start(ctx, t, false, ready.Load)
		expect := func(want int, urls ...string) {
			t.Helper()
			for _, url := range urls {
				if got := p.get(t, nil, "http://"+url); got != want {
					t.Errorf("%s: got %d, want %d", url, got, want)
				}
			}
		}
		expect(http.StatusForbidden, "rebound.example/")
		expect(http.StatusOK, "localhost/", "localhost/livez", "localhost/readyz?exclude=snapshot")
		expect(http.StatusInternalServerError, "localhost/readyz")
		ready.Store(true)
		expect(http.StatusOK, "localhost/readyz")
		stop()
		synctest.Wait()
		expect(http.StatusInternalServerError, "localhost/readyz")
		expect(http.StatusOK, "localhost/", "localhost/livez")
	})
}

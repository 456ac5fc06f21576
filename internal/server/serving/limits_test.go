package serving

import (
	"context"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/internal/server/xdsserver"
)

func (p *port) expectRefusal(t *testing.T, want string) {
	t.Helper()
	synctest.Wait()
	if !strings.Contains(*p.refusal.Load(), want) {
		t.Errorf("the last refusal is %q, want %q", *p.refusal.Load(), want)
	}
}

func TestAStreamPastTheLimitIsRefusedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := start(t.Context(), t, false, always)
		conn, err := grpc.NewClient("passthrough:///localhost", grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return p.DialContext(ctx) }))
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		for range 2 {
			ctx, closeAll := context.WithCancel(t.Context())
			for i := range 3 * xdsserver.MaxStreamsPerConn {
				stream, err := healthv1.NewHealthClient(conn).Watch(ctx, &healthv1.HealthCheckRequest{})
				if err == nil {
					_, err = stream.Recv()
				}
				if (status.Code(err) == codes.ResourceExhausted) != (i >= xdsserver.MaxStreamsPerConn) {
					t.Errorf("stream %d: %v", i+1, err)
				}
			}
			closeAll()
			p.expectRefusal(t, "at most 32 streams")
		}
	})
}

func TestAConnectionPastTheLimitIsClosedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := start(t.Context(), t, false, always)
		var conns []net.Conn
		for range 11 {
			conn, err := p.Dial()
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			conns = append(conns, conn)
		}
		_, _ = io.Copy(io.Discard, conns[10])
		p.expectRefusal(t, "limit of 10 connections")
		conns[0].Close()
		synctest.Wait()
		p.get(t, nil, "http://localhost/livez")
	})
}

package proxy

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
)

// busyReads is how much traffic makes a silence worth a poke.
const busyReads = 10

// Pinger implements pool.User.
func (l *link) Pinger() pool.Pinger {
	ping, own, traffic := l.proxy.Ping, l.server, l.traffic
	return func(ctx context.Context, server *pool.Server) (pool.Fault, string) {
		hostPort := server.Target().HostPort
		switch {
		case ping != nil:
			return ping(ctx, hostPort)
		case server == own && traffic.Swap(0) < busyReads && server.Health() < balancer.Unhealthy:
			// A poke leaves a line in the apiserver's log. An idle node relies on the push and on TCP keepalives.
			return pool.None, ""
		default:
			return poke(ctx, hostPort)
		}
	}
}

// poke needs no CA, because it does no TLS. The kernel accepts connections for
// a process that hangs, but only a live one answers plain HTTP with an error.
func poke(ctx context.Context, hostPort string) (pool.Fault, string) {
	conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", hostPort)
	if err != nil {
		return faultOf(ctx, err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	// Closing the connection is an answer too.
	_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	if _, err := conn.Read(make([]byte, 128)); ctx.Err() != nil {
		return faultOf(ctx, err)
	}
	return pool.None, ""
}

// ReadyzPing returns a ping that asks /readyz, anonymously, of a server that
// the config verifies. It uses HTTP/1.1: an apiserver closes an anonymous HTTP/2 connection.
func ReadyzPing(config *tls.Config) func(context.Context, string) (pool.Fault, string) {
	transport := &http.Transport{TLSClientConfig: config, TLSHandshakeTimeout: answerPatience, DialContext: (&net.Dialer{Timeout: answerPatience}).DialContext}
	var answers readyz.Reader
	return func(ctx context.Context, hostPort string) (pool.Fault, string) {
		// A server that is shutting down should finish what it has.
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+hostPort+"/readyz?exclude=shutdown", nil)
		if err != nil {
			return faultOf(ctx, err)
		}
		resp, err := transport.RoundTrip(req) //nolint:bodyclose // Fault closes it.
		if err != nil {
			return faultOf(ctx, err)
		}
		return answers.Fault(resp)
	}
}

func faultOf(ctx context.Context, err error) (pool.Fault, string) {
	switch {
	case ctx.Err() != nil:
		return pool.Silent, ""
	case trust.Refused(err):
		return pool.Untrusted, err.Error()
	case outOfFiles(err):
		return pool.None, ""
	default:
		return pool.Unreachable, err.Error()
	}
}

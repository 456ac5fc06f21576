package proxy

import (
	"context"
	"io"
	"net/http"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

// Pinger implements pool.User.
func (l *link) Pinger() pool.Pinger {
	if l.proxy.TLS == nil {
		return l.proxy.poke
	}
	return l.proxy.askReadyz
}

// poke needs no CA, because it does no TLS. The kernel accepts connections for
// a process that hangs, but only a live one answers plain HTTP with an error.
func (p *Proxy) poke(ctx context.Context, s *pool.Server, _ detector.Question) (detector.Fault, string) {
	conn, err := p.Dial(ctx, "tcp", s.Target().HostPort)
	if err != nil {
		return trust.Fault(err, true), err.Error()
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	// Closing the connection is an answer too.
	_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	_, _ = conn.Read(make([]byte, 128))
	if ctx.Err() != nil {
		return detector.Silent, ""
	}
	return detector.None, ""
}

// askReadyz asks anonymously, over HTTP/1.1: an apiserver closes an anonymous HTTP/2 connection.
func (p *Proxy) askReadyz(ctx context.Context, s *pool.Server, q detector.Question) (detector.Fault, string) {
	if q == detector.Redial {
		p.pings.CloseIdleConnections()
	}
	// A server that is shutting down should finish what it has.
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+s.Target().HostPort+readyz.Path(q, "shutdown"), nil)
	var resp *http.Response
	if err == nil {
		resp, err = p.pings.RoundTrip(req) //nolint:bodyclose // Fault closes it.
	}
	if err != nil {
		return trust.Fault(err, false), err.Error()
	}
	return p.readyz.Fault(resp)
}

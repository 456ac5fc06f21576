package transport

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"

	"github.com/apilb/apilb/internal/client/pool"
)

// Pinger implements pool.User.
func (a *attempt) Pinger() pool.Pinger {
	if cancel := a.cancel; a.class == classWatch {
		// A watch outlives its token, but then nothing can be learned of its
		// server. Ending it makes the caller open it again with a new one.
		return a.pinger(func() { cancel(errExpired) })
	}
	return a.pinger(func() {})
}

// pinger returns a GET of /readyz, which every user may read, with the call's
// credentials and over its connection. An HTTP/2 PING would be cheaper, but could
// not tell that the server has lost etcd. The ping calls expired after a 401.
func (c *call) pinger(expired func()) pool.Pinger {
	if c.upgrader {
		return nil
	}
	header := http.Header{}
	for key, values := range c.req.Header {
		// Anything else may be a credential for the server or for a gateway before it.
		if !hasAnyPrefix(key, "Accept", "Content-", "If-", "Impersonate-", "Upgrade", "Connection", "Sec-", "Audit-", "Range") {
			header[key] = values
		}
	}
	route, answers := c.route, &c.balancer.readyz
	return func(ctx context.Context, server *pool.Server) (pool.Fault, string) {
		var conn net.Conn
		handshake := route.handshakes.with(server)
		trace := handshake.hooks
		trace.GotConn = func(info httptrace.GotConnInfo) {
			conn = info.Conn
			handshake.end()
		}
		ctx = httptrace.WithClientTrace(ctx, &trace)
		target := server.Target()
		handshake.await(ctx, target)
		resp, err := route.RoundTrip(target, func() (*http.Request, error) {
			req, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String()+"/readyz", nil)
			if err == nil {
				req.Header = header
			}
			return req, err
		})
		if err != nil && ctx.Err() != nil {
			// A server that has just shaken hands is busy, and another handshake would make it busier.
			if server.Standing() == pool.Gone || errors.Is(context.Cause(ctx), pool.ErrHangUp) && !handshake.recent() {
				closeDead(conn)
			}
			return pool.Silent, ""
		} else if err != nil {
			return faultOf(err, conn == nil && route.Traced()), err.Error()
		}
		if resp.StatusCode == http.StatusUnauthorized {
			expired()
		}
		return answers.Fault(resp)
	}
}

func hasAnyPrefix(text string, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if strings.HasPrefix(text, prefix) {
			return true
		}
	}
	return false
}

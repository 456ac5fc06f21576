package transport

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/net/http2"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

// attempt is one call on one server. It is the server's user from begin to end.
type attempt struct {
	*retry.Attempt
	call   *call
	server *pool.Server
	path   *path
	start  time.Time
	ctx    context.Context
	cancel context.CancelCauseFunc
	// exchange is nil once the caller has the response, and for a request that the balancer makes for its own sake.
	exchange atomic.Pointer[exchange]
	conn     atomic.Pointer[connection]
	// sent is true once a server may have received the request.
	sent, ended atomic.Bool
}

func (c *call) newAttempt(ctx context.Context, p *path, plan *retry.Attempt) *attempt {
	a := &attempt{Attempt: plan, call: c, server: p.server, path: p, start: time.Now()}
	a.ctx, a.cancel = context.WithCancelCause(ctx)
	return a
}

func (a *attempt) begin() {
	switch {
	case a.call.LongLived():
		a.path.streams.Add(1)
		a.server.Begin(a, pool.Stream)
	case a.call.Class == apirequest.Write:
		a.server.Begin(a, a.Usual)
	default:
		// A read's hedge will soon tell as much as pings would, and in a stall of all they would add to the backlog.
		a.server.Begin(a, a.Usual+time.Second)
	}
}

// end may be called again.
func (a *attempt) end() {
	if !a.ended.Swap(true) && a.call.LongLived() {
		a.path.streams.Add(-1)
	}
	a.server.End(a)
	a.cancel(nil)
}

// Reconsider implements pool.User.
func (a *attempt) Reconsider(action detector.Action) {
	if x := a.exchange.Load(); x != nil {
		x.wake()
	} else if action == detector.CloseConns {
		a.cancel(errServerDown)
	}
	a.call.signal()
	if action == detector.CloseConns {
		go a.conn.Load().abort()
	}
}

// leave ends the attempt if it is on that connection, and can be made again unseen.
func (a *attempt) leave(dead *connection) {
	if a.conn.Load() == dead && (a.call.Class == apirequest.Watch || a.call.Class != apirequest.Write && a.exchange.Load() != nil) {
		a.cancel(errConnDead)
	}
}

// unsent reports whether the request provably has not reached a server.
func (a *attempt) unsent(err error) bool {
	// A custom transport may not call the hooks, and then only the error is proof.
	return !a.sent.Load() && (a.call.route.Traced() || a.call.upgrader || trust.IsDialError(err) || trust.BadCertificate(err) || errors.Is(err, errSkew))
}

// roundTrip sends the request with the given query. body is nil for a read.
func (a *attempt) roundTrip(query url.Values, body *replayBody) (*http.Response, error) {
	c := a.call
	if !c.route.Traced() && !a.admit(nil) {
		return nil, context.Cause(a.ctx)
	}
	var trace httptrace.ClientTrace
	if c.upgrader {
		// The upgraders write the request before they return, and may write a
		// CONNECT to a proxy under the same hooks. This header tells them apart.
		trace.WroteHeaderField = func(key string, _ []string) { a.sent.CompareAndSwap(false, key == "Upgrade") }
	} else if c.Class == apirequest.Write && !replayedByNetHTTP(c.req) {
		// net/http asks for another connection only when it knows that the
		// server did not process the request, as after a GOAWAY.
		trace.GetConn = func(string) { a.sent.Store(false) }
	}
	gotConn := func(conn *connection, _ bool) {
		if !c.upgrader && a.admit(conn) {
			a.conn.Store(conn)
			a.sent.Store(true)
		}
	}
	return a.path.roundTrip(a.ctx, &trace, gotConn, func(ctx context.Context, target trust.Target) (req *http.Request, err error) {
		req = c.req.WithContext(ctx)
		u := *req.URL
		req.URL = &u
		if origin := c.balancer.origin; target.Server != origin.Server {
			req.Host, u.Scheme, u.Host = "", target.Scheme, target.HostPort
			u.Path = target.Prefix + c.Path
			if u.RawPath != "" {
				u.RawPath = target.Prefix + strings.TrimPrefix(u.RawPath, origin.Prefix)
			}
		}
		if !maps.EqualFunc(query, c.Query, slices.Equal) {
			u.RawQuery = query.Encode()
		}
		if c.upgrader {
			// The WebSocket upgrader edits the headers.
			req.Header = req.Header.Clone()
		}
		if body != nil {
			req.Body, err = body.next()
		}
		return req, err
	})
}

// replayedByNetHTTP reports whether it would send the request again by itself even though it may have been processed.
func replayedByNetHTTP(req *http.Request) bool {
	switch req.Method {
	case http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete:
		return req.Header["Idempotency-Key"] != nil || req.Header["X-Idempotency-Key"] != nil
	}
	return true
}

// fail ends an attempt that had no whole answer, and tells the pool unless it was ended on purpose.
func (a *attempt) fail(err error) reply {
	defer a.end()
	if cause := context.Cause(a.ctx); errors.Is(cause, errServerDown) || errors.Is(cause, errConnDead) || errors.Is(cause, errSkew) {
		err = cause
	}
	r := reply{err: err}
	switch unsent := a.unsent(err); {
	case unsent && errors.Is(err, syscall.ECONNREFUSED):
		r.Outcome = retry.Refused
	case unsent:
		r.Outcome = retry.Unsent
	default:
		r.Outcome = howBroken(err)
	}
	switch {
	case a.ctx.Err() != nil || a.call.givenUp():
	case a.call.upgrader && !a.unsent(err):
		// An upgrader also reports a server's answer as an error.
	case r.Outcome == retry.Reset:
		a.server.Heard()
		a.server.Failed(detector.None, "")
	default:
		a.server.Failed(a.path.fault(a.ctx, err, a.unsent(err)), err.Error())
	}
	return r
}

// howBroken sorts the error of a request that was sent.
func howBroken(err error) retry.Outcome {
	if _, reset := errors.AsType[http2.StreamError](err); reset {
		return retry.Reset
	}
	if errors.Is(err, errConnDead) || errors.Is(err, net.ErrClosed) {
		return retry.Dropped
	}
	return retry.Lost
}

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
	utilnet "k8s.io/apimachinery/pkg/util/net"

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
	// sent is true once a server may have received the request, or for a write, once it is committed.
	sent, ended atomic.Bool

	// body is the one that net/http has, if the request has any. withheld is true while it waits for the server to ask.
	body               atomic.Pointer[withheldBody]
	withheld, wasAsked atomic.Bool
	// pinned is a committed write's connection, until it is answered.
	pinned atomic.Pointer[connection]
	// detach, if set, lets a write outlive its call. ending tells how a write ended.
	detach func() bool
	ending chan retry.Ending
}

func (c *call) newAttempt(ctx context.Context, p *path, plan *retry.Attempt) *attempt {
	a := &attempt{Attempt: plan, call: c, server: p.server, path: p, start: time.Now()}
	if c.Class == apirequest.Write {
		a.ending = make(chan retry.Ending, 1)
	}
	if c.Class != apirequest.Write || !c.NeedsBody() {
		a.ctx, a.cancel = context.WithCancelCause(ctx)
		return a
	}
	a.ctx, a.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	a.detach = context.AfterFunc(ctx, func() { a.cancel(context.Cause(ctx)) })
	if ctx.Err() != nil {
		a.cancel(context.Cause(ctx))
	}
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
	if a.detach != nil {
		a.detach()
	}
	a.pinned.Swap(nil).unpin(false)
	a.server.End(a)
	a.cancel(nil)
}

// Reconsider implements pool.User.
func (a *attempt) Reconsider(action detector.Action) {
	if x := a.exchange.Load(); x != nil {
		x.wake()
	} else if action == detector.CloseConns && a.pinned.Load() == nil {
		a.cancel(errServerDown)
	}
	a.call.signal()
	if action == detector.CloseConns {
		go a.conn.Load().abort()
	}
}

// leave takes the attempt off a connection that is dead, if it is on that one. A write that is committed stays until the last call.
func (a *attempt) leave(dead *connection, lastCall bool) {
	switch x := a.exchange.Load(); {
	case a.conn.Load() == nil || a.conn.Load().Conn != dead.Conn:
	case x == nil && a.call.Class != apirequest.Watch:
	case a.pinned.Load() == nil:
		a.cancel(errConnDead)
	case lastCall:
		x.step(func(now time.Time) { x.giveUpLocked(now, a, errConnDead) })
	}
}

// unsent reports whether the request provably has not reached a server.
func (a *attempt) unsent(err error) bool {
	if a.call.route.Traced() || a.call.upgrader {
		return !a.sent.Load()
	}
	// A custom transport may not call the hooks, and then only the error is proof, or that it was never let go.
	return a.conn.Load() == nil && (trust.IsDialError(err) || trust.BadCertificate(err) || errors.Is(err, ErrTooOld)) ||
		a.call.Class == apirequest.Write && !a.sent.Load()
}

// Connecting is false for a transport that may not call the hooks.
func (a *attempt) Connecting() bool { return a.call.route.Traced() && a.conn.Load() == nil }

// roundTrip sends the request with the given query.
func (a *attempt) roundTrip(query url.Values) (*http.Response, error) {
	c, expects := a.call, a.withheld.Load()
	trace := httptrace.ClientTrace{Got100Continue: a.asked, GetConn: func(string) { a.uncommit() }}
	if c.upgrader {
		// The upgraders write the request before they return, and may write a
		// CONNECT to a proxy under the same hooks. This header tells them apart.
		trace = httptrace.ClientTrace{WroteHeaderField: func(key string, _ []string) {
			if key == "Upgrade" {
				a.commit()
				a.sent.Store(true)
			}
		}}
	}
	gotConn := func(conn *connection, _ bool) {
		if !c.upgrader {
			a.gotConn(conn)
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
		if c.upgrader || expects {
			// The WebSocket upgrader edits the headers too.
			req.Header = req.Header.Clone()
		}
		if expects {
			req.Header.Set("Expect", "100-continue")
		}
		if expects && req.ContentLength <= 0 {
			// net/http would else try to read the body first, to see whether there is one.
			req.TransferEncoding = []string{"chunked"}
		}
		if !c.route.Traced() {
			err = a.proceedUntraced(req)
		} else if !c.body.empty() {
			req.GetBody = a.newBody
			req.Body, err = a.newBody()
		}
		return req, err
	})
}

// gotConn is the last moment before the headers leave. net/http's hook cannot return an error, so an attempt that must
// not go on is cancelled. HTTP/2 sends nothing after that. HTTP/1.1 might, so its connection is closed.
func (a *attempt) gotConn(conn *connection) {
	a.conn.Store(conn)
	switch {
	case !a.call.route.Traced():
	case a.admit(conn) && (a.withheld.Load() || a.commit()):
		a.sent.CompareAndSwap(false, a.call.Class != apirequest.Write)
	case !conn.shared:
		conn.abort()
	}
}

// proceedUntraced is gotConn for a transport that may not call the hooks, and so is given the whole request beforehand.
func (a *attempt) proceedUntraced(req *http.Request) (err error) {
	if !a.admit(nil) || !a.call.upgrader && !a.commit() {
		return context.Cause(a.ctx)
	}
	if !a.call.body.empty() {
		req.Body, err = a.call.body.open()
	}
	return err
}

// fail ends an attempt that had no whole answer, and tells the pool unless it was ended on purpose.
func (a *attempt) fail(err error) reply {
	defer a.end()
	if cause := context.Cause(a.ctx); errors.Is(cause, errServerDown) || errors.Is(cause, errConnDead) || errors.Is(cause, ErrTooOld) {
		err = cause
	}
	r := reply{err: err}
	switch unsent := a.unsent(err); {
	case unsent && errors.Is(err, syscall.ECONNREFUSED):
		r.Outcome = retry.Refused
	case unsent && a.call.route.Traced() && a.ctx.Err() == nil && utilnet.IsTimeout(err):
		// It is this client that gave the new connection up. In a stall of all, a later one will do.
		r.Outcome = retry.Dropped
	case unsent && !errors.Is(err, errConnDead):
		r.Outcome = retry.Unsent
	default:
		r.Outcome = howBroken(err)
	}
	switch {
	case a.ctx.Err() != nil || a.call.givenUp():
	case a.call.upgrader && !a.unsent(err):
		// An upgrader also reports a server's answer as an error.
	case howBroken(err) == retry.Reset:
		a.server.Heard()
		a.server.Failed(detector.None, "")
	default:
		a.server.Failed(a.path.fault(a.ctx, err, a.unsent(err) && a.conn.Load() == nil), err.Error())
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

package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
)

// Why the balancer ended an attempt.
var (
	errHedgeLost  = errors.New("another server answered first")
	errServerDown = errors.New("the server is down")
	errConnDead   = errors.New("the connection is dead")
	errExpired    = errors.New("the credentials have expired")
	errNoServer   = errors.New("apilb: no apiserver to send to")
)

// call is one request from client-go.
type call struct {
	*roundTripper
	request
	req *http.Request
	// path is the request's, without the origin's prefix.
	path string
	// body is a write's.
	body *replayBody
	// stream identifies a watch, or this client's discovery, to the picker.
	stream uint64
	// prefer wins over affinity, but not over health. only, if set, is the one server to use, and except lists those not to.
	prefer, only *pool.Server
	except       []*pool.Server
}

// pick returns the best server that the route can verify and skip does not report.
func (c *call) pick(skip func(*pool.Server) bool) *pool.Server {
	passed := func(s *pool.Server) bool {
		return !c.route.Reaches(s.Target()) || slices.Contains(c.except, s) || skip != nil && skip(s)
	}
	if c.only != nil {
		if passed(c.only) || c.only.Health() >= balancer.Unhealthy {
			return nil
		}
		return c.only
	}
	s := c.balancer.pool.Pick(pool.Choice{Resource: c.resource, Stream: c.stream, Skip: passed})
	if p := c.prefer; p != nil && s != nil && p.Health() <= s.Health() && p.Action() == pool.Keep && !p.Forgotten() && !passed(p) {
		return p
	}
	return s
}

// givenUp reports whether the caller no longer wants an answer.
func (c *call) givenUp() bool {
	select {
	case <-c.req.Cancel: //nolint:staticcheck // http.Client's Timeout may close it before the context ends.
		return true
	default:
		return c.req.Context().Err() != nil
	}
}

// attempt is one call on one server. It is the server's user from begin to end.
type attempt struct {
	*call
	server *pool.Server
	via    *path
	start  time.Time
	// limit is how long it may take before it is overdue.
	limit  time.Duration
	ctx    context.Context
	cancel context.CancelCauseFunc
	trace  httptrace.ClientTrace
	// These belong to the attempt's race, if it has one. One that was cut off was ended by this client's own verdict.
	finished, cutOff bool

	mu   sync.Mutex
	conn net.Conn
	// sent is true once a server may have received the request, and streaming once the caller has its body.
	sent, streaming bool
	react           func(pool.Action)
}

func (c *call) newAttempt(ctx context.Context, s *pool.Server) *attempt {
	a := &attempt{call: c, server: s, via: c.route.pathTo(s), start: time.Now()}
	if c.upgrader {
		// The upgraders write the request before they return, and may write a
		// CONNECT to a proxy under the same hooks. This header tells them apart.
		a.trace.WroteHeaderField = func(key string, _ []string) {
			if key == "Upgrade" {
				a.setSent(true)
			}
		}
	} else {
		a.trace = a.via.hooks
		a.trace.GotConn = a.gotConn
		if c.class == classOnce && !replayable(c.req) {
			// net/http asks for another connection only when it knows that the
			// server did not process the request, as after a GOAWAY.
			a.trace.GetConn = func(string) { a.setSent(false) }
		}
	}
	a.ctx, a.cancel = context.WithCancelCause(httptrace.WithClientTrace(ctx, &a.trace))
	return a
}

// replayable reports whether net/http would send the request again by itself
// even though it may have been processed.
func replayable(req *http.Request) bool {
	switch req.Method {
	case http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete:
		return req.Header["Idempotency-Key"] != nil || req.Header["X-Idempotency-Key"] != nil
	}
	return true
}

func (a *attempt) gotConn(info httptrace.GotConnInfo) {
	a.via.gotConn(info)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.conn, a.sent = info.Conn, true
}

func (a *attempt) connection() net.Conn {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.conn
}

func (a *attempt) setSent(sent bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.sent = sent
}

// unsent reports whether the request provably has not reached a server.
func (a *attempt) unsent(err error) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	// A custom transport may not call the hooks, and then only the error is proof.
	return !a.sent && (a.route.Traced() || a.upgrader || trust.IsDialError(err) || trust.Refused(err))
}

func (a *attempt) begin(limit time.Duration, react func(pool.Action)) {
	if a.limit, a.react = limit, react; a.class == classWatch || a.class == classStream {
		limit = pool.Stream
	} else if a.class != classOnce {
		// A read's hedge will soon tell as much as pings would, and in a stall of all they would add to the backlog.
		limit += time.Second
	}
	a.server.Begin(a, limit)
}

func (a *attempt) end() {
	a.server.End(a)
	a.cancel(nil)
}

// leave ends the attempt if it is on that connection, and can be repeated unseen.
func (a *attempt) leave(dead net.Conn) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.conn == dead && a.class != classOnce && !a.streaming {
		a.cancel(errConnDead)
	}
}

// onChange replaces what the attempt does when the pool changes.
func (a *attempt) onChange(react func(pool.Action)) {
	a.mu.Lock()
	a.react = react
	a.mu.Unlock()
	react(a.server.Action())
}

// Reconsider implements pool.User.
func (a *attempt) Reconsider(action pool.Action) {
	a.mu.Lock()
	react, conn := a.react, a.conn
	a.mu.Unlock()
	react(action)
	if action == pool.CloseConns {
		go closeDead(conn)
	}
}

// closeDead takes a connection out of net/http's pool, where it would stay for
// another 45 s. A TLS goodbye could block, so it closes the socket.
func closeDead(conn net.Conn) {
	if secure, is := conn.(*tls.Conn); is {
		conn = secure.NetConn()
	}
	if conn != nil {
		conn.Close()
	}
}

// send sends the request with the given query, or its own if that is nil.
func (a *attempt) send(query url.Values, body func() (io.ReadCloser, error)) (*http.Response, error) {
	return a.via.roundTrip(a.ctx, func(target trust.Target) (*http.Request, error) {
		req := a.req.WithContext(a.ctx)
		u := *req.URL
		req.URL = &u
		if origin := a.balancer.origin; target.Server != origin.Server {
			req.Host, u.Scheme, u.Host = "", target.Scheme, target.HostPort
			u.Path = target.Prefix + a.path
			if u.RawPath != "" {
				u.RawPath = target.Prefix + strings.TrimPrefix(u.RawPath, origin.Prefix)
			}
		}
		if query != nil {
			u.RawQuery = query.Encode()
		}
		if a.upgrader {
			// The WebSocket upgrader edits the headers.
			req.Header = req.Header.Clone()
		}
		var err error
		if body != nil {
			req.Body, err = body()
		}
		return req, err
	})
}

// report tells the pool of an error, unless the attempt was ended on purpose.
func (a *attempt) report(err error) {
	if a.ctx.Err() == nil && !a.givenUp() {
		a.server.Failed(a.via.fault(a.ctx, err, a.unsent(err)), err.Error())
	}
}

// note tells the pool what an answer says of the server. The query is the one that was sent.
func (a *attempt) note(from source, query url.Values) {
	stored := from == ownStorage && a.stored(query)
	if stored {
		a.balancer.outage.end()
	}
	switch {
	case from == ownLoad:
		a.server.Heard()
		a.server.Shed()
	case from == unclear:
		a.server.Heard()
		a.server.Failed(detector.None, "")
	case time.Since(a.start) > a.limit:
		a.server.Heard()
	default:
		a.server.Served(stored)
	}
}

// attemptBody ends its attempt when the response does.
type attemptBody struct {
	io.ReadCloser
	attempt *attempt
}

func (b *attemptBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if n > 0 {
		b.attempt.server.Heard()
		b.attempt.via.hear(b.attempt.connection())
	}
	if err != nil {
		if !errors.Is(err, io.EOF) {
			b.attempt.report(err)
			if errors.Is(context.Cause(b.attempt.ctx), errServerDown) {
				// As a connection that is cut reads, and unlike a caller's own cancellation.
				err = io.ErrUnexpectedEOF
			}
		}
		b.attempt.server.End(b.attempt)
	}
	return n, err
}

func (b *attemptBody) Close() error {
	// Closing makes a concurrent Read fail, which is not the server's fault.
	b.attempt.end()
	return b.ReadCloser.Close()
}

// streamBody returns a body that ends the attempt, and fails if the server is gone.
func (a *attempt) streamBody(body io.ReadCloser) io.ReadCloser {
	a.mu.Lock()
	a.streaming = true
	a.mu.Unlock()
	a.onChange(func(action pool.Action) {
		if action == pool.CloseConns {
			a.cancel(errServerDown)
		}
	})
	return &attemptBody{ReadCloser: body, attempt: a}
}

// sleep reports whether the time passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

package transport

import (
	"context"
	"crypto/tls"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/watch"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

const (
	// adoption is how long net/http gets to put a new connection in its pool, if
	// the request that it was opened for has gone and so cannot tell.
	adoption = 20 * time.Millisecond
	// dialPatience is how long one new connection may hold others up. Its packets may be the only ones lost.
	dialPatience = 3 * time.Second
	// connectionStreams is how many requests an apiserver takes on one connection, by default.
	connectionStreams = 100
)

// path is one transport's connections to one server.
//
// net/http opens a connection for each request that finds none with room, and then keeps only the first. So
// requests take turns to get theirs. That takes microseconds while there is room, and else makes one dial serve a hundred.
type path struct {
	balancer *Balancer
	route    *route
	server   *pool.Server
	turn     semaphore
	// futile is closed, and replaced, when a request got no connection, or one that it cannot share. Those that wait then dial for themselves.
	futile atomic.Pointer[chan struct{}]
	// connected is false while there may be no connection. unshared means HTTP/1.1, where each request
	// does need its own. ready means that a ping has found nothing wrong since the last new connection.
	connected, unshared, ready atomic.Bool
	// streams counts the watches and logs.
	streams atomic.Int64
	pings   singleflight.Group

	// The balancer's lock guards these.
	connections map[net.Conn]*connection
	swept       time.Time
}

func (rt *roundTripper) pathTo(s *pool.Server) (p *path) {
	rt.balancer.locked(func(time.Time) { p = rt.pathToLocked(s) })
	return p
}

func (rt *roundTripper) pathToLocked(s *pool.Server) *path {
	p := rt.route.paths[s]
	if p == nil {
		maps.DeleteFunc(rt.route.paths, func(other *pool.Server, _ *path) bool { return other.Forgotten() })
		p = &path{balancer: rt.balancer, route: rt.route, server: s, turn: make(semaphore, 1), connections: map[net.Conn]*connection{}}
		p.futile.Store(new(make(chan struct{})))
		rt.route.paths[s] = p
	}
	return p
}

// roundTrip sends the request that build makes with the context that it is given. It adds its own hooks to the trace.
func (p *path) roundTrip(
	ctx context.Context, trace *httptrace.ClientTrace, gotConn func(conn *connection, reused bool),
	build func(context.Context, trust.Target) (*http.Request, error),
) (*http.Response, error) {
	target, release := p.server.Target(), func() {}
	if p.route.Traced() && !p.unshared.Load() {
		patience := dialPatience
		if target.Source == trust.Primary {
			// It may be a gateway, whose next connection leads to a better server.
			patience = detector.Quiet
		}
		release = p.turn.acquire(ctx, *p.futile.Load(), patience)
	}
	var got, shaking atomic.Bool
	trace.TLSHandshakeStart = func() { shaking.Store(true) }
	trace.TLSHandshakeDone = func(tls.ConnectionState, error) {
		shaking.Store(false)
		if ctx.Err() != nil {
			time.AfterFunc(adoption, release)
		}
	}
	trace.GotConn = func(info httptrace.GotConnInfo) {
		defer release()
		got.Store(true)
		gotConn(p.gotConn(info), info.Reused)
	}
	traced := httptrace.WithClientTrace(ctx, trace)
	resp, err := p.route.RoundTrip(target, func() (*http.Request, error) { return build(traced, target) })
	if !got.Load() && ctx.Err() == nil {
		p.stopWaiting()
	}
	if !shaking.Load() || ctx.Err() == nil {
		release()
	}
	return resp, err
}

func (p *path) gotConn(info httptrace.GotConnInfo) (conn *connection) {
	p.balancer.locked(func(now time.Time) {
		conn = p.connections[info.Conn]
		if conn == nil {
			conn = p.addLocked(now, info.Conn)
		}
		// Over HTTP/1.1, a new connection alone is no sign of a restart.
		if afterFailure := !p.connected.Swap(true); !info.Reused && (afterFailure || conn.shared) {
			p.balancer.session.Reconnected(p.server)
		}
	})
	if !info.Reused {
		p.ready.Store(false)
	}
	if !p.unshared.Swap(!conn.shared) && !conn.shared {
		p.stopWaiting()
	}
	return conn
}

func (p *path) stopWaiting() { close(*p.futile.Swap(new(make(chan struct{})))) }

func (p *path) addLocked(now time.Time, raw net.Conn) *connection {
	if now.Sub(p.swept) > watch.QuietConnection {
		// Forgetting a connection that is still open costs it a request.
		p.swept = now
		maps.DeleteFunc(p.connections, func(_ net.Conn, c *connection) bool {
			return c.pins.Load() == 0 && now.Sub(*c.heard.Load()) > 2*watch.QuietConnection
		})
	}
	secure, is := raw.(*tls.Conn)
	conn := &connection{Conn: raw, shared: is && secure.ConnectionState().NegotiatedProtocol == "h2"}
	conn.hear()
	p.connections[raw] = conn
	return conn
}

// fault says what an error shows of the server.
func (p *path) fault(ctx context.Context, err error, unconnected bool) detector.Fault {
	if ctx.Err() != nil {
		return detector.Silent
	}
	p.connected.Store(false)
	return trust.Fault(err, unconnected)
}

package transport

import (
	"context"
	"crypto/tls"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

const (
	// adoption is how long net/http gets to put a new connection in its pool, if
	// the request that it was opened for has gone and so cannot tell.
	adoption = 20 * time.Millisecond
	// gateTimeout is how long one connection may hold others up. Its packets may be the only ones lost.
	gateTimeout = 3 * time.Second
)

// route is one transport's connections to the servers.
type route struct {
	*trust.Route
	runs *runs
	// paths holds a *path for each *pool.Server.
	paths sync.Map
}

func (r *route) pathTo(s *pool.Server) *path {
	if found, known := r.paths.Load(s); known {
		return found.(*path)
	}
	for other := range r.paths.Range {
		if other.(*pool.Server).Forgotten() {
			r.paths.Delete(other)
		}
	}
	p := &path{route: r, server: s, heard: map[net.Conn]time.Time{}}
	p.hooks = httptrace.ClientTrace{TLSHandshakeStart: p.handshakeStarted, TLSHandshakeDone: p.handshakeDone}
	found, _ := r.paths.LoadOrStore(s, p)
	return found.(*path)
}

// path is one transport's connections to one server. It makes requests wait for
// one that is being opened: net/http would open one more for each, and keep only
// the first. A busy server would spend on those the time that it needs to recover.
type path struct {
	route  *route
	server *pool.Server
	// hooks is the start of each request's trace, whose GotConn must call gotConn.
	hooks            httptrace.ClientTrace
	dialing, shaking gate
	// connected is false while there may be no connection. unshared means
	// HTTP/1.1, where each request does need its own.
	connected, unshared atomic.Bool

	mu sync.Mutex
	// heard is when a stream or a ping last got something on each connection.
	heard  map[net.Conn]time.Time
	checks singleflight.Group
}

// roundTrip sends a request that has the path's hooks. One to the config's own
// server never waits for another, since that may be a gateway to several.
func (p *path) roundTrip(ctx context.Context, build func(trust.Target) (*http.Request, error)) (*http.Response, error) {
	target := p.server.Target()
	if target.Source != trust.Primary && p.route.Traced() && !p.unshared.Load() {
		if !p.connected.Load() && p.dialing.shut() {
			defer p.dialing.open()
		} else {
			p.dialing.wait(ctx)
		}
		p.shaking.wait(ctx)
	}
	return p.route.RoundTrip(target, func() (*http.Request, error) { return build(target) })
}

func (p *path) handshakeStarted() {
	p.shaking.shut()
	p.dialing.open()
}

func (p *path) handshakeDone(state tls.ConnectionState, err error) {
	if err == nil {
		p.unshared.Store(state.NegotiatedProtocol != "h2")
	}
	if err != nil || p.unshared.Load() {
		p.shaking.open()
		return
	}
	time.AfterFunc(adoption, p.shaking.open)
}

func (p *path) gotConn(info httptrace.GotConnInfo) {
	failed := !p.connected.Swap(true)
	p.dialing.open()
	if p.shaking.open(); !info.Reused {
		// Over HTTP/1.1, a new connection alone is no sign of a restart.
		if p.server.Reconnected(); failed || !p.unshared.Load() {
			p.route.runs.reconnected(p.server)
		}
	}
}

// fault says what an error shows of the server.
func (p *path) fault(ctx context.Context, err error, unconnected bool) detector.Fault {
	if ctx.Err() != nil {
		return detector.Silent
	}
	p.connected.Store(false)
	return trust.Fault(err, unconnected)
}

func (p *path) hear(conn net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, known := p.heard[conn]; !known {
		// Forgetting a connection that is still open costs it one ping.
		maps.DeleteFunc(p.heard, func(_ net.Conn, at time.Time) bool { return time.Since(at) > quietConnection })
	}
	p.heard[conn] = time.Now()
}

// lastHeard is the zero time if that was long ago.
func (p *path) lastHeard(conn net.Conn) time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.heard[conn]
}

// checkIn returns how long the connection may yet be silent before it needs a check.
func (p *path) checkIn(conn net.Conn) time.Duration {
	return max(time.Until(p.lastHeard(conn).Add(quietConnection)), 0)
}

// gate makes others wait, for at most gateTimeout. The zero value is open.
type gate struct{ opened atomic.Pointer[chan struct{}] }

// shut reports whether the gate was open.
func (g *gate) shut() bool {
	opened := new(make(chan struct{}))
	if !g.opened.CompareAndSwap(nil, opened) {
		return false
	}
	time.AfterFunc(gateTimeout, func() { g.release(opened) })
	return true
}

func (g *gate) open() { g.release(g.opened.Load()) }

func (g *gate) release(opened *chan struct{}) {
	if opened != nil && g.opened.CompareAndSwap(opened, nil) {
		close(*opened)
	}
}

func (g *gate) wait(ctx context.Context) {
	if opened := g.opened.Load(); opened != nil {
		select {
		case <-*opened:
		case <-ctx.Done():
		}
	}
}

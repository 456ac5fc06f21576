// Package transport balances HTTP requests to apiservers over a pool. It sits below
// client-go's authentication and retries, and keeps the promises of docs/guarantees.md.
//
// It is only the driver: it holds connections, bodies and timers, and does what
// packages session, retry and watch decide. docs/request-path.md has the design.
package transport

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/go-logr/logr"
	"golang.org/x/sync/singleflight"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/rest"
	clientgotransport "k8s.io/client-go/transport"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
)

// Counters count what the balancer did beyond sending a request once.
type Counters struct {
	Retries, Hedges, WatchMoves, OutcomesUnknown atomic.Int64
}

// Options change what a balancer does. The zero value keeps every promise.
type Options struct {
	// AllowStaleReads sends cached reads as they are.
	AllowStaleReads bool
	Log             logr.Logger
	// MinVersion, if set, rules out older servers.
	MinVersion *version.Version
	// TolerateOlder makes MinVersion a preference: an older server is used while no newer one is as healthy.
	TolerateOlder bool
	// Counters, if set, are the ones to add to. Several balancers may share them.
	Counters *Counters
}

// Balancer holds what all of one caller's transports share. Several may share a pool.
type Balancer struct {
	Counters *Counters

	pool    *pool.Pool
	origin  trust.Origin
	options Options
	// discovery is the picker's key for it.
	discovery uint64
	readyz    readyz.Reader
	// opening holds a place for each watch that is being opened.
	opening   semaphore
	etcdCheck singleflight.Group
	// unverifiable logs once.
	unverifiable sync.Once

	// mu guards the session, the machines of its calls and watches, and the routes with their paths.
	// The pool's goroutine takes it, so nothing may wait for the pool, or for anything else, while holding it.
	mu      sync.Mutex
	session session.Session
	routes  map[http.RoundTripper]weak.Pointer[route]
}

// New returns a balancer for requests that are addressed to origin.
func New(p *pool.Pool, origin trust.Origin, options Options) *Balancer {
	return &Balancer{
		Counters: cmp.Or(options.Counters, &Counters{}),

		pool: p, origin: origin, options: options, discovery: random(), opening: make(semaphore, maxOpening),
		session: session.Session{AllowStaleReads: options.AllowStaleReads, ToleratesOlder: options.TolerateOlder},
		routes:  map[http.RoundTripper]weak.Pointer[route]{},
	}
}

// random never returns zero.
func random() uint64 { return rand.Uint64() | 1 } //nolint:gosec // Spreads load; guards nothing.

// locked runs f under the lock.
func (b *Balancer) locked(f func(now time.Time)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f(time.Now())
}

// Config returns a copy of the config whose clients are balanced. The caller's
// own wrapper goes outside, where it sees one request for each call.
func (b *Balancer) Config(config *rest.Config) *rest.Config {
	balanced := rest.CopyConfig(config)
	balanced.WrapTransport = clientgotransport.Wrappers(b.Wrap, config.WrapTransport)
	return balanced
}

// Wrap returns a round tripper that balances, and sends through next.
func (b *Balancer) Wrap(next http.RoundTripper) http.RoundTripper {
	return &roundTripper{balancer: b, next: next, route: b.routeOf(next), upgrader: trust.IsUpgrader(next)}
}

// route is one transport's connections to the servers.
type route struct {
	*trust.Route
	// id stands for its client certificate.
	id    uint64
	paths map[*pool.Server]*path
}

// routeOf shares one route between the clients that client-go gave the same
// transport, so that they share connections as they would have without us.
func (b *Balancer) routeOf(next http.RoundTripper) *route {
	route := &route{Route: b.origin.Route(next), id: random(), paths: map[*pool.Server]*path{}}
	if !route.Traced() {
		return route
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if shared := b.routes[next].Value(); shared != nil {
		return shared
	}
	b.routes[next] = weak.Make(route)
	runtime.AddCleanup(route, func(next http.RoundTripper) {
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.routes[next].Value() == nil {
			delete(b.routes, next)
		}
	}, next)
	return route
}

// CloseIdleConnections closes the idle connections that the balancer itself opened.
func (b *Balancer) CloseIdleConnections() {
	b.mu.Lock()
	routes := slices.Collect(maps.Values(b.routes))
	b.mu.Unlock()
	for _, pointer := range routes {
		if route := pointer.Value(); route != nil {
			route.CloseIdleConnections()
		}
	}
}

type roundTripper struct {
	balancer *Balancer
	next     http.RoundTripper
	route    *route
	upgrader bool
}

func (rt *roundTripper) RoundTrip(req *http.Request) (*http.Response, error) {
	origin := rt.balancer.origin
	path, ours := strings.CutPrefix(req.URL.Path, origin.Prefix)
	if !ours || req.URL.Host != origin.Host || req.URL.Scheme != origin.Scheme {
		// A redirect, or a client used for something else, goes where it says.
		return rt.next.RoundTrip(req)
	}
	rt.reportUnverifiable()
	r := rt.newCall(req, path).answer()
	return r.resp, r.err
}

// reportUnverifiable says so when picks pass over the preferred server because this
// transport cannot verify it. Failover would otherwise be off, and nothing would show it.
func (rt *roundTripper) reportUnverifiable() {
	b := rt.balancer
	if home := b.pool.Home(); home != nil && !rt.route.Reaches(home.Target()) && home.Health() != balancer.Dead {
		b.unverifiable.Do(func() {
			b.options.Log.Error(trust.ErrUnverifiable, "Not using the advertised servers", "transport", fmt.Sprintf("%T", rt.next))
		})
		home.Failed(detector.Untrusted, trust.ErrUnverifiable.Error())
	}
}

// WrappedRoundTripper lets client-go find the TLS config and the dialer.
func (rt *roundTripper) WrappedRoundTripper() http.RoundTripper { return rt.next }

// CloseIdleConnections is called by http.Client and by client-go.
func (rt *roundTripper) CloseIdleConnections() {
	rt.route.CloseIdleConnections()
	utilnet.CloseIdleConnectionsFor(rt.next)
}

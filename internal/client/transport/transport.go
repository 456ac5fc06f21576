// Package transport balances HTTP requests to apiservers over a pool. It sits
// below client-go's authentication and retries, and keeps the promises of
// docs/guarantees.md: reads are repeated or hedged, writes are applied at most
// once, watches move, and no move takes back what the caller has been told.
package transport

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"weak"

	"github.com/go-logr/logr"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/rest"
	clientgotransport "k8s.io/client-go/transport"
	"k8s.io/utils/lru"

	"github.com/apilb/apilb/internal/client/budget"
	"github.com/apilb/apilb/internal/client/pool"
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
	// SharedPool means that the pool has other clients, whom this one's 429s and 401s must not move.
	SharedPool bool
}

// Balancer holds what all of one client's transports share.
type Balancer struct {
	Counters Counters

	pool     *pool.Pool
	origin   trust.Origin
	options  Options
	floors   *floors // nil if stale reads are allowed
	budget   budget.Budget
	usual    usualTimes
	outage   outage
	opinions *opinions
	runs     runs
	// reached holds versions by reach, and voids times by void. caches holds *cacheStarts, and keepers knownKeeper, by resource and version.
	reached, voids, caches, keepers *lru.Cache
	// discovery is the picker's key for it.
	discovery uint64
	readyz    readyz.Reader
	// unverifiable logs once.
	unverifiable sync.Once
	aversions    aversions
	vetted       *lru.Cache // of *version.Version, by net.Conn

	mu     sync.Mutex
	routes map[http.RoundTripper]weak.Pointer[route]
}

// New returns a balancer for requests that are addressed to origin.
func New(p *pool.Pool, origin trust.Origin, options Options) *Balancer {
	b := &Balancer{pool: p, origin: origin, options: options, routes: map[http.RoundTripper]weak.Pointer[route]{}}
	b.opinions, b.discovery = newOpinions(&b.runs), rand.Uint64()|1 //nolint:gosec // Spreads load; guards nothing.
	b.reached, b.voids, b.caches, b.keepers = lru.New(maxResources), lru.New(maxResources), lru.New(maxResources), lru.New(maxResources)
	b.usual.times = lru.New(maxKinds)
	b.vetted = lru.New(maxVetted)
	if !options.AllowStaleReads {
		b.floors = &floors{byResource: lru.New(maxResources)}
	}
	return b
}

// Config returns a copy of the config whose clients are balanced. The caller's
// own wrapper goes outside, where it sees one request for each call.
func (b *Balancer) Config(config *rest.Config) *rest.Config {
	balanced := rest.CopyConfig(config)
	balanced.WrapTransport = clientgotransport.Wrappers(b.wrap, config.WrapTransport)
	return balanced
}

func (b *Balancer) wrap(next http.RoundTripper) http.RoundTripper {
	return &roundTripper{balancer: b, next: next, route: b.routeOf(next), upgrader: trust.IsUpgrader(next)}
}

// routeOf shares one route between the clients that client-go gave the same
// transport, so that they share connections as they would have without us.
func (b *Balancer) routeOf(next http.RoundTripper) *route {
	route := &route{runs: &b.runs, Route: b.origin.Route(next)}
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
	defer b.mu.Unlock()
	for _, pointer := range b.routes {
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
	c := &call{roundTripper: rt, req: req, path: path, request: classify(req, path, rt.upgrader)}
	rt.balancer.budget.Earn()
	if c.class == classOnce {
		return c.write()
	}
	if c.discovery() {
		// One server answers, so that a resource that was listed stays so.
		c.stream = rt.balancer.discovery
	}
	var out outcome
	if c.fromVoid() {
		out = c.gone()
	} else {
		c.warmFirst()
		out = c.answer()
	}
	return out.resp, out.err
}

// dispatch gets one server's answer, in the way that the call's class allows.
func (c *call) dispatch() outcome {
	switch c.class {
	case classOnce:
		return c.once()
	case classWatch:
		return c.watch()
	default:
		return c.read()
	}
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

// Package session holds what is true for one caller: the newest versions that it has
// seen, who allowed it what, who sheds, rejects or fails it, its writes in doubt, and what it may still spend. It has
// no clock, lock, goroutine or I/O, and is not safe for concurrent use.
// docs/request-path.md has its rules.
package session

import (
	"maps"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/budget"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// Server is what the pool knows of a server, and so is true for every caller. It must be comparable.
type Server interface {
	Health() balancer.Health
	Action() detector.Action
	RTT() time.Duration
	// Epoch changes whenever the server has been found down.
	Epoch() uint64
	// Forgotten reports whether it has left the pool for good.
	Forgotten() bool
}

// Servers are those that one call can reach.
type Servers interface {
	// Pick returns the one that affinity chooses among the best that skip does not report, or nil.
	Pick(skip func(Server) bool) Server
	// All returns them in the client's order of preference, and then those that have been withdrawn.
	All() []Server
	// Several reports whether the pool has more than one.
	Several() bool
}

// Session is one caller's. The zero value is ready.
type Session struct {
	// AllowStaleReads sends cached reads as they are.
	AllowStaleReads bool
	// ToleratesOlder means that a server that is too old is passed over only for one that is as healthy.
	ToleratesOlder bool
	// Budget pays for hedges and repeats. RecheckBudget pays for checks of denials that have
	// been checked before, and is apart so that a caller who is rightly denied keeps its hedges.
	Budget, RecheckBudget budget.Budget

	peers      map[Server]*peer
	avoidances []Avoidance
	// resources are by apirequest.Request.Resource.
	resources recent[string, *resource]
	// etcdDownUntil is when the last finding that no server has etcd runs out.
	etcdDownUntil time.Time
	// earlyBudget pays for the comparisons of watches that do not wait their turn. Events earn it.
	earlyBudget budget.Budget
	denials
	doubts
	latencies
}

// peer is this caller's record of one server.
type peer struct {
	// hold is what the caller has against it, and sheds counts its 429s in a row.
	hold  Avoidance
	sheds int
	// older means that it was too old when it was last asked.
	older bool
	// answered is when it last let a request through, and promised when one that makes the caller expect more: a write, or discovery.
	answered, promised time.Time
	// lateUntil is when a late write on it stops counting.
	lateUntil time.Time
	asks      Asks
	asksAt    time.Time
	// These outlast a connection, which a server may end every few seconds.
	failures recent[operation, failures]
	progress recent[cache, *progress]

	epoch   uint64
	process *process
}

// process is what has been learned of a server since it last may have restarted.
type process struct {
	// user is the last whom it authenticated.
	user uint64
	// revisions are by resource, and caches by resource and API version.
	revisions recent[string, *revision]
	caches    recent[string, cacheStart]
}

func (s *Session) peer(server Server) *peer {
	p := s.peers[server]
	if p == nil {
		if s.peers == nil {
			s.peers = map[Server]*peer{}
		}
		maps.DeleteFunc(s.peers, func(other Server, _ *peer) bool { return other.Forgotten() })
		p = &peer{}
		s.peers[server] = p
	}
	if epoch := server.Epoch(); p.epoch != epoch {
		p.epoch, p.process, p.hold, p.older, p.failures = epoch, nil, Avoidance{}, false, recent[operation, failures]{}
	}
	if p.process == nil {
		p.process = &process{}
	}
	return p
}

// Reconnected records a connection that has taken the place of another, and so may lead to a new process.
func (s *Session) Reconnected(server Server) { s.peer(server).process = nil }

// resource is what the caller knows of one resource, whichever server told it.
type resource struct {
	// floor is nil until the resource has had a cached read.
	floor *floor
	// lost holds when each version was found to be ahead of etcd.
	lost recent[uint64, time.Time]
	// backends are by API version.
	backends   recent[string, knownBackend]
	comparison comparison
}

func (s *Session) resource(req *apirequest.Request) *resource {
	r, known := s.resources.get(req.Resource)
	if !known {
		r = &resource{}
		s.resources.put(req.Resource, r)
	}
	return r
}

type knownBackend struct {
	backend apirequest.Backend
	until   time.Time
}

// Backend returns what keeps the request's resource, if that is known.
func (s *Session) Backend(now time.Time, req *apirequest.Request) (_ apirequest.Backend, known bool) {
	if !req.Custom() {
		return apirequest.Registry, true
	}
	found, _ := s.resource(req).backends.get(req.Version)
	return found.backend, now.Before(found.until)
}

// LearnBackend takes what a server's discovery said. That one server lacks a resource says nothing of the others.
func (s *Session) LearnBackend(now time.Time, req *apirequest.Request, backend apirequest.Backend) {
	if backend != apirequest.Missing {
		s.resource(req).backends.put(req.Version, knownBackend{backend, now.Add(standsFor)})
	}
}

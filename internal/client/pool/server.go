package pool

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
)

// User is work in progress on a server: a request, a watch or a connection.
type User interface {
	// Reconsider is called when the pool has changed. It runs under the pool's
	// lock, so it must not block, and may only pick and read.
	Reconsider(Standing)
	// Pinger returns a way to check the server as this user reaches it, or nil.
	// The result must stay usable after the user has ended.
	Pinger() Pinger
}

// Server is one address in the pool. Its counters outlive changes of health.
type Server struct {
	// Load counts short requests, for the picker.
	Load balancer.Load

	pool     *Pool
	listing  atomic.Pointer[listing]
	health   atomic.Uint32 // balancer.Health
	standing atomic.Uint32 // Standing

	// Moments, on the pool's clock.
	used, heard, fresh, abandoned atomic.Int64
	// events counts fresh answers since the last ping.
	events atomic.Int64
	// stale counts answers since the last fresh one.
	stale                  atomic.Int64
	issued, streams, pings atomic.Int64
	vetted                 atomic.Bool
	accused                atomic.Bool

	wake   chan struct{}
	parked atomic.Bool

	usersMu   sync.Mutex
	users     map[User]uint64 // to the order in which they began
	busySince time.Duration

	// Guarded by pool.mu.
	verdict
	schedule
	withdrawn time.Duration
}

func newServer(p *Pool, l *listing) *Server {
	s := &Server{pool: p, wake: make(chan struct{}, 1), users: map[User]uint64{}}
	s.listing.Store(l)
	return s
}

// Target returns where the server is, and how far to trust that.
func (s *Server) Target() trust.Target { return s.listing.Load().target }

// Health returns the server's rank in this client's eyes.
func (s *Server) Health() balancer.Health { return balancer.Health(s.health.Load()) } //nolint:gosec // Stored from a Health.

// Standing returns what the server's users should do.
func (s *Server) Standing() Standing { return Standing(s.standing.Load()) } //nolint:gosec // Stored from a Standing.

// Begin registers a user until End. A stream is long-lived, and does not count as load.
func (s *Server) Begin(u User, stream bool) {
	now := s.pool.now()
	s.used.Store(int64(now))
	order := s.issued.Add(1)
	if stream {
		s.streams.Add(1)
	} else {
		s.Load.Begin()
	}
	s.usersMu.Lock()
	if len(s.users) == 0 {
		s.busySince = now
	}
	s.users[u] = uint64(order) //nolint:gosec // Counts up from zero.
	s.usersMu.Unlock()
	if s.parked.Load() {
		s.nudge()
	}
}

// End undoes Begin. Further calls do nothing.
func (s *Server) End(u User, stream bool) {
	s.usersMu.Lock()
	_, open := s.users[u]
	delete(s.users, u)
	s.usersMu.Unlock()
	if !open {
		return
	}
	s.used.Store(int64(s.pool.now()))
	if stream {
		s.streams.Add(-1)
	} else {
		s.Load.End()
	}
}

// staleAnswers is how many answers from a cache earn a ping. A server that has
// lost its storage gives them for as long as it is asked.
const staleAnswers = 50

// Heard records that the server sent something. It is fresh if it shows that
// the server's storage works too.
func (s *Server) Heard(fresh bool) {
	now := int64(s.pool.now())
	s.heard.Store(now)
	if fresh {
		s.fresh.Store(now)
		s.stale.Store(0)
		if s.events.Add(1) == busyEvents {
			s.nudge()
		}
	} else if s.stale.Add(1) == staleAnswers {
		s.Check(Routinely, nil)
	}
}

// Vetted reports whether the server has passed a ping since Unvet.
func (s *Server) Vetted() bool { return s.vetted.Load() }

// Unvet records a new connection, behind which the server may have restarted.
func (s *Server) Unvet() { s.vetted.Store(false) }

func (s *Server) nudge() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// newestPinger asks the user that began last, whose credentials are the least likely to have expired.
func (s *Server) newestPinger() Pinger {
	s.usersMu.Lock()
	defer s.usersMu.Unlock()
	var newest User
	for u, order := range s.users {
		if order > s.users[newest] {
			newest = u
		}
	}
	if newest == nil {
		return nil
	}
	return newest.Pinger()
}

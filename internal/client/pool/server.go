package pool

import (
	"cmp"
	"container/list"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
)

// User is work in progress on a server: a request, a watch or a connection.
type User interface {
	// Reconsider is called when the pool has changed. It runs on the pool's
	// goroutine, so it must not block, and may only pick and read.
	Reconsider(detector.Action)
	// Pinger returns a way to check servers as this user reaches them, or nil.
	// The result must stay usable after the user has ended.
	Pinger() Pinger
}

// Server is one address in the pool. Its counters outlive changes of health.
type Server struct {
	// Load counts short requests, for the picker.
	Load balancer.Load

	pool     *Pool
	standing atomic.Pointer[standing]

	// The request path notes these for the detector. They are moments on the pool's clock, and counts.
	used, heard, served, stored atomic.Int64
	messages, issued, pings     atomic.Int64
	rtt                         atomic.Int64
	epoch                       atomic.Uint64
	forgotten                   atomic.Bool

	mu    sync.Mutex
	users map[User]*list.Element
	// requests and streams hold a use for each user, the oldest first. They are
	// apart so that a step takes no longer for the streams that are open.
	requests, streams list.List
	// sessions counts the streams that are not reported.
	sessions int

	// These belong to the pool's goroutine.
	record    detector.Server
	listing   listing
	withdrawn detector.Time
	pinging   context.Context
	endPings  context.CancelFunc
}

// use says when a user began, and when it is overdue. A stream never is.
type use struct {
	user           User
	since, overdue detector.Time
	session        bool
}

// useOf returns the zero value for nil.
func useOf(e *list.Element) use {
	if e == nil {
		return use{}
	}
	return e.Value.(use)
}

// Target returns where the server is, and how far to trust that.
func (s *Server) Target() trust.Target { return s.standing.Load().target }

// Address returns the address that the control plane gave, or else the configured one.
func (s *Server) Address() string { return s.standing.Load().address() }

// Health returns the server's rank in this client's eyes.
func (s *Server) Health() balancer.Health { return s.standing.Load().health }

// Action returns what the server's users should do.
func (s *Server) Action() detector.Action { return s.standing.Load().action }

// RTT returns the usual time of a ping, or zero before the first.
func (s *Server) RTT() time.Duration { return time.Duration(s.rtt.Load()) }

// Forgotten reports whether the server has left the pool for good.
func (s *Server) Forgotten() bool { return s.forgotten.Load() }

// Stream is the limit of a user that is long-lived, and so does not count as load.
const Stream time.Duration = 0

// Begin registers a request until End. It is overdue after the limit.
func (s *Server) Begin(u User, limit time.Duration) {
	s.issued.Add(1)
	s.register(use{user: u}, limit)
}

// BeginConnection registers a stream that is no request, but carries any number of them unseen.
func (s *Server) BeginConnection(u User) { s.register(use{user: u}, Stream) }

// BeginSession registers a stream that can never move, such as an exec, until End. It is not reported, so that a drain does not wait for it.
func (s *Server) BeginSession(u User) { s.register(use{user: u, session: true}, Stream) }

func (s *Server) register(next use, limit time.Duration) {
	s.mu.Lock()
	u := next.user
	next.since = s.pool.now()
	if next.session {
		s.sessions++
	}
	if limit == Stream {
		s.users[u] = s.streams.PushBack(next)
	} else {
		s.Load.Begin()
		next.overdue = next.since + limit
		s.users[u] = s.requests.PushBack(next)
	}
	s.mu.Unlock()
	s.used.Store(int64(next.since))
	s.pool.recentPinger.keep(u, next.since)
	s.pool.stir()
}

// End undoes any of the Begin methods. Further calls do nothing.
func (s *Server) End(u User) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch e := s.users[u]; {
	case e == nil:
	case useOf(e).overdue == 0:
		s.used.Store(int64(s.pool.now()))
		if s.streams.Remove(e).(use).session {
			s.sessions--
		}
	default:
		s.Load.End()
		s.requests.Remove(e)
	}
	delete(s.users, u)
}

func (s *Server) openStreams() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return int64(s.streams.Len() - s.sessions)
}

// Users returns those that are open.
func (s *Server) Users() []User {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.users))
}

// Heard records that the server sent something.
func (s *Server) Heard() {
	s.heard.Store(int64(s.pool.now()))
	s.messages.Add(1)
	s.pool.stir()
}

// Served is Heard for a good answer in the usual time. It was stored if it needed the server's storage.
func (s *Server) Served(stored bool) {
	s.Heard()
	s.served.Store(s.heard.Load())
	if stored {
		s.stored.Store(s.heard.Load())
	}
}

// Failed reports a request's failure, as detector.Failed describes. Like the
// other reports, it returns once picks reflect it.
func (s *Server) Failed(fault detector.Fault, detail string) {
	s.report(detector.Event{Kind: detector.Failed, Fault: fault, Detail: detail})
}

// HedgeLost reports that another server answered a read far sooner.
func (s *Server) HedgeLost(stored bool) {
	s.report(detector.Event{Kind: detector.HedgeLost, Stored: stored})
}

// Epoch changes whenever the server has been found down, and so may have restarted.
func (s *Server) Epoch() uint64 { return s.epoch.Load() }

func (s *Server) report(e detector.Event) {
	e.Server = &s.record
	s.pool.do(func() { s.queue(e) })
}

// queue keeps an event for the next step.
func (s *Server) queue(e detector.Event) {
	if !s.Forgotten() {
		s.pool.events = append(s.pool.events, e)
	}
}

// traffic returns what the request path has noted.
func (s *Server) traffic() detector.Traffic {
	t := detector.Traffic{
		Heard: detector.Time(s.heard.Load()), Messages: s.messages.Load(),
		Served: detector.Time(s.served.Load()), Stored: detector.Time(s.stored.Load()),
	}
	earlier := func(a, b detector.Time) detector.Time { return min(cmp.Or(a, b), cmp.Or(b, a)) }
	s.mu.Lock()
	defer s.mu.Unlock()
	t.OpenSince = earlier(useOf(s.requests.Front()).since, useOf(s.streams.Front()).since)
	for e := s.requests.Front(); e != nil; e = e.Next() {
		t.Overdue = earlier(t.Overdue, useOf(e).overdue)
	}
	return t
}

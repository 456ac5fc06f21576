// Package testservers stands in for a pool in the tests of the request path's rules.
package testservers

import (
	"slices"
	"strings"
	"time"

	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// Server implements session.Server with whatever a test sets.
type Server struct {
	Name      string
	Rank      balancer.Health
	Told      detector.Action
	RoundTrip time.Duration
	Restarts  uint64
	// Gone means that it has left the pool for good.
	Gone bool
}

// Health returns Rank.
func (s *Server) Health() balancer.Health { return s.Rank }

// Action returns Told.
func (s *Server) Action() detector.Action { return s.Told }

// RTT returns RoundTrip.
func (s *Server) RTT() time.Duration { return s.RoundTrip }

// Epoch returns Restarts.
func (s *Server) Epoch() uint64 { return s.Restarts }

// Forgotten returns Gone.
func (s *Server) Forgotten() bool { return s.Gone }

// String returns Name.
func (s *Server) String() string { return s.Name }

// states are the ranks and actions that a pool gives, by the words that scripts use for them.
var states = map[string]Server{
	"healthy":  {},
	"draining": {Rank: balancer.Draining, Told: detector.Leave},
	"slow":     {Rank: balancer.Degraded, Told: detector.MoveReads},
	"standby":  {Rank: balancer.Standby, Told: detector.Leave},
	"suspect":  {Rank: balancer.Unhealthy, Told: detector.MoveReads},
	"etcdless": {Rank: balancer.Unhealthy, Told: detector.FailWrites},
	"dead":     {Rank: balancer.Dead, Told: detector.CloseConns},
	// These look bad, but no other server is better.
	"unhealthy-but-kept": {Rank: balancer.Unhealthy},
	"dead-but-kept":      {Rank: balancer.Dead},
}

// Become sets the rank and action that the word stands for. It panics if there is no such state.
func (s *Server) Become(word string) {
	state, known := states[word]
	if !known {
		panic("no server can be " + word)
	}
	s.Rank, s.Told = state.Rank, state.Told
}

// Servers implements session.Servers. They are in the client's order of preference.
type Servers []*Server

// New returns n healthy servers, named a, b, c and so on.
func New(n int) (servers Servers) {
	for name := range strings.SplitSeq("abcdefgh"[:n], "") {
		servers = append(servers, &Server{Name: name})
	}
	return servers
}

// Named panics if there is no such server.
func (all Servers) Named(name string) *Server {
	return all[slices.IndexFunc(all, func(s *Server) bool { return s.Name == name })]
}

// Pick returns the first of the best rank that skip does not report, or nil.
func (all Servers) Pick(skip func(session.Server) bool) (best session.Server) {
	for _, s := range all.All() {
		if !skip(s) && (best == nil || s.Health() < best.Health()) {
			best = s
		}
	}
	return best
}

// All returns those that are not gone, in a new slice.
func (all Servers) All() (listed []session.Server) {
	for _, s := range all {
		if !s.Gone {
			listed = append(listed, s)
		}
	}
	return listed
}

// Several reports whether there is more than one.
func (all Servers) Several() bool { return len(all.All()) > 1 }

// Names joins the names of servers that come from this package, as in "a,c".
func Names(servers []session.Server) string {
	var names []string
	for _, s := range servers {
		names = append(names, s.(*Server).Name)
	}
	return strings.Join(names, ",")
}

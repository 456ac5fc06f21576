package pool

import (
	"math/rand/v2"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

// Fault is what this client has found wrong with a server.
type Fault uint8

const (
	// None means nothing.
	None Fault = iota
	// Shedding servers keep answering this client with 429.
	Shedding
	// Slow servers keep being outrun by hedges.
	Slow
	// Suspect servers are late with a ping, or broke a connection. One good
	// ping clears them, with nothing held against them.
	Suspect
	// Unready servers say so themselves.
	Unready
	// Unreachable servers take no new connection. Old ones may still work.
	Unreachable
	// Untrusted servers show a certificate that is not an apiserver's.
	Untrusted
	// NoStorage servers say that they have lost etcd.
	NoStorage
	// Silent servers have sent nothing at all while a ping ran out.
	Silent
)

// String returns the word used in logs and metrics.
func (f Fault) String() string {
	return [...]string{"none", "shedding", "slow", "suspect", "unready", "unreachable", "untrusted", "no_storage", "silent"}[f]
}

const (
	// firstHold is how long a server is left alone after a fault. It doubles
	// for each fault that follows a return within forgiveAfter, up to maxHold.
	firstHold    = 3 * time.Second
	maxHold      = time.Minute
	forgiveAfter = time.Minute

	// strikeSpan is how long hedges must go on outrunning a server. Requests
	// that one short pause delayed together are one piece of evidence.
	strikeSpan = 180 * time.Millisecond
	// strikeLife is how long a strike waits for the next.
	strikeLife = time.Minute
	// sheddingStrikes is how many 429s in a row make a server Shedding.
	sheddingStrikes = 3
)

// verdict is this client's own judgement of a server.
type verdict struct {
	fault     Fault
	detail    string
	offences  int
	holdUntil time.Duration
	returned  time.Duration

	firstOutrun time.Duration
	sheds       int
	// advertised is whether the control plane listed the server when last asked.
	advertised bool
}

// Fail records a fault that a user met. The pinger, if any, checks for recovery.
func (s *Server) Fail(fault Fault, detail string, pinger Pinger) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.offerLocked(pinger)
	if fault == Suspect {
		s.urgency = Now
	}
	s.convictLocked(fault, detail)
}

// Outrun records that another server answered a read far sooner than this one.
func (s *Server) Outrun(pinger Pinger) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.offerLocked(pinger)
	s.accused.Store(true)
	switch age := s.pool.now() - s.firstOutrun; {
	case age > strikeLife:
		s.pool.config.Log.V(1).Info("Hedged a read", "server", s.Target().HostPort, "cause", Slow.String(), "detail", "another server answered first")
		s.firstOutrun = s.pool.now()
		s.urgency = Now
		s.nudge()
	case age >= strikeSpan:
		s.convictLocked(Slow, "other servers keep answering far sooner")
	}
}

// Shed records a 429.
func (s *Server) Shed(pinger Pinger) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.offerLocked(pinger)
	s.accused.Store(true)
	if s.sheds++; s.sheds >= sheddingStrikes {
		s.convictLocked(Shedding, "it keeps answering 429")
	}
}

// Served records a good answer, which was fresh as in Heard.
func (s *Server) Served(fresh bool) {
	s.Heard(fresh)
	bad := s.Health() >= balancer.Unhealthy
	if !bad && !s.accused.Load() {
		return
	}
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.sheds = 0
	if fresh {
		s.firstOutrun = 0
	}
	s.accused.Store(s.firstOutrun != 0)
	if s.fault >= Suspect && s.Standing() == Keep {
		// Nothing is better and this one answers, so do not sit out the hold.
		s.holdUntil, s.urgency = 0, max(s.urgency, Soon)
		s.nudge()
	}
}

// convictLocked records a fault, unless a graver one stands.
func (s *Server) convictLocked(fault Fault, detail string) {
	if fault > s.fault {
		s.setFaultLocked(fault, detail)
	}
	s.nudge()
}

func (s *Server) setFaultLocked(fault Fault, detail string) {
	if fault == s.fault || s.pool.ctx.Err() != nil {
		return
	}
	now := s.pool.now()
	switch {
	case fault == None:
		if s.convicted() {
			s.returned = now
		}
		s.holdUntil = 0
	case fault != Suspect && s.holdUntil == 0:
		if now-s.returned > forgiveAfter {
			s.offences = 0
		}
		hold := min(firstHold<<min(s.offences, 5), maxHold)
		// The jitter keeps a fleet from returning all at once.
		s.holdUntil = now + hold + rand.N(hold/2) //nolint:gosec // Spreads load; guards nothing.
		s.offences++
	}
	if fault != Suspect && (fault != None || s.convicted()) {
		s.firstOutrun, s.sheds = 0, 0
	}
	s.fault, s.detail = fault, detail
	s.pool.publishLocked()
}

func (s *Server) convicted() bool { return s.holdUntil != 0 || s.fault != None && s.fault != Suspect }

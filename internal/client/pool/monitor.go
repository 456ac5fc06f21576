package pool

import "time"

// Urgency is how soon a ping is wanted.
type Urgency uint8

const (
	// Routinely pings if none was sent in the last five seconds.
	Routinely Urgency = iota + 1
	// Soon pings if none was sent in the last second.
	Soon
	// Now is for evidence that points at this server alone.
	Now
)

const (
	// idlePing is the least time between two pings from an idle client.
	idlePing = 5 * time.Second
	// busyPing is the same for a client that had busyEvents answers since the last.
	busyPing   = time.Second
	busyEvents = 10
	// urgentPing is the least time between any two pings.
	urgentPing = 100 * time.Millisecond
	// quiet is how long a server with open work may show no sign of health before it is pinged.
	quiet = 280 * time.Millisecond

	// linger is how long a withdrawn server is remembered, in case it returns.
	linger = time.Minute
)

// schedule decides when to ping.
type schedule struct {
	pinger   Pinger
	urgency  Urgency
	lastPing time.Duration
	// ranOut is when the last ping that got no answer at all was sent.
	ranOut time.Duration
}

// Check asks for a ping. The pinger may be nil, to use that of the newest user.
func (s *Server) Check(urgency Urgency, pinger Pinger) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.offerLocked(pinger)
	if pinger == nil {
		s.offerLocked(s.newestPinger())
	}
	s.urgency = max(s.urgency, urgency)
	s.nudge()
}

// Overdue asks for a ping because work that began at start is late, unless the
// server has shown since then that it is well.
func (s *Server) Overdue(start time.Time) {
	if time.Duration(s.fresh.Load()) < start.Sub(s.pool.epoch) {
		s.Check(Soon, nil)
	}
	if s.pool.allLookBad() {
		// A verdict may have outlasted its fault.
		for _, other := range s.pool.view.Load().servers {
			other.Check(Routinely, s.newestPinger())
		}
	}
}

func (s *Server) offerLocked(pinger Pinger) {
	if pinger != nil {
		s.pinger = pinger
	}
}

// monitor sends all of the server's pings, one at a time.
func (s *Server) monitor() {
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	for s.pool.ctx.Err() == nil {
		s.parked.Store(true)
		wait, busy, forgotten := s.plan()
		if forgotten {
			return
		}
		s.parked.Store(!busy)
		if wait <= 0 {
			s.ping()
			continue
		}
		timer.Reset(wait)
		select {
		case <-timer.C:
		case <-s.wake:
		case <-s.pool.ctx.Done():
		}
	}
}

// plan returns how long to wait before the next ping, and whether the server has users.
func (s *Server) plan() (wait time.Duration, busy, forgotten bool) {
	p := s.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	s.usersMu.Lock()
	busy, busySince := len(s.users) > 0, s.busySince
	s.usersMu.Unlock()

	now := p.now()
	due := now + time.Hour
	if s.withdrawn != 0 && !busy {
		if now-s.withdrawn < linger {
			return s.withdrawn + linger - now, false, false
		}
		delete(p.servers, s.Target().HostPort)
		return 0, false, true
	}
	if len(p.servers) == 1 && s.fault == None {
		// There is nowhere else to go, so a ping could change nothing.
		s.urgency = 0
		return idlePing, true, false
	}
	gaps := [...]time.Duration{Routinely: idlePing, Soon: busyPing, Now: urgentPing}
	wary := s.waryLocked()
	if wary {
		gaps[Now] = busyPing
	}
	if busy {
		gap := idlePing
		if s.events.Load() >= busyEvents && !wary {
			gap = busyPing
		}
		due = max(max(time.Duration(s.fresh.Load()), busySince)+quiet, s.lastPing+gap)
	}
	if s.urgency != 0 {
		due = min(due, s.lastPing+gaps[s.urgency])
	}
	switch s.fault {
	case None:
	case Suspect, Unreachable: // A refused connection costs an apiserver nothing.
		due = min(due, max(s.holdUntil, s.lastPing+busyPing))
	default:
		due = min(due, max(s.holdUntil, s.lastPing+idlePing))
	}
	if s.needsWitnessLocked() {
		if time.Duration(s.fresh.Load()) < p.restFrom {
			due = max(due, p.restUntil)
		}
		if p.inquiries > 0 {
			// This server is being asked already, or soon will be.
			due = max(due, now+urgentPing)
		}
	}
	return due - now, busy, false
}

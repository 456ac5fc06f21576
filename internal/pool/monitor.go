package pool

import (
	"context"
	"fmt"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

// Pinger checks one server. It returns None if the server is ready, and Silent
// if ctx ended first.
type Pinger func(ctx context.Context) (fault Fault, detail string)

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

	// minPatience is how long a ping may go unanswered before the server is
	// Suspect. It grows with latency, up to maxPatience.
	minPatience = 170 * time.Millisecond
	maxPatience = time.Second
	// wariness is how long a false alarm counts. It shows that this machine or
	// the cluster is busy, which a fleet that pings and moves would make worse.
	wariness = 30 * time.Second
	// confirm is how much longer the silence must last before writes are given up.
	confirm = 1500 * time.Millisecond
	// pingTimeout outlasts the two seconds that /readyz waits for etcd.
	pingTimeout = 3 * time.Second
	// lateTimer is how late a timer must fire to show that this process was the one that paused.
	lateTimer = 50 * time.Millisecond

	// linger is how long a withdrawn server is remembered, in case it returns.
	linger = time.Minute
)

// schedule decides when to ping.
type schedule struct {
	pinger   Pinger
	urgency  Urgency
	lastPing time.Duration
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
}

// Vet pings the server and waits, and reports whether it is ready.
func (s *Server) Vet(ctx context.Context, pinger Pinger) bool {
	s.pings.Add(1)
	ctx, cancel := context.WithTimeout(ctx, maxPatience)
	defer cancel()
	fault, detail := pinger(ctx)
	if fault == None || fault == Silent {
		s.vetted.Store(true)
		return true
	}
	s.Fail(fault, detail, pinger)
	return false
}

// Recheck pings a server that is held to be bad, and reports whether it passed
// in time. It must still sit out its hold before it is picked by choice.
func (s *Server) Recheck(ctx context.Context, pinger Pinger) bool {
	s.pings.Add(1)
	ctx, cancel := context.WithTimeout(ctx, maxPatience)
	defer cancel()
	fault, _ := pinger(ctx)
	if fault == None {
		s.judge(pingResult{}, s.pool.now(), false)
	}
	return fault == None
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
	return due - now, busy, false
}

type pingResult struct {
	fault  Fault
	detail string
}

// ping checks the server, and judges it as the silence lengthens.
func (s *Server) ping() {
	p := s.pool
	p.mu.Lock()
	s.offerLocked(s.newestPinger())
	pinger, patience, start := s.pinger, s.patienceLocked(), p.now()
	s.lastPing, s.urgency = start, 0
	p.mu.Unlock()
	known := s.heard.Load() != 0
	s.events.Store(0)
	s.stale.Store(0)
	if pinger == nil {
		// Only time can clear a server that cannot be asked.
		s.judge(pingResult{}, start, false)
		return
	}

	ctx, cancel := context.WithCancel(p.ctx)
	defer cancel()
	s.pings.Add(1)
	results := make(chan pingResult, 1)
	go func() {
		fault, detail := pinger(ctx)
		results <- pingResult{fault, detail}
	}()
	for _, stage := range []struct {
		wait  time.Duration
		fault Fault
	}{{patience, Suspect}, {confirm, Silent}, {pingTimeout - confirm, Silent}} {
		if result, answered := await(results, stage.wait); answered {
			s.judge(result, start, known)
			return
		}
		if time.Duration(s.heard.Load()) < start {
			p.mu.Lock()
			s.convictLocked(stage.fault, fmt.Sprintf("no answer to a ping in %v", (p.now()-start).Round(10*time.Millisecond)))
			p.mu.Unlock()
		}
	}
	cancel()
	<-results
}

// await waits for a result through one whole period in which this process ran.
func await(results <-chan pingResult, period time.Duration) (pingResult, bool) {
	for {
		start := time.Now()
		select {
		case result := <-results:
			return result, true
		case <-time.After(period):
		}
		if time.Since(start) < period+lateTimer {
			return pingResult{}, false
		}
		period = min(period, minPatience)
	}
}

// judge takes a ping's result. known is false for the first contact with a server, which is always slow.
func (s *Server) judge(result pingResult, start time.Duration, known bool) {
	p := s.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	switch {
	case p.ctx.Err() != nil:
	case result.fault == Suspect:
		s.convictLocked(Suspect, result.detail)
	case result.fault != None:
		s.Unvet()
		s.setFaultLocked(result.fault, result.detail)
	default:
		s.vetted.Store(true)
		s.heard.Store(int64(now))
		if s.fault <= Suspect && now-start > max(minPatience, 4*s.Load.Latency()) && known {
			p.falseAlarm = now
		}
		if now >= s.holdUntil {
			s.setFaultLocked(None, "")
		} else if s.fault > Unready {
			// It is back, but must still sit out its hold.
			s.setFaultLocked(Unready, "recovering")
		}
	}
}

// waryLocked reports whether the client should distrust its own suspicion of the
// server: it has lately been wrong, or already suspects another, and nobody else agrees.
func (s *Server) waryLocked() bool {
	if s.listing.Load().member.Health == balancer.Unhealthy {
		return false
	}
	for _, other := range s.pool.servers {
		if other != s && other.fault == Suspect {
			return true
		}
	}
	return s.pool.now()-s.pool.falseAlarm < wariness
}

func (s *Server) patienceLocked() time.Duration {
	// If nothing has been heard, the ping must shake hands first, on a path that is unknown.
	if s.heard.Load() == 0 || s.waryLocked() {
		return maxPatience
	}
	return min(max(minPatience, 4*s.Load.Latency()), maxPatience)
}

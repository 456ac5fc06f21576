package pool

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

// Pinger checks a server, which need not be that of the user who made it. It
// returns None if the server is ready, and Silent if ctx ended first.
type Pinger func(ctx context.Context, s *Server) (fault Fault, detail string)

// ErrHangUp is a cause with which a ping's context may end. It asks the pinger to close
// the connection that it used, if that is an old one: a new one may work where it is dead.
var ErrHangUp = errors.New("nothing arrives on the connection")

const (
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
)

type pingResult struct {
	fault  Fault
	detail string
}

// ask sends one ping, and records no fault.
func (s *Server) ask(ctx context.Context, pinger Pinger) pingResult {
	s.pings.Add(1)
	fault, detail := pinger(ctx, s)
	if fault != None {
		// The ping may have opened a connection to a server that has restarted.
		s.Unvet()
	}
	return pingResult{fault, detail}
}

// askBriefly is ask for a caller that waits.
func (s *Server) askBriefly(ctx context.Context, pinger Pinger) pingResult {
	ctx, cancel := context.WithTimeout(ctx, maxPatience)
	defer cancel()
	return s.ask(ctx, pinger)
}

// Vet pings the server and waits, and reports whether it is ready.
func (s *Server) Vet(ctx context.Context, pinger Pinger) bool {
	result := s.askBriefly(ctx, pinger)
	if result.fault == None || result.fault == Silent {
		s.vetted.Store(true)
		return true
	}
	s.Fail(result.fault, result.detail, pinger)
	return false
}

// Recheck pings a server that is held to be bad, and reports whether it passed
// in time. Passing does not cut its hold short, unless all the servers look bad.
func (s *Server) Recheck(ctx context.Context, pinger Pinger) bool {
	result := s.askBriefly(ctx, pinger)
	if result.fault == None {
		s.judge(result, s.pool.now(), false)
	}
	return result.fault == None
}

// ping checks the server, and judges it.
func (s *Server) ping() {
	p := s.pool
	p.mu.Lock()
	s.offerLocked(s.newestPinger())
	pinger, patience, needsWitness, start := s.pinger, s.patienceLocked(), s.needsWitnessLocked(), p.now()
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
	switch result, answered := s.askPatiently(pinger, start, patience, needsWitness); {
	case !answered:
	case result.fault == NoStorage && needsWitness && !s.aloneWithoutStorage(pinger):
		s.heard.Store(int64(p.now()))
		s.rest()
	default:
		s.judge(result, start, known)
	}
}

// askPatiently sends a ping, and judges the server as the silence lengthens.
func (s *Server) askPatiently(pinger Pinger, start, patience time.Duration, needsWitness bool) (result pingResult, answered bool) {
	ctx, cancel := context.WithCancel(s.pool.ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	results, counts := make(chan pingResult, 1), make(chan time.Time, 1)
	running.Go(func() { results <- s.ask(ctx, pinger) })
	if needsWitness {
		running.Go(func() { s.witnessSilence(ctx, pinger, start, patience, counts) })
	} else {
		counts <- time.Now()
	}

	if result, answered = await(results, patience); answered {
		return result, true
	}
	select {
	case result = <-results:
		return result, true
	case <-time.After(searchTimeout):
		s.runOut(start)
		return result, false
	case from := <-counts:
		result, answered = await(results, time.Until(from))
	}
	if !answered {
		s.blameSilence(Suspect, start)
		result, answered = await(results, confirm)
	}
	if !answered {
		s.blameSilence(Silent, start)
		result, answered = await(results, pingTimeout-confirm)
	}
	return result, answered
}

// rest holds the client's pings back, after one that found all the servers in
// trouble. It ends for a server that shows itself well.
func (s *Server) rest() {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.pool.restFrom, s.pool.restUntil = s.pool.now(), s.lastPing+idlePing
}

// blameSilence records a fault if the server has sent nothing at all since a ping was sent.
func (s *Server) blameSilence(fault Fault, sent time.Duration) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	if !s.heardSince(sent) {
		s.convictLocked(fault, fmt.Sprintf("no answer to a ping in %v", (s.pool.now()-sent).Round(10*time.Millisecond)))
	}
}

// runOut ends a ping during which no server answered. Twice in a row, that
// counts without a witness, so that work does not wait on the server for ever.
func (s *Server) runOut(sent time.Duration) {
	if s.heardSince(sent) {
		return
	}
	s.rest()
	s.pool.mu.Lock()
	before := s.ranOut
	s.ranOut = sent
	s.pool.mu.Unlock()
	if before != 0 {
		s.blameSilence(Silent, before)
	}
}

func (s *Server) heardSince(moment time.Duration) bool {
	return time.Duration(s.heard.Load()) >= moment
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
		s.setFaultLocked(result.fault, result.detail)
	default:
		s.vetted.Store(true)
		s.heard.Store(int64(now))
		if s.fault <= Suspect && now-start > max(minPatience, 4*s.Load.Latency()) && known {
			// The gap to the next ping counts from here, which leaves the server time for its backlog.
			p.falseAlarm, s.lastPing = now, now
		}
		// While all the servers look bad, a dead one that passes need not sit out its hold.
		if now >= s.holdUntil || s.Health() == balancer.Dead && p.allLookBad() {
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

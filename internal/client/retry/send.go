package retry

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// thirdServer is how long a read waits before a hedge is hedged in turn. Two servers that
	// are late together are nearly always a stall of all, which more requests would prolong.
	thirdServer = 600 * time.Millisecond
	// slowHandshake is longer than TCP's and TLS's take on a link of 250 ms.
	slowHandshake = 600 * time.Millisecond
	// copyAfter is the least that a conditional write waits before a second copy is sent on a hunch. A copy
	// costs a call of each webhook, and may cost the certainty of a Conflict, so it waits longer than a read.
	copyAfter = 500 * time.Millisecond
	// maxTries is how often one server is asked.
	maxTries = 3
	// anyRank rules out no server.
	anyRank = session.TooOld
)

// hedge starts another attempt if all that run are in trouble.
func (m *Machine) hedge(best *Attempt) {
	purpose := Hedge
	if m.mayHaveApplied() {
		purpose = Copy
	}
	if purpose == Copy && !m.Conditional || m.Serial || !m.writes() && m.any(Denied) {
		return
	}
	worst := m.worstWorthAsking(best)
	for _, a := range m.attempts {
		if a.Outcome != Running {
			continue
		}
		rank := m.rank(a.Server)
		switch {
		case a.Purpose == Recheck:
			return
		case a.condemned(detector.MoveReads):
		case !m.reached(a.due()):
			return
		case rank >= balancer.Unhealthy:
		case m.mayBeSlowEverywhere(a):
			// The ping will tell.
			return
		case m.writes() && purpose == Hedge:
			// A degraded server may have lost etcd, and would take the only body.
			worst = min(worst, max(rank, balancer.Draining))
		default:
			worst = min(worst, max(rank, balancer.Degraded))
		}
	}
	if s := m.untried(worst); s != nil && m.pay() {
		m.send(s, purpose)
	}
}

// mayBeSlowEverywhere reports whether a late attempt has no usual time to go by. That excuses only
// work on the request: until it has been heard, a server that finishes no handshake takes seconds to get a verdict.
func (m *Machine) mayBeSlowEverywhere(a *Attempt) bool {
	untimed := m.Goal == Resume || m.Request.Class == apirequest.Stream || m.Request.Class == apirequest.List && !a.timed
	if untimed && a.Progress != nil && a.Progress.Connecting() {
		return !m.reached(a.start.Add(slowHandshake))
	}
	return untimed
}

// repeat follows attempts that have all failed, or makes the first. It reports whether it is waiting to.
func (m *Machine) repeat(best *Attempt) (waiting bool) {
	purpose := Repeat
	switch {
	case best == nil:
		purpose = First
	case !m.writes(), !best.Committed && best.Outcome != Shed:
	case best.Outcome.broken() && m.Conditional:
		purpose = Copy
	default:
		return false
	}
	worst := m.worstWorthAsking(best)
	s := m.untried(worst)
	untried := s != nil
	if !untried {
		s = m.pick(worst, m.exhausted)
	}
	if s != nil && m.pay() {
		m.send(s, purpose)
		return false
	}
	if !untried || !best.Outcome.broken() && best.Outcome != Failed {
		return false
	}
	// One bad server may fail more calls at once than the budget pays for. They wait for the verdict, or for a refund.
	hope := m.any(Lost) || m.paid == 0 && m.session.Budget.Pending()
	if !hope || m.reached(m.attempts[len(m.attempts)-1].ended.Add(detector.Stalled)) {
		return false
	}
	m.reached(m.now.Add(detector.Tick))
	return true
}

// worstWorthAsking keeps a call that has a fit server's 429 or 5xx in hand from waiting on one that is known to be worse.
func (m *Machine) worstWorthAsking(best *Attempt) balancer.Health {
	if best != nil && (best.Outcome == Shed || best.Outcome == Failed) {
		return max(m.rank(best.Server), balancer.Standby)
	}
	return anyRank
}

// untried returns the best server that has not had its chance, or nil.
func (m *Machine) untried(worst balancer.Health) session.Server {
	s := m.pick(worst, m.tried)
	if s != nil && m.writes() {
		return m.forWrite(s)
	}
	return s
}

// tried reports whether the server has had its chance. It has not if this client dropped the attempt before it could take effect.
func (m *Machine) tried(s session.Server) bool {
	return m.exhausted(s) || slices.ContainsFunc(m.attempts, func(a *Attempt) bool { return a.Server == s && a.Outcome != Dropped })
}

// exhausted reports whether asking the server once more would be in vain. It would not if a read
// broke there, or if this machine cut a write before it was sent: a wrong verdict must never fail a call.
func (m *Machine) exhausted(s session.Server) bool {
	tries := 0
	for _, a := range m.attempts {
		if a.Server != s {
			continue
		}
		tries++
		again := a.cut && a.Outcome == Unsent || !a.Committed && a.Outcome.broken()
		if !again || tries == maxTries {
			return true
		}
	}
	return false
}

func (m *Machine) pick(worst balancer.Health, skip func(session.Server) bool) session.Server {
	var preferred session.Server
	if m.Goal == Answer {
		preferred = m.session.Preferred(m.now, m.Subject)
	}
	return m.session.Pick(m.now, m.Servers, preferred, func(s session.Server) bool {
		return m.rank(s) > worst || m.Skip != nil && m.Skip(s) || skip(s)
	})
}

func (m *Machine) rank(s session.Server) balancer.Health {
	rank := m.session.Rank(m.now, s)
	if rank == session.TooOld && m.session.ToleratesOlder && !m.hasNewer(s) {
		return s.Health()
	}
	return rank
}

func (m *Machine) send(s session.Server, purpose Purpose) *Attempt {
	a := &Attempt{ID: m.made, Server: s, Purpose: purpose, start: m.now, action: s.Action()}
	a.Usual, a.timed = m.session.Overdue(m.now, m.Kind, s.RTT())
	a.patience = a.Usual
	if m.writes() {
		// Asking for a body takes a server no work, but one lost packet should not move a write.
		a.patience = 2*s.RTT() + detector.Quiet
	}
	if purpose == Hedge {
		m.session.LearnHedge(m.now)
		a.patience = max(a.patience, thirdServer-m.now.Sub(m.start))
	}
	if m.Rewritten && m.made == 0 {
		m.etcdCheck, m.etcdGap = a.due().Add(etcdCheckAfter), etcdCheckAfter
	}
	m.reached(a.due())
	m.attempts, m.step.Send = append(m.attempts, a), a
	m.made++
	if m.writes() {
		m.planWrite(a)
	}
	return a
}

package retry

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// A write has no effect until it is committed: until its body leaves, if that is withheld, and else its headers.
// So far it is hedged and repeated like a read. After that, only a conditional one has another attempt.

// holdFor is how long a write waits for an earlier one to be settled. A kubelet's other pods wait meanwhile.
const holdFor = detector.Quiet

// Commit asks whether an attempt at a write may go past the point of no return, and records that it has. If not, it is to be cancelled.
func (m *Machine) Commit(now time.Time, a *Attempt) bool {
	m.now = now
	switch {
	case m.result != nil || m.abandoned || a.cut:
		return false
	case m.superseded(a), len(m.ahead()) > 0 && m.shunned(a.Server):
	case a.condemned(detector.MoveReads) && m.hasAlternative(a):
		// A server that has lost etcd still asks for the body.
	default:
		a.Committed = true
		return true
	}
	a.cut, a.yielded = true, true
	return false
}

// superseded reports whether an attempt that is not committed has become needless or unsafe.
func (m *Machine) superseded(a *Attempt) bool {
	return m.any(Answered) || a.Purpose != Copy && m.mayHaveApplied()
}

func (m *Machine) mayHaveApplied() bool {
	return slices.ContainsFunc(m.attempts, func(a *Attempt) bool { return a.Committed && a.Outcome == Running || a.inDoubt() })
}

// hasAlternative reports whether another server has the write, or could.
func (m *Machine) hasAlternative(a *Attempt) bool {
	return slices.ContainsFunc(m.attempts, func(other *Attempt) bool { return other != a && other.Outcome == Running && !other.cut }) ||
		len(m.ahead()) == 0 && m.untried(balancer.Standby) != nil
}

// superviseWrite follows an attempt that has not been cut.
func (m *Machine) superviseWrite(a *Attempt) {
	switch {
	case a.Committed && !a.late && m.reached(a.due()):
		a.late = true
		m.session.LearnLateWrite(m.now, a.Server)
	case !a.Committed && a.Withhold && m.reached(a.probeAt):
		a.probeAt = m.now.Add(detector.Stalled)
		m.reached(a.probeAt)
		m.step.Probe = append(m.step.Probe, a)
	}
}

// planWrite decides whether a new attempt withholds its body. That costs a round trip, which buys nothing if there is no other server.
func (m *Machine) planWrite(a *Attempt) {
	asks := m.session.Asks(m.now, a.Server)
	a.Withhold = m.Withholds && asks != session.NeverAsks && (m.hasAlternative(a) || len(m.ahead()) > 0)
	// A server that is queueing looks like a gateway that never asks. The first time, the hedge comes before the probe.
	switch {
	case !a.Withhold:
	case asks == session.MayAsk:
		m.session.LearnAsks(m.now, a.Server, session.HasNotAsked)
		a.probeAt = m.now.Add(a.patience * 3 / 2)
	case asks == session.HasNotAsked:
		a.probeAt = m.now.Add(a.patience / 2)
	default:
		a.probeAt = m.now.Add(detector.Stalled)
	}
	m.superviseWrite(a)
}

// forWrite returns a server that is as good as s, and on which no write is late, or else s.
func (m *Machine) forWrite(s session.Server) session.Server {
	if !m.session.WritesAreLate(m.now, s) {
		return s
	}
	if other := m.pick(m.rank(s), func(o session.Server) bool { return m.tried(o) || m.session.WritesAreLate(m.now, o) }); other != nil {
		return other
	}
	return s
}

// ahead returns the earlier writes that still hold this one back.
func (m *Machine) ahead() []*session.Doubt {
	m.Ahead = slices.DeleteFunc(m.Ahead, func(d *session.Doubt) bool { return !d.Open(m.now) })
	return m.Ahead
}

// shunned reports whether a server is down while another is not.
func (m *Machine) shunned(s session.Server) bool {
	return s.Health() >= balancer.Unhealthy && s.Action() != detector.Keep
}

// follow is the whole rule for a write behind one in doubt: it is as stuck as it would be in plain client-go. It waits while the earlier
// one's answer may come, and after that may go to the same server, and to no other. It reports whether it is waiting.
func (m *Machine) follow(best *Attempt) (waiting bool) {
	// Writes that were made at the same time may be in doubt on several servers. One that is down comes first, since it may not have heard of their end.
	s := m.Ahead[len(m.Ahead)-1].Server
	if i := slices.IndexFunc(m.Ahead, func(d *session.Doubt) bool { return m.shunned(d.Server) }); i >= 0 {
		s = m.Ahead[i].Server
	}
	switch {
	case best != nil && (best.Committed || best.Outcome >= Shed):
		return false
	case m.latestOn(s) == nil && !slices.ContainsFunc(m.Ahead, func(d *session.Doubt) bool { return d.Awaited }):
		m.send(s, First)
		return false
	case m.reached(m.start.Add(holdFor)):
		m.behind = s
		return false
	}
	m.reached(m.now.Add(detector.Tick))
	return true
}

// settleAhead takes what an attempt shows of the earlier writes on its server. A refused connection shows that their process
// is gone. After a success, nothing more is lost by going elsewhere.
func (m *Machine) settleAhead(a *Attempt) {
	for _, d := range m.Ahead {
		if d.Server == a.Server && !d.Awaited && (a.Outcome == Refused || a.Outcome == Succeeded) {
			d.Settle()
		}
	}
}

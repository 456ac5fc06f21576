package retry

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// connectTimeout is how long a write that cannot be hedged waits for a connection, while there is something to fall back on.
	// It may be only a SYN that was lost, so nothing is held against the server.
	connectTimeout = time.Second
	// reopenTimeout bounds the move of a watch, during which the caller gets no events.
	reopenTimeout = 3 * time.Second
	// etcdCheckAfter is how long a rewritten read is overdue before a check that any server has etcd. Its hedge comes first.
	etcdCheckAfter = 500 * time.Millisecond
)

// supervise cuts the attempts that are not worth waiting for, and reports whether any still runs.
func (m *Machine) supervise(best *Attempt) (running bool) {
	if m.Goal >= Reopen && m.reached(m.start.Add(reopenTimeout)) {
		m.abandoned = true
	}
	if !m.etcdCheck.IsZero() && m.reached(m.etcdCheck) {
		m.etcdGap = min(2*m.etcdGap, detector.Routine)
		m.etcdCheck, m.step.CheckEtcd = m.now.Add(m.etcdGap), true
		m.reached(m.etcdCheck)
	}
	denied := best != nil && best.Outcome == Denied
	for _, a := range m.attempts {
		if a.Outcome != Running {
			continue
		}
		running = true
		switch {
		case a.cut:
		case m.writes() && !a.Committed && m.superseded(a):
			a.cut, a.yielded, m.step.Cut = true, true, append(m.step.Cut, a)
		case m.abandoned || m.hopeless(a, best) || denied && !m.writes() && !m.mayOverrule(a, best):
			a.cut, m.step.Cut = true, append(m.step.Cut, a)
		case m.writes():
			m.superviseWrite(a)
		case !a.pinged && (denied || m.Goal == Rebalance) && m.reached(a.due()):
			a.pinged, m.step.Ping = true, append(m.step.Ping, a.Server)
		}
	}
	return running
}

// hopeless reports whether an attempt should end without an answer.
func (m *Machine) hopeless(a, best *Attempt) bool {
	switch {
	case a.condemned(detector.FailWrites), m.Goal == Rebalance && a.condemned(detector.MoveReads):
		return true
	case m.writes() && !a.Committed && len(m.ahead()) > 0:
		return m.shunned(a.Server) && m.reached(a.due())
	case a.Server.Action() >= detector.FailWrites:
		// It was the last resort, and gets a moment to show that the verdict is wrong.
		return m.reached(a.start.Add(detector.Stalled))
	case m.writes() && !a.Committed && (a.Purpose == Copy || best != nil && best.Outcome == Denied || m.Serial && m.hasAlternative(a)):
		// Nothing is lost by leaving, since there is an answer or another server to fall back on.
		return a.condemned(detector.MoveReads) || m.reached(a.start.Add(connectTimeout))
	}
	return false
}

// mayOverrule reports whether a read is worth waiting for, with a denial in hand. A denial never wins a hedge.
func (m *Machine) mayOverrule(a, denial *Attempt) bool {
	return m.rank(a.Server) < balancer.Unhealthy && (a.ID < denial.ID || a.Purpose == Recheck || slices.Contains(m.planRecheck(denial).Candidates, a.Server))
}

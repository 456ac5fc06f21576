package retry

import (
	"cmp"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/pkg/balancer"
)

// Result is the end of a call.
type Result struct {
	// Attempt has the caller's answer, or its error. It is nil if none was made.
	Attempt *Attempt
	// InDoubt means that a write may have been applied, though it did not succeed.
	InDoubt bool
	// Behind, if set, has an earlier write to the same object, because of which this one was not sent.
	Behind session.Server
	// Unavailable, if set, served the resource and does not answer now. The others' 404 must not reach the caller, who would clean up after it.
	Unavailable session.Server
	// Outrun lists the servers that another answered far sooner than, and Took is how long that one took.
	Outrun []session.Server
	Took   time.Duration
	// helped means that the caller's own request would not have done.
	helped bool
}

// best returns the attempt that has ended and would serve the caller best, or nil. Of equals, it is the earliest.
func (m *Machine) best() (best *Attempt) {
	for _, a := range m.attempts {
		if a.Outcome != Running && (best == nil || cmp.Or(cmp.Compare(m.worth(a), m.worth(best)), cmp.Compare(a.Stage, best.Stage)) > 0) {
			best = a
		}
	}
	return best
}

// worth is the order of the outcomes, with some in between.
func (m *Machine) worth(a *Attempt) int {
	switch worth := 2 * int(a.Outcome); {
	case a.inDoubt():
		// It may be why another copy met a Conflict, so only a success says more.
		return 2*int(Succeeded) - 1
	case a.cut && a.Outcome <= Reset, a.past:
		// This machine's own doing is the least helpful of errors.
		return 0
	case a.Outcome == Refused && m.Request.Class == apirequest.Watch:
		// A reflector relists after any other error in starting a watch.
		return 2*int(Reset) + 1
	case a.Outcome == Failed:
		return 2 * int(Shed)
	default:
		return worth
	}
}

// finish gives the result, and teaches the session what the attempts have shown.
func (m *Machine) finish(best *Attempt) Step {
	m.result = &Result{Behind: m.behind, Unavailable: m.recheck.unavailable}
	if best != nil && !best.past {
		m.result.Attempt, m.result.InDoubt = best, best.inDoubt()
		if best.Outcome >= Answered {
			m.learnLatency(best)
		}
		// A pod's denial cannot be told from the apiserver's.
		if best.Outcome >= Denied && m.Goal == Answer && m.result.Unavailable == nil && (best.Outcome == Succeeded || !m.Request.Connects()) {
			m.learnDecision(best)
		}
		if m.Goal == Answer {
			m.learnFailures(best)
		}
	}
	return Step{Result: m.result}
}

func (m *Machine) learnLatency(winner *Attempt) {
	m.result.helped = winner != m.attempts[0]
	if m.Goal == Resume {
		return
	}
	m.result.Took = winner.ended.Sub(winner.start)
	for _, a := range m.attempts {
		if a.Outcome == Running && !a.cut && m.now.Sub(a.start)-a.Server.RTT() > session.OverdueFactor*m.result.Took {
			m.result.Outrun = append(m.result.Outrun, a.Server)
		}
	}
	m.session.LearnLatency(m.Kind, m.result.Took-winner.Server.RTT(), len(m.result.Outrun) > 0 && !m.writes())
}

func (m *Machine) learnFailures(best *Attempt) {
	var failed []session.Failure
	for _, a := range m.attempts {
		// A server that the pool has found out meanwhile is the pool's to bring back.
		if a.Outcome == Failed && a.Server.Health() < balancer.Unhealthy {
			failed = append(failed, session.Failure{Server: a.Server, Obstacle: a.Obstacle})
		}
	}
	var served session.Server
	if best.Outcome >= Answered {
		served = best.Server
	}
	m.session.LearnFailures(m.now, m.Request, m.Subject, failed, served)
}

func (m *Machine) learnDecision(winner *Attempt) {
	d := session.Decided{Server: winner.Server, Reached: apirequest.Stages, Overruled: apirequest.Stages}
	if winner.Outcome == Denied {
		d.Reached = winner.Stage
	}
	for _, a := range m.attempts {
		if a.ID >= winner.ID || a.Outcome != Denied || a.Stage >= d.Reached {
			continue
		}
		d.Overruled = a.Stage
		if a.Stage == apirequest.Authentication {
			m.session.LearnRejection(m.now, a.Server, m.Subject)
		}
	}
	if d.Overruled != apirequest.Stages && m.recheck.spent > 0 {
		m.session.RecheckBudget.Settle(1, true)
		m.recheck.spent--
	}
	m.session.LearnDecision(m.now, m.Request, m.Subject, d)
}

// Package retry decides one call's attempts: which server is asked, when another is, and which
// answer the caller gets. It is the only place that picks another server or spends the budget.
//
// It is a state machine with no clock, lock, goroutine or I/O. Each step looks at all the attempts
// afresh, so an extra step does no harm. docs/request-path.md has its rules.
package retry

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
)

// Goal is what the attempts are for.
type Goal uint8

const (
	// Answer gets a caller's request answered.
	Answer Goal = iota
	// Resume gets the rest of a long response that has broken off.
	Resume
	// Reopen gets the rest of a watch that cannot stay where it is.
	Reopen
	// Rebalance is Reopen for a watch that still gets its events. No new server is better than a wait on a bad one.
	Rebalance
)

// Policy describes one call.
type Policy struct {
	Goal    Goal
	Request *apirequest.Request
	Subject session.Subject
	Kind    session.Kind
	Servers session.Servers
	// Skip reports servers to leave out. It may be nil.
	Skip func(session.Server) bool
	// Breaks are how the response has broken off so far, the latest last.
	Breaks []Break
	// Conditional means that a write may have a second copy.
	Conditional bool
	// Withholds means that its body can be kept back until the server asks for it. Serial means that it can have only one attempt at a time.
	Withholds, Serial bool
	// Ahead are the writes in doubt that it must not overtake.
	Ahead []*session.Doubt
	// Rewritten means that a cached read has been changed into one that needs etcd.
	Rewritten bool
}

// Break is a response that a server began and did not finish.
type Break struct {
	Server  session.Server
	Outcome Outcome
}

// Step is what the driver must do.
type Step struct {
	// Send, if set, is to be made, and must be ended with End.
	Send *Attempt
	// Cut lists attempts to cancel. Each must still be ended.
	Cut []*Attempt
	// Ping lists servers whose silence holds the call up, and that only a verdict can rule out.
	Ping []session.Server
	// Probe lists writes whose server has not asked for the body. If it answers a ping, they are to be committed all the same.
	Probe []*Attempt
	// CheckEtcd asks whether any server has etcd, and for Abandon if none has.
	CheckEtcd bool
	// WakeAt is when to step again, or zero.
	WakeAt time.Time
	// Result is set in the last step. Attempts that still run are to be cancelled.
	Result *Result
}

// Machine is one call's. Like its session, it is not safe for concurrent use.
type Machine struct {
	Policy
	session *session.Session
	// attempts are those of the present round, the oldest first. made counts those of all rounds.
	attempts []*Attempt
	made     int
	start    time.Time
	// paid counts what the call has spent, and not had back.
	paid int
	// last means that no more attempts may be made, and abandoned that none is waited for.
	last, abandoned bool
	recheck         recheck
	// behind is the server of the earlier write that has held this one back for too long.
	behind session.Server
	// etcdCheck is when CheckEtcd is next due, and etcdGap the time since the one before.
	etcdCheck time.Time
	etcdGap   time.Duration
	result    *Result

	// These belong to the present step.
	now  time.Time
	step Step
}

// New returns a machine whose first step makes the first attempt. It must be ended with Close.
func New(now time.Time, s *session.Session, policy Policy) *Machine {
	m := &Machine{Policy: policy, session: s, start: now}
	if policy.Goal == Answer {
		s.Budget.Earn()
		s.RecheckBudget.Earn()
	}
	for i, b := range policy.Breaks {
		// All but the latest have been paid for.
		m.attempts = append(m.attempts, &Attempt{
			Server: b.Server, Ending: Ending{Outcome: b.Outcome}, start: now, ended: now, past: true, excused: i < len(policy.Breaks)-1,
		})
	}
	return m
}

// End takes how an attempt ended.
func (m *Machine) End(now time.Time, a *Attempt, e Ending) {
	if m.Goal != Answer && e.Outcome == Denied {
		// The caller has had its answer, so this is only a server that cannot go on with it.
		e.Outcome = Declined
	}
	if a.yielded && e.Outcome <= Reset {
		e.Outcome = Dropped
	}
	// A transport without hooks is committed before it dials.
	a.Committed = a.Committed && e.Outcome != Unsent && e.Outcome != Refused && e.Obstacle == apirequest.NoObstacle
	a.Ending, a.ended = e, now
	m.settleAhead(a)
	if a.Purpose == Copy && e.Last {
		// It was not sent, since the write has proved to be unconditional.
		m.Conditional, m.attempts = false, slices.DeleteFunc(m.attempts, func(other *Attempt) bool { return other == a })
	} else if e.Last {
		m.last = true
	}
}

// Abandon ends the call as soon as the attempts that run have been cut.
func (m *Machine) Abandon() { m.abandoned = true }

// Step must be called after End and Abandon, when the pool has changed, and by WakeAt.
func (m *Machine) Step(now time.Time) Step {
	m.now, m.step = now, Step{}
	if m.result != nil {
		return m.step
	}
	m.account()
	best := m.best()
	if best != nil && (best.Outcome == Succeeded || best.Outcome == Answered && !m.writes()) {
		return m.finish(best)
	}
	running := m.supervise(best)
	var waiting bool
	switch {
	case m.last || m.abandoned || m.any(Answered):
	case len(m.ahead()) > 0:
		waiting = !running && m.follow(best)
	case running:
		m.hedge(best)
	case best != nil && best.Outcome == Denied:
		best, waiting = m.checkDenial(best)
	default:
		waiting = m.repeat(best)
	}
	if !running && !waiting && m.step.Send == nil {
		return m.finish(best)
	}
	return m.step
}

// Close settles the budget, once the response is over. A response that breaks off has not helped.
func (m *Machine) Close(whole bool) {
	m.session.Budget.Settle(m.paid, whole && m.result != nil && m.result.helped)
	m.session.RecheckBudget.Settle(m.recheck.spent, false)
	m.paid, m.recheck.spent = 0, 0
}

func (m *Machine) writes() bool { return m.Request.Class == apirequest.Write }

func (m *Machine) any(outcome Outcome) bool {
	return slices.ContainsFunc(m.attempts, func(a *Attempt) bool { return a.Outcome == outcome })
}

// reached reports whether a moment has come, and else asks for a step then.
func (m *Machine) reached(t time.Time) bool {
	if !m.now.Before(t) {
		return true
	}
	if m.step.WakeAt.IsZero() || t.Before(m.step.WakeAt) {
		m.step.WakeAt = t
	}
	return false
}

// account keeps the rule of the budget. The caller's own request is one, and each further one is paid for,
// unless an earlier one put no load on its server, or a verdict has fallen on that server since.
func (m *Machine) account() {
	for _, a := range m.attempts {
		a.excused = a.excused || a.condemned(detector.MoveReads) || a.Outcome.free()
	}
	if surplus := m.paid - max(m.load()-1, 0); surplus > 0 {
		m.session.Budget.Settle(surplus, true)
		m.paid -= surplus
	}
}

func (m *Machine) load() (n int) {
	for _, a := range m.attempts {
		if !a.excused {
			n++
		}
	}
	return n
}

// pay reports whether the budget allows one more attempt.
func (m *Machine) pay() bool {
	if m.load() == 0 {
		return true
	}
	if !m.session.Budget.Spend() {
		return false
	}
	m.paid++
	return true
}

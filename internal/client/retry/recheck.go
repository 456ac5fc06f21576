package retry

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// catchUpTime is how far a server's caches can be behind before it is found to be slow.
const catchUpTime = 2 * time.Second

// recheck sees to it that a denial takes back nothing that the caller was told before.
// A request that was denied had no effect, so a write may be sent again too.
type recheck struct {
	session.Recheck
	// of is the denial that is being checked.
	of *Attempt
	// spent counts the rechecks that were paid for, and are yet to be settled.
	spent int
	// giveUp is when the wait for the caches to catch up is over, and nextRound when the servers are asked afresh.
	giveUp, nextRound time.Time
	// unavailable is the server that served the resource, if it does not answer now.
	unavailable session.Server
}

func (m *Machine) planRecheck(denial *Attempt) *recheck {
	if m.recheck.of != denial {
		m.recheck.of = denial
		m.recheck.Recheck = m.session.PlanRecheck(m.now, m.Subject, denial.Stage, denial.Server, m.Servers.All())
	}
	return &m.recheck
}

// checkDenial puts the request to the next server that may know better. If it sends nothing and is not waiting, the result is the caller's answer.
func (m *Machine) checkDenial(denial *Attempt) (answer *Attempt, waiting bool) {
	r := m.planRecheck(denial)
	var absent []session.Server
	for _, s := range r.Candidates {
		switch a := m.latestOn(s); {
		case s.Forgotten(), a == denial:
		case a == nil && m.rank(s) < balancer.Unhealthy:
			if r.Paid && !m.session.RecheckBudget.Spend() {
				continue
			}
			if r.Paid {
				r.spent++
			}
			m.send(s, Recheck).Overrules = denial
			return nil, false
		case a == nil || a.Outcome < Declined:
			absent = append(absent, s)
		case s == r.Granter && (a.Outcome == Shed || a.Outcome == Failed):
			// That is what the caller would have had without a move.
			return a, false
		case a.Outcome == Denied && a.Stage == denial.Stage && m.session.Revoked(m.Subject, a.Stage, s):
			// Any server that still allows it is behind.
			return denial, false
		}
	}
	if m.awaitCatchUp(denial, absent) {
		return nil, true
	}
	if denial.Stage == apirequest.Routing && slices.Contains(absent, r.Granter) && m.now.Sub(r.GrantedAt) < session.InUseFor {
		r.unavailable = r.Granter
	}
	return denial, false
}

// awaitCatchUp gives the others time to learn what a server knew that has just been lost, and asks them again meanwhile.
func (m *Machine) awaitCatchUp(denial *Attempt, absent []session.Server) (waiting bool) {
	r := &m.recheck
	if r.giveUp.IsZero() {
		r.giveUp = m.now.Add(catchUpTime)
	}
	if r.nextRound.IsZero() {
		justAnswered := func(s session.Server) bool { return m.now.Sub(m.session.AnsweredAt(s)) < catchUpTime }
		if m.now.After(r.giveUp) || !slices.ContainsFunc(absent, justAnswered) {
			return false
		}
		r.nextRound = m.now.Add(detector.Quiet)
	}
	if !m.reached(r.nextRound) {
		return true
	}
	s := m.pick(anyRank, func(session.Server) bool { return false })
	if s != nil {
		m.Close(false)
		m.attempts, r.nextRound = []*Attempt{denial}, time.Time{}
		m.send(s, Recheck).Overrules = denial
	}
	return s != nil
}

// latestOn returns nil if the server has not been asked in this round.
func (m *Machine) latestOn(s session.Server) *Attempt {
	for _, a := range slices.Backward(m.attempts) {
		if a.Server == s {
			return a
		}
	}
	return nil
}

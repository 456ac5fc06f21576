package health

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// One rule judges every functional check: a failure is one server's own until another
// fails the same check. So a fault that reaches the servers slowly, such as the revocation of a token
// that each has cached, takes the first one out until the second fails too. A server that is out is
// published as degraded, not unhealthy, since one that half works is better than a dead one.
const (
	// FunctionalInterval is the time between two rounds of functional checks. All servers are asked at the same moment.
	FunctionalInterval = time.Second
	// functionalTimeout ends within confirm, so that a check that hangs is found as soon as one that fails.
	functionalTimeout = 2 * time.Second
	// confirm is how long a failure must last. With rounds a second apart, that takes four of them,
	// so a fault that reaches the servers within three seconds of each other moves nothing.
	confirm = 2500 * time.Millisecond
)

// functionalState is one server's record in one functional check.
type functionalState struct {
	// slot numbers the period of Every in which it was last sent.
	slot           int64
	open, answered bool
	// sent is when the last was, passed the last that passed, and since the first after that.
	sent, passed, since detector.Time
	// alone is the first that was sent while no other server was failing it.
	alone detector.Time
	// first and last are of the present run of failures, or else last is the latest result.
	first, last Result
	failures    int
}

// failing reports a failure that has lasted.
func (c *functionalState) failing(now detector.Time) bool {
	return c.failures > 0 && now-c.since >= confirm
}

// exclusion is a server's being out of service for a functional check.
type exclusion struct {
	check, reason string
	// better is since when the check has no longer been held against the server.
	better detector.Time
}

// SetFunctional replaces the functional checks. One whose name stays keeps its record.
func (j *Judge) SetFunctional(checks []Check) {
	j.functional = checks
	for _, m := range j.members {
		maps.DeleteFunc(m.functional, func(name string, _ *functionalState) bool { return !j.hasFunctional(name) })
	}
}

func (j *Judge) hasFunctional(name string) bool {
	return slices.ContainsFunc(j.functional, func(c Check) bool { return c.Name == name })
}

// StartFunctional returns the checks that are due on a member, and records that they have gone out. Call it once in each FunctionalInterval.
func (j *Judge) StartFunctional(name string, now time.Time) (due []Check) {
	j.advance(now)
	m := j.members[name]
	if m == nil {
		return nil
	}
	round := now.Round(FunctionalInterval).UnixNano() / int64(FunctionalInterval)
	for i, check := range j.functional {
		// A bad certificate may be the very reason why a server does not work.
		if !j.works(m) && check.Kind != apilbv1.ProblemKind_PROBLEM_KIND_HANDSHAKE {
			continue
		}
		c := cmp.Or(m.functional[check.Name], &functionalState{})
		m.functional[check.Name] = c
		// Checks that are run seldom take turns.
		slot := (round + int64(i)) / int64(max(check.Every/FunctionalInterval, 1))
		if !c.open && (slot != c.slot || j.inDoubt(check)) {
			c.slot, c.open, c.sent = slot, true, j.clock
			c.since, c.alone = cmp.Or(c.since, j.clock), cmp.Or(c.alone, j.clock)
			due = append(due, check)
		}
	}
	return due
}

// inDoubt reports whether some server's failure is too young to be judged.
func (j *Judge) inDoubt(check Check) bool {
	for _, m := range j.members {
		if c := m.functional[check.Name]; c != nil && c.since != 0 && j.clock-max(c.since, c.alone) < check.Lag+2*confirm {
			return true
		}
	}
	return false
}

// FinishFunctional records the result of a check that StartFunctional returned.
func (j *Judge) FinishFunctional(name, check string, result Result, now time.Time) {
	j.advance(now)
	m := j.members[name]
	if m == nil || m.functional[check] == nil || !m.functional[check].open {
		return
	}
	c := m.functional[check]
	c.open, c.answered, c.last = false, true, result
	m.Certificate = cmp.Or(result.Certificate, m.Certificate)
	if result.Failure != "" {
		c.first, c.failures = cmp.Or(c.first, result), c.failures+1
		return
	}
	c.first, c.failures, c.since, c.alone = Result{}, 0, 0, 0
	if !result.Inconclusive {
		c.passed = c.sent
	}
}

// works reports whether a member passes its basic checks soon enough that it could pass a functional one.
func (j *Judge) works(m *member) bool {
	overdue := func(c checkState) bool { return c.since != 0 && j.clock-c.since >= functionalTimeout }
	return m.health != balancer.Unhealthy && j.failure(m) == "" && !slices.ContainsFunc(m.checks, overdue)
}

// untrusted reports whether new connections to a member fail for its certificate.
func (m *member) untrusted() bool {
	for _, c := range m.functional {
		if c.last.Untrusted {
			return true
		}
	}
	return false
}

// judgeFunctional finds each member's problems, and takes out or brings back those that have one of their own.
func (j *Judge) judgeFunctional() {
	for _, m := range j.members {
		if !j.works(m) {
			// Its failures tell nothing new, unless of its certificate. A first handshake that is under way may yet do so.
			maps.DeleteFunc(m.functional, func(_ string, c *functionalState) bool { return c.answered && !c.last.Untrusted })
		}
	}
	// The order decides between two that fail different checks at once, and replicas should agree.
	for _, name := range slices.Sorted(maps.Keys(j.members)) {
		m := j.members[name]
		m.Problems = nil
		var own *exclusion
		for _, check := range j.functional {
			c := m.functional[check.Name]
			if c == nil {
				continue
			}
			if j.failsElsewhere(m, check.Name) {
				c.alone = 0
			}
			if c.failing(j.clock) {
				m.Problems = append(m.Problems, Problem{check.Kind, c.first.Failure, j.nonePasses(check.Name)})
				if own == nil && !c.last.Advisory && j.passesElsewhere(m, check, c.alone) {
					own = &exclusion{check: check.Name, reason: c.first.Failure}
				}
			}
		}
		if j.works(m) {
			j.exclude(m, own)
		}
	}
}

// exclude takes a member out at once for a failure of its own, and brings it back only after a hold.
func (j *Judge) exclude(m *member, own *exclusion) {
	switch {
	case m.out == nil:
		if own != nil && j.maySpareOne() && j.hasSubstitute(m) && !j.strained(m, j.clock) {
			m.out, j.left = own, j.clock
			m.exclusions.Fall(j.clock)
		}
	case own != nil:
		m.out = own
	case j.stillHeld(m):
		m.out.better = 0
	default:
		m.out.better = cmp.Or(m.out.better, j.clock)
		if j.clock-m.out.better >= m.exclusions.Hold() {
			m.out = nil
		}
	}
}

// stillHeld reports whether a member has yet to get over the check that took it out. A restart alone does not do that.
func (j *Judge) stillHeld(m *member) bool {
	c := m.functional[m.out.check]
	return j.hasFunctional(m.out.check) && !j.failsElsewhere(m, m.out.check) && (c == nil || !c.answered || c.failures > 0 && !c.last.Advisory)
}

// maySpareOne reports whether those that are out would still be a minority with one more.
func (j *Judge) maySpareOne() bool {
	out := 1
	for _, m := range j.members {
		if m.out != nil {
			out++
		}
	}
	return 2*out < len(j.members)
}

// hasSubstitute reports whether a member's clients have a healthy server to go to.
func (j *Judge) hasSubstitute(m *member) bool {
	for _, other := range j.members {
		if other != m && other.health == balancer.Healthy && other.out == nil {
			return true
		}
	}
	return false
}

// failsElsewhere reports whether another member has failed a check, and not by accident.
func (j *Judge) failsElsewhere(m *member, check string) bool {
	for _, other := range j.members {
		if c := other.functional[check]; other != m && c != nil && (c.failures > 1 || c.failing(j.clock)) {
			return true
		}
	}
	return false
}

// passesElsewhere reports whether all the others that can tell have passed a check well after a member began to fail it alone.
func (j *Judge) passesElsewhere(m *member, check Check, alone detector.Time) (passes bool) {
	for _, other := range j.members {
		c := other.functional[check.Name]
		if other == m || c == nil || c.last.Inconclusive || !j.works(other) {
			continue
		}
		if alone == 0 || c.passed < alone+confirm+check.Lag {
			return false
		}
		passes = true
	}
	return passes
}

func (j *Judge) nonePasses(check string) bool {
	for _, m := range j.members {
		if c := m.functional[check]; c != nil && c.answered && c.failures == 0 && !c.last.Inconclusive {
			return false
		}
	}
	return true
}

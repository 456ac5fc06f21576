package health

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// docs/failure-detection.md has the rules.
const (
	// Tick is how often Verdicts must be called, to learn of pauses of this process.
	Tick = 50 * time.Millisecond
	// minSilence is how long a check may go without a pass. A verdict moves a whole fleet, so it is longer than a client's.
	minSilence = 700 * time.Millisecond
	// maxGrace bounds the time that a busy cluster adds to that.
	maxGrace = 2 * time.Second
	// A server is slow above both slowFactor times the best peer's latency and slowMargin more than it.
	// It is quick again below half that factor or below quickMargin, which a sound server always is.
	slowFactor  = 5
	quickMargin = progressPeriod + 20*time.Millisecond
	slowMargin  = quickMargin * 3 / 2
)

// Verdict is the judgement on one server.
type Verdict struct {
	// Health is what the checks show: Healthy, Degraded or Unhealthy.
	Health balancer.Health
	Reason string
	// Recovering means that its checks pass again, and Slow that Latency is what is held against it.
	Recovering, Slow bool
	// Since is when Health last changed. It is zero before the first judgement.
	Since time.Time
	// Published is Health without the trouble that all the servers share. Clients judge that for themselves.
	Published balancer.Health
	// Latency is the usual time of the timed check, and Work what distance does not explain of it.
	Latency, Work time.Duration
	// LeastWork is Work for the quickest of the last few checks. Waits that come and go are not in it, such as that for progressPeriod.
	LeastWork time.Duration
	// Leader is what the last answer that spoke of it said.
	Leader bool
	// Failing is since when a basic check has been overdue or failing, whether or not that has changed Health yet. It is zero if none is.
	Failing time.Time
	// Problems are in the order of the checks. They must not be modified.
	Problems []Problem
	// Certificate is the last that a functional check saw.
	Certificate Validity
}

// Judge turns check results into damped verdicts. It does no I/O, reads no
// clock, and is not safe for concurrent use.
type Judge struct {
	checks, functional []Check
	members            map[string]*member
	// clock counts only the time that this process has run, as of last.
	clock detector.Time
	last  time.Time
	// left is when a member last stopped being healthy.
	left detector.Time
}

type member struct {
	Verdict
	checks []checkState
	// health and reason are what is held against it alone.
	health balancer.Health
	reason string
	judged bool
	// better is since when the evidence has been better than health, and slow since when its latency has been high.
	better, slow detector.Time
	flaps        detector.Flaps
	// distance is its quickest answer ever.
	distance time.Duration

	functional map[string]*functionalState
	// out is nil unless a functional check has taken it out.
	out        *exclusion
	exclusions detector.Flaps
}

type checkState struct {
	// sent is when the last check was, passed the last that passed, and since the first after that.
	sent, passed, since detector.Time
	// settled is when its passes count against others, after one that was late.
	settled detector.Time
	usual   detector.Median
	// last is the latest result, and took the time of the latest pass.
	last     Result
	took     time.Duration
	failures int
}

// down reports a failure that is no accident.
func (c *checkState) down() bool { return c.failures > 1 || c.failures > 0 && c.last.Certain }

// NewJudge returns a judge of the given basic checks, with no members.
func NewJudge(checks []Check) *Judge {
	return &Judge{checks: checks, members: map[string]*member{}, clock: time.Hour}
}

// Add starts a record, as Unhealthy until the checks pass.
func (j *Judge) Add(name string) {
	j.members[name] = &member{
		health: balancer.Unhealthy, reason: "not probed yet", checks: make([]checkState, len(j.checks)), functional: map[string]*functionalState{},
	}
}

// Remove forgets a member.
func (j *Judge) Remove(name string) {
	if m := j.members[name]; m != nil && m.health == balancer.Healthy {
		j.left = j.clock
	}
	delete(j.members, name)
}

func (j *Judge) advance(now time.Time) {
	j.clock, j.last = j.clock+detector.Ran(0, now.Sub(j.last), Tick), now
}

// Sent records that a check has gone out.
func (j *Judge) Sent(name string, check int, now time.Time) {
	j.advance(now)
	if j.members[name] != nil {
		c := &j.members[name].checks[check]
		c.sent, c.since = j.clock, cmp.Or(c.since, j.clock)
	}
}

// Answered records the result of the check that is pending.
func (j *Judge) Answered(name string, check int, result Result, now time.Time) {
	j.advance(now)
	m := j.members[name]
	if m == nil {
		return
	}
	c := &m.checks[check]
	c.last = result
	if result.Failure != "" {
		c.failures++
		return
	}
	// The others get time to follow the first out of a stall. Judging them at once would send it the whole fleet.
	c.settled = max(c.settled, j.clock+min(3*(j.clock-c.since-c.usual.Value()), maxGrace))
	c.passed, c.since, c.failures = c.sent, 0, 0
	c.took = j.clock - c.sent
	if !result.Untimed {
		c.usual.Add(c.took)
		m.distance = min(cmp.Or(m.distance, c.took), c.took)
	}
	if j.checks[check].Timed {
		// A server that is far from here is likely as far from etcd's leader.
		far := 2 * max(m.distance-j.nearest(), 0)
		m.Latency, m.Work, m.LeastWork = c.usual.Value(), max(c.usual.Value()-far, 0), max(c.usual.Least()-far, 0)
	}
	if result.Leader != nil {
		m.Leader = *result.Leader
	}
}

func (j *Judge) nearest() (distance time.Duration) {
	for _, m := range j.members {
		if m.distance != 0 {
			distance = min(cmp.Or(distance, m.distance), m.distance)
		}
	}
	return distance
}

// Verdicts judges every member.
func (j *Judge) Verdicts(now time.Time) map[string]Verdict {
	j.advance(now)
	best := balancer.Unhealthy
	for _, m := range j.members {
		j.judge(m)
		best = min(best, m.health)
	}
	j.judgeFunctional()
	verdicts := make(map[string]Verdict, len(j.members))
	for name, m := range j.members {
		health, reason := m.health, m.reason
		// Degraded is enough for every kind of client to leave, and still ranks above a server that is dead.
		if health == balancer.Healthy && m.out != nil && j.hasSubstitute(m) {
			health, reason = balancer.Degraded, m.out.reason
		}
		m.Published = health
		failure := j.failure(m)
		if failure != "" {
			health, reason, m.judged, m.Leader = balancer.Unhealthy, failure, true, false
		}
		m.Recovering, m.Slow = failure == "" && m.better != 0, health == balancer.Degraded && m.health == health && m.slow != 0
		m.Failing = time.Time{}
		if i := slices.IndexFunc(m.checks, func(c checkState) bool { return c.failures > 0 || c.since != 0 && j.clock-c.since >= minSilence }); i >= 0 {
			m.Failing = now.Add(m.checks[i].since - j.clock)
		}
		if m.judged && (health != m.Health || m.Since.IsZero()) {
			m.Since = now
		}
		m.Health, m.Reason = health, reason
		if best == balancer.Unhealthy {
			m.Published = balancer.Healthy
		}
		verdicts[name] = m.Verdict
	}
	return verdicts
}

// failure says why a member with a check that is down fails, or returns "". The first check
// in trouble is the cause: a server that does not answer fails its reads too, but has not lost etcd.
func (j *Judge) failure(m *member) string {
	if slices.ContainsFunc(m.checks, func(c checkState) bool { return c.down() }) {
		for i, c := range m.checks {
			if c.down() || c.since != 0 && j.clock-c.since >= minSilence {
				return cmp.Or(c.last.Failure, j.checks[i].Name+" is not answered")
			}
		}
	}
	return ""
}

// judge makes a member fall at once, and rise only after a hold.
func (j *Judge) judge(m *member) {
	health, reason, known := j.evidence(m)
	switch {
	case !known:
		m.better = 0
		return
	case health < m.health && j.hasRival(m):
		m.better = cmp.Or(m.better, j.clock)
		if j.clock-m.better < m.flaps.Hold() {
			m.reason = fmt.Sprintf("recovering: must pass its checks for %v", m.flaps.Hold())
			return
		}
	case health > m.health && m.health == balancer.Healthy:
		m.flaps.Fall(j.clock)
		j.left = j.clock
	}
	m.health, m.reason, m.better, m.judged = health, reason, 0, true
}

// hasRival reports whether another member is healthy, and passes its checks.
func (j *Judge) hasRival(m *member) bool {
	for _, other := range j.members {
		passes := other != m && other.health == balancer.Healthy && other.out == nil
		for _, c := range other.checks {
			passes = passes && !c.down()
		}
		if passes {
			return true
		}
	}
	return false
}

// evidence returns what the checks say at this moment, unless they leave it open.
func (j *Judge) evidence(m *member) (health balancer.Health, reason string, known bool) {
	known = true
	for i := range m.checks {
		c := &m.checks[i]
		late, alone, best := j.compare(m, i)
		timed := j.checks[i].Timed
		slow := max(slowFactor*best, best+slowMargin)
		if m.health != balancer.Healthy {
			slow = max(slowFactor*best/2, best+quickMargin)
		}
		if timed {
			// Its median may still be high from a stall that the others have just got over.
			if late || best == 0 || m.Work <= slow || m.health == balancer.Healthy && c.took <= slow || j.strained(m, j.clock) {
				m.slow = 0
			} else {
				m.slow = cmp.Or(m.slow, j.clock)
			}
		}
		switch {
		case late && alone && (c.down() || !timed):
			return balancer.Unhealthy, cmp.Or(c.last.Failure, j.checks[i].Name+" is not answered"), true
		case late && alone && m.health != balancer.Unhealthy, timed && m.slow != 0 && (m.health != balancer.Healthy || j.clock-m.slow >= minSilence):
			health, reason = balancer.Degraded, "far slower than its peers in "+j.checks[i].Name
		case late || c.passed == 0 || c.failures > 0, timed && best == 0 && m.health == balancer.Degraded && j.hasRival(m):
			known = false
		}
	}
	return health, reason, known || health > m.health
}

// compare holds the rule for when all look bad: a member's trouble counts only if it
// is alone in it, which takes another that passed the same check well after it began.
// best is the latency of the promptest other that can be trusted, or zero.
func (j *Judge) compare(m *member, check int) (late, alone bool, best time.Duration) {
	c := &m.checks[check]
	var passed detector.Time
	for _, other := range j.members {
		// A pass over an old connection says nothing of a certificate.
		if c.last.Untrusted && other.untrusted() {
			continue
		}
		if o := &other.checks[check]; other != m && o.failures == 0 && (j.clock >= o.settled || c.last.Certain) {
			passed = max(passed, o.passed)
			if other.health == balancer.Healthy && o.usual.Value() != 0 {
				best = min(cmp.Or(best, o.usual.Value()), o.usual.Value())
			}
		}
	}
	// In a busy cluster, delays vary as widely as they are long.
	limit := minSilence + min(4*max(best, c.usual.Value()), maxGrace)
	switch {
	case c.failures > 0 && c.last.Certain:
		limit = 0
	case c.last.Untimed:
		// The peers' passes may be old ones, repeated.
		limit = detector.Routine
	case j.strained(m, c.since):
		limit = minSilence + maxGrace
	}
	return c.since != 0 && j.clock-c.since >= limit, passed > c.since+limit/2, best
}

// strained reports whether, at a moment, a member was taking in the clients of another. Sending those on would start a cascade.
func (j *Judge) strained(m *member, moment detector.Time) bool {
	return m.health == balancer.Healthy && moment > j.left && moment-j.left < minSilence+maxGrace
}

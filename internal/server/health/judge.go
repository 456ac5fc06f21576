package health

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// minSilence is how long a check may go unanswered while a peer answers.
	// A shorter pause sends nobody away. It grows with the peers' latency.
	minSilence = 700 * time.Millisecond
	// A server is slow if its latency stays above both slowFactor times the best
	// peer's and slowMargin more than it, for slowFor.
	slowFactor = 5
	slowMargin = 100 * time.Millisecond
	slowFor    = 750 * time.Millisecond
	// samples is how many latencies the median is taken over.
	samples = 5
	// firstRise is how long a server must pass its checks to return. Each
	// further fall within flapMemory of the last multiplies it by four, up to maxRise.
	firstRise  = time.Second
	maxRise    = time.Minute
	flapMemory = 2 * time.Minute
	// pause is a gap between two calls that shows that the prober was not running.
	pause = 250 * time.Millisecond
	// grace is how long the others get to follow the first server that answers
	// after all were silent. Judging them at once would send it the whole fleet.
	// It is also how long the rest get to take in the clients of one that left.
	grace = 3 * time.Second
	// strainedSilence stands in for minSilence in that time. Sending those clients on would start a cascade.
	strainedSilence = 2 * time.Second
	// When even the promptest peer has lately been late, the cluster is busy and
	// delays vary widely. A silence must then last lagFactor times that one's worst, up to maxSilence.
	lagFactor  = 10
	maxSilence = 2500 * time.Millisecond
)

// Verdict is the judgement on one server.
type Verdict struct {
	// Health is Healthy, Degraded or Unhealthy.
	Health balancer.Health
	Reason string
	// Since is when Health last changed. It is zero before the first judgement.
	Since time.Time
	// Latency is the median time of the timed check.
	Latency time.Duration
	// Leader is what the last answer that spoke of it said.
	Leader bool
	// Excused marks an Unhealthy server that went silent when all the others
	// did, while they have yet to answer or have only just begun to.
	Excused bool
}

// Judge turns check results into damped verdicts. It does no I/O, reads no
// clock, and is not safe for concurrent use.
type Judge struct {
	checks  []Check
	members map[string]*record
	// last is when the judge was last called, and resumed when it last found that it had been paused.
	last, resumed time.Time
	// cluster holds, for each check, how the members fare as a whole.
	cluster []clusterRecord
	// leaver is the last member to stop being healthy, and left is when it did.
	leaver *record
	left   time.Time
}

type clusterRecord struct {
	// passed is when any member last passed the check.
	passed time.Time
	// graceEnds is a grace after the end of the last silence.
	graceEnds time.Time
}

func (c clusterRecord) silent(now time.Time) bool { return now.Sub(c.passed) > minSilence }

// stalled reports whether all the members are silent, or have only just been.
func (c clusterRecord) stalled(now time.Time) bool { return c.silent(now) || now.Before(c.graceEnds) }

type record struct {
	Verdict
	checks    []checkRecord
	latencies []time.Duration
	// slowSince and betterSince are when the present state of evidence began, or zero.
	slowSince, betterSince time.Time
	falls                  int
	lastFall               time.Time
	// shared means that it fell during a stall of all the members that is not over.
	shared bool
}

type checkRecord struct {
	// pending is when the unanswered check was sent, or zero.
	pending time.Time
	// passed is when the last check that passed was sent.
	passed   time.Time
	failures int
	failure  string
	certain  bool
	// lags holds how long its last passes took.
	lags []time.Duration
}

// NewJudge returns a judge of the given checks, with no members.
func NewJudge(checks []Check) *Judge {
	return &Judge{checks: checks, members: map[string]*record{}, cluster: make([]clusterRecord, len(checks))}
}

// Add starts a record, as Unhealthy until the checks pass.
func (j *Judge) Add(name string) {
	j.members[name] = &record{
		Verdict: Verdict{Health: balancer.Unhealthy, Reason: "not probed yet"},
		checks:  make([]checkRecord, len(j.checks)),
	}
}

// Remove forgets a member.
func (j *Judge) Remove(name string) {
	if r := j.members[name]; r != nil && r.Health == balancer.Healthy {
		j.leaver, j.left = r, j.last
	}
	delete(j.members, name)
}

// strained reports whether, at a moment, a member was taking in the clients of another.
func (j *Judge) strained(r *record, moment time.Time) bool {
	return r != j.leaver && r.Health == balancer.Healthy && moment.After(j.left) && moment.Sub(j.left) < grace
}

func (j *Judge) tick(now time.Time) {
	if !j.last.IsZero() && now.Sub(j.last) > pause {
		j.resumed = now
	}
	j.last = now
}

// Sent records that a check has gone out.
func (j *Judge) Sent(name string, check int, now time.Time) {
	j.tick(now)
	if r := j.members[name]; r != nil {
		r.checks[check].pending = now
	}
}

// Answered records the result of the check that is pending.
func (j *Judge) Answered(name string, check int, result Result, now time.Time) {
	j.tick(now)
	r := j.members[name]
	if r == nil {
		return
	}
	c := &r.checks[check]
	sent := c.pending
	c.pending = time.Time{}
	// A pause of the prober is not evidence against a server.
	paused := !j.resumed.Before(sent)
	switch {
	case result.Failure == "":
		all := &j.cluster[check]
		if all.silent(now) && !all.passed.IsZero() {
			all.graceEnds = now.Add(grace)
		}
		all.passed = now
		c.passed, c.failures, c.failure, c.certain = sent, 0, "", false
		if result.Leader != nil {
			r.Leader = *result.Leader
		}
		if !paused {
			c.lags = append(c.lags[max(len(c.lags)-samples+1, 0):], now.Sub(sent))
		}
		if j.checks[check].Timed && !paused && !result.Untimed {
			r.latencies = append(r.latencies[max(len(r.latencies)-samples+1, 0):], now.Sub(sent))
			r.Latency = slices.Sorted(slices.Values(r.latencies))[(len(r.latencies)-1)/2]
		}
	case result.Certain:
		c.failure, c.certain = result.Failure, true
	case !paused:
		if c.failures++; c.failures >= 2 {
			c.failure = result.Failure
		}
	}
}

// Verdicts judges every member. Call it more often than every quarter second.
func (j *Judge) Verdicts(now time.Time) map[string]Verdict {
	j.tick(now)
	verdicts := make(map[string]Verdict, len(j.members))
	for name, r := range j.members {
		j.judge(r, now)
		r.shared = r.shared && j.stalled(now)
		r.Excused = r.shared && r.Health == balancer.Unhealthy && j.excuses(r, now)
		verdicts[name] = r.Verdict
	}
	return verdicts
}

func (j *Judge) judge(r *record, now time.Time) {
	health, reason, known := j.evidence(r, now)
	if !known {
		return
	}
	if health >= r.Health {
		r.betterSince = time.Time{}
	} else if !r.Since.IsZero() && !r.Excused && j.anyHealthy() {
		r.betterSince = cmp.Or(r.betterSince, now)
		if rise := min(firstRise<<(2*min(max(r.falls-1, 0), 3)), maxRise); now.Sub(r.betterSince) < rise {
			r.Reason = fmt.Sprintf("recovering: must pass its checks for %v", rise)
			return
		}
	}
	if health > balancer.Healthy && r.Health == balancer.Healthy {
		j.leaver, j.left = r, now
		if now.Sub(r.lastFall) > flapMemory {
			r.falls = 0
		}
		// What befalls all the servers is no flapping of this one.
		if r.shared = j.stalled(now); !r.shared {
			r.falls, r.lastFall = r.falls+1, now
		}
	}
	if health == balancer.Unhealthy {
		r.latencies, r.Leader = nil, false
	}
	if health != r.Health || r.Since.IsZero() {
		r.Health, r.Since, r.betterSince = health, now, time.Time{}
	}
	r.Reason = reason
}

func (j *Judge) stalled(now time.Time) bool {
	return slices.ContainsFunc(j.cluster, func(c clusterRecord) bool { return c.stalled(now) })
}

// excuses reports whether all the server's trouble is a silence that the others share.
func (j *Judge) excuses(r *record, now time.Time) bool {
	for i, c := range r.checks {
		late := !c.pending.IsZero() && now.Sub(c.pending) > minSilence
		if c.certain || (late || c.failure != "") && !j.cluster[i].stalled(now) {
			return false
		}
	}
	return true
}

// evidence returns what the checks say at this moment, before damping.
func (j *Judge) evidence(r *record, now time.Time) (health balancer.Health, reason string, known bool) {
	var best time.Duration
	for _, peer := range j.members {
		if peer != r && peer.Health == balancer.Healthy && peer.Latency > 0 && (best == 0 || peer.Latency < best) {
			best = peer.Latency
		}
	}
	known = true
	slow := max(slowFactor*best, best+slowMargin)
	for i, c := range r.checks {
		if c.failure != "" {
			return balancer.Unhealthy, c.failure, true
		}
		since := c.pending
		if j.resumed.After(since) {
			since = j.resumed
		}
		graced := (r.Health == balancer.Healthy || r.Excused) && now.Before(j.cluster[i].graceEnds)
		if graced && j.checks[i].Timed {
			// Latencies from a stall do not compare.
			best = 0
		}
		lag := j.peerLag(r, i, now)
		if j.checks[i].Timed {
			slow = max(slow, 2*lag)
		}
		patience := max(minSilence, 4*best, min(lagFactor*lag, maxSilence))
		if j.strained(r, since) {
			patience = max(patience, strainedSilence)
		}
		if !c.pending.IsZero() && !graced && now.Sub(since) > patience && j.passedSince(i, since) {
			return balancer.Unhealthy, j.checks[i].Name + " is not answered", true
		}
		known = known && !c.passed.IsZero()
	}
	if best == 0 || j.strained(r, now) || r.Latency <= slow {
		r.slowSince = time.Time{}
		return balancer.Healthy, "", known
	}
	if r.slowSince = cmp.Or(r.slowSince, now); now.Sub(r.slowSince) < slowFor && r.Health == balancer.Healthy {
		return balancer.Healthy, "", known
	}
	return balancer.Degraded, "far slower than its peers", known
}

// peerLag returns the worst recent delay in a check of the member's promptest peer, or zero if it has no healthy one.
func (j *Judge) peerLag(r *record, check int, now time.Time) time.Duration {
	var least time.Duration
	for _, peer := range j.members {
		c := peer.checks[check]
		if peer == r || peer.Health != balancer.Healthy || len(c.lags) == 0 {
			continue
		}
		worst := slices.Max(c.lags)
		if !c.pending.IsZero() {
			worst = max(worst, now.Sub(c.pending))
		}
		if least == 0 || worst < least {
			least = worst
		}
	}
	return least
}

// passedSince reports whether some member passed a check that was sent well
// after the given moment. If none has, the trouble may be the prober's, or everyone's.
func (j *Judge) passedSince(check int, since time.Time) bool {
	for _, r := range j.members {
		if r.checks[check].passed.After(since.Add(minSilence / 2)) {
			return true
		}
	}
	return false
}

func (j *Judge) anyHealthy() bool {
	for _, r := range j.members {
		if r.Health == balancer.Healthy {
			return true
		}
	}
	return false
}

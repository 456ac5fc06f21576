// Package detector decides which servers a client should not use. It is a state
// machine with no clock, lock, goroutine or I/O: a time and what has happened go
// in, and pings to send, verdicts and the next deadline come out.
// docs/failure-detection.md has its rules.
package detector

import (
	"math"
	"math/rand/v2"
	"time"
)

const (
	// Quiet is Linux's least retransmission timeout, and a little more. A shorter silence may be one lost packet.
	Quiet = 250 * time.Millisecond
	// Stalled is how long a ping waits before its connection, or the server's etcd, is in doubt.
	// A pause of a second must cause no handshakes, and a dead connection must be replaced within three.
	Stalled = 1500 * time.Millisecond
	// confirm outlasts the two seconds for which /readyz may repeat an old answer about etcd.
	confirm = 3 * time.Second
	// retry is the first gap between pings while something is in doubt, so that several fit in confirm. It doubles, up to Routine.
	retry = 500 * time.Millisecond
	// Routine is the gap between pings of a server in use, at which 5,000 clients cost 1,000 pings a second.
	// It is also a ping's timeout, which outlasts the two waits of /readyz for etcd.
	Routine = 5 * time.Second
	// keepWarm is the gap between pings of every server. An idle connection is closed after 90 s.
	keepWarm = time.Minute
	// slowHold is how long a slow server is avoided, since no ping can show that it is quick again.
	// Each return costs three slow reads. The value is Envoy's base ejection time.
	slowHold = 30 * time.Second
	// Tick is how often Step wants to run during a wait, to learn of pauses of its own process.
	// A longer gap counts as two ticks, which is well below Quiet.
	Tick = 25 * time.Millisecond
	// strikes is how many bad answers in a row are no accident, since one lost packet can cost two hedges.
	// It is also how many pings a stream can save up.
	strikes = 3
	// perPing is how many messages from a server pay for one ping, so a stream with uneven gaps adds at most a tenth in pings.
	perPing = 10
)

// Time is a moment on a monotonic clock. Zero means never, so the clock must start well after it.
type Time = time.Duration

// Never is the deadline when nothing is due.
const Never Time = math.MaxInt64

// Detector is what one client believes. It is not safe for concurrent use.
type Detector struct {
	random  *rand.Rand
	now     Time
	servers []*Server
	// grace is when silence counts again, after an answer that was late.
	grace Time
	// redialed is when a new connection was last asked for.
	redialed Time

	// These are the result of the present step.
	pings []Ping
	next  Time
}

// New returns a detector. The seed spreads a fleet's pings over time.
func New(seed uint64) *Detector {
	return &Detector{random: rand.New(rand.NewPCG(seed, 0))} //nolint:gosec // Spreads load; guards nothing.
}

// Step takes the servers, best first, and what has happened since the last call.
// It updates their verdicts. The caller must answer each ping with one event,
// and call again by next, or within Quiet of a change in a server's Traffic.
func (d *Detector) Step(now Time, servers []*Server, events []Event) (pings []Ping, next Time) {
	ran := Ran(d.now, now, Tick)
	d.now, d.servers, d.pings, d.next = now, servers, nil, Never
	active := false
	for _, s := range servers {
		d.observe(s, ran)
		active = active || s.Traffic.OpenSince != 0 || now-s.Traffic.Heard < keepWarm
	}
	for _, e := range events {
		d.apply(e)
	}
	for _, s := range servers {
		d.await(&s.probes[Live], s.timeout())
		d.await(&s.probes[Ready], Stalled)
	}
	for _, s := range servers {
		d.judge(s)
	}
	d.excuse()
	for _, s := range servers {
		// With nowhere else to go, a ping could change nothing.
		if len(servers) > 1 || s.verdict.State == Down {
			d.schedule(s, active)
		}
	}
	return d.pings, d.next
}

// reached reports whether a moment has come, and else asks for a step then.
func (d *Detector) reached(t Time) bool {
	if t > d.now {
		d.next = min(d.next, t)
	}
	return t <= d.now
}

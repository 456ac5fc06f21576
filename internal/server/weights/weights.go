// Package weights computes the weights that clients get: the operator's weight,
// times slow start, times damped corrections for latency and for reported load.
// It does no I/O and reads no clock. docs/affinity.md says what users see of it.
//
// Each replica corrects for the load of its own clients alone, so a few clients
// may change server when they change replica.
package weights

import (
	"math"
	"time"
)

const (
	// Scale turns a weight with fractions into the whole number that xDS carries.
	Scale = 100
	// Ramp is how long slow start lasts, and how long a change of the operator's
	// weight takes. Both go in rampSteps, each of which moves a few clients.
	Ramp      = 20 * time.Second
	rampSteps = 10
	// briefAbsence is an absence after which a server needs no slow start: its
	// caches are warm, and few clients have gone.
	briefAbsence = 3 * time.Second
)

// Server is what is known of one server.
type Server struct {
	Name string
	// Operator is the weight that the operator gave it.
	Operator uint32
	// Serving is false while it is unhealthy or draining.
	Serving bool
	// Latency is the time of a recent probe, the quickest, without the server's distance from this replica, or zero if unknown.
	Latency time.Duration
}

// Weight is a server's weight, in the fields of balancer.Endpoint.
type Weight struct {
	// Weight is the share that the server should get.
	Weight uint32
	// HashWeight is that with the correction for load. The correction makes up for
	// the luck of the hash, so a client with no affinity goes by Weight.
	HashWeight uint32
}

// Report is one client's load on one server, in requests a second or what stands in for them.
type Report struct {
	Server string
	Rate   float64
}

// Controller holds the state of one cluster's weights. The zero value is ready.
// It is not safe for concurrent use.
type Controller struct {
	servers map[string]*server
	started time.Time
	load    loadLoop
}

type server struct {
	Server
	// left is when it stopped serving, and joined when its slow start began.
	left, joined time.Time
	// from is the operator's weight that a change, begun at changed, started from.
	from    float64
	changed time.Time
	latency latencyLoop
	// correction is the factor that evens out reported load.
	correction float64
	// requests is what has been reported in the load loop's window.
	requests float64
}

// Weights takes the servers' state, and returns each one's weight by name.
func (c *Controller) Weights(now time.Time, servers []Server) map[string]Weight {
	if c.started.IsZero() {
		c.started = now
	}
	next := make(map[string]*server, len(servers))
	weights := make(map[string]Weight, len(servers))
	for _, in := range servers {
		in.Operator = max(in.Operator, 1)
		s := c.servers[in.Name]
		if s == nil {
			s = &server{Server: in, from: float64(in.Operator), correction: 1, latency: latencyLoop{factor: 1}}
			s.Serving = false
		}
		c.follow(s, in, now)
		next[in.Name] = s
		weights[in.Name] = Weight{whole(s.target(now)), whole(s.target(now) * s.correction)}
	}
	if len(next) != len(c.servers) {
		c.load.disturb(now)
	}
	c.servers = next
	return weights
}

func whole(weight float64) uint32 { return uint32(max(math.Round(Scale*weight), 1)) }

func (c *Controller) follow(s *server, in Server, now time.Time) {
	// A replica that has just started takes the cluster as it finds it, so as to agree with the others.
	settled := now.Sub(c.started) > briefAbsence
	if in.Operator != s.Operator {
		s.from, s.changed = s.operator(now), now
		if !settled {
			s.from = float64(in.Operator)
		}
	}
	switch {
	case in.Serving == s.Serving:
	case !in.Serving:
		s.left = now
	case settled && now.Sub(s.left) > briefAbsence:
		s.joined, s.latency = now, latencyLoop{factor: 1}
	}
	if in.Serving != s.Serving || progress(s.joined, now) < 1 || progress(s.changed, now) < 1 {
		c.load.disturb(now)
	}
	s.Server = in
}

// target is the share that the server should get, before the load correction.
func (s *server) target(now time.Time) float64 {
	return s.operator(now) * progress(s.joined, now) * s.latency.factor
}

// operator moves by equal ratios, so that changing every weight by one factor moves nobody.
func (s *server) operator(now time.Time) float64 {
	return s.from * math.Pow(float64(s.Operator)/s.from, progress(s.changed, now))
}

// progress rises in steps from 1/rampSteps to 1. A zero start is long past.
func progress(start, now time.Time) float64 {
	return min(float64(now.Sub(start)/(Ramp/rampSteps)+1)/rampSteps, 1)
}

// Observe feeds the corrections. Call it about once a second, with each
// client's latest report on each server.
func (c *Controller) Observe(now time.Time, reports []Report) {
	var serving []*server
	for _, s := range c.servers {
		if s.Serving {
			serving = append(serving, s)
		}
	}
	if steerLatency(now, serving) {
		c.load.disturb(now)
	}
	c.load.steer(now, serving, reports)
}

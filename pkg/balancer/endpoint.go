package balancer

import (
	"sync/atomic"
	"time"
)

// Health ranks servers, best first. Affinity and weights choose only among the
// servers of the best rank that is left, so no rank is ever ruled out. Ranks may
// be added, so store the name and not the number.
type Health uint8

const (
	// Healthy servers have nothing against them.
	Healthy Health = iota
	// Draining servers work, but an operator wants them empty.
	Draining
	// Degraded servers answer, but slowly, or shed the client's requests.
	Degraded
	// Standby servers are configured but not advertised: the last resort
	// before servers that are known to be bad.
	Standby
	// Unhealthy servers have failed the control plane's checks or the client's.
	Unhealthy
	// Dead servers have failed both, or the client has found that they cannot serve at all.
	Dead
)

// String returns the rank's name in lower case.
func (h Health) String() string {
	return [...]string{"healthy", "draining", "degraded", "standby", "unhealthy", "dead"}[min(h, Dead)]
}

// MarshalText returns the name, for JSON and logs.
func (h Health) MarshalText() ([]byte, error) { return []byte(h.String()), nil }

// Endpoint is one server, as far as the choice is concerned.
type Endpoint struct {
	// Name identifies the server to the hash. It must be unique.
	Name string
	// Weight is the server's share, relative to the others. Zero counts as one.
	Weight uint32
	// HashWeight, if not zero, stands in for Weight where a client's ID is hashed.
	// It makes up for the luck of that hash, in which AffinityNone has no part.
	HashWeight uint32
	// Health is the server's rank.
	Health Health
	// Node and Zone place the server for AffinityLocal. Empty matches nothing.
	Node, Zone string
	// SpillPercent is the share of nearby AffinityLocal clients to turn away.
	SpillPercent uint32
	// Load steers AffinityNone. It may be nil.
	Load *Load
}

// Client is who is choosing.
type Client struct {
	// ID is the affinity key.
	ID string
	// Node and Zone place the client for AffinityLocal.
	Node, Zone string
}

// Load is one client's use of one server. It belongs to the server, and
// outlives pickers. The zero value is ready, and safe for concurrent use.
type Load struct {
	inFlight atomic.Int64
	latency  atomic.Int64
	observed atomic.Int64
}

// latencyLife is how long a latency counts. A server that lost its traffic for
// being slow is not measured any more, and would otherwise never win it back.
const latencyLife = 2 * time.Second

// Begin counts a request as in flight.
func (l *Load) Begin() { l.inFlight.Add(1) }

// End undoes one Begin.
func (l *Load) End() { l.inFlight.Add(-1) }

// InFlight returns the number of requests begun and not ended.
func (l *Load) InFlight() int64 { return l.inFlight.Load() }

// Observe adds a small request's time to the moving average. Of two calls at
// the same instant, one may be lost.
func (l *Load) Observe(took time.Duration) {
	if old := time.Duration(l.latency.Load()); old != 0 {
		took = old + (took-old)/8
	}
	l.latency.Store(int64(took))
	l.observed.Store(time.Now().UnixNano())
}

// Latency returns the moving average, or zero before the first Observe.
func (l *Load) Latency() time.Duration { return time.Duration(l.latency.Load()) }

func (l *Load) recent() bool {
	return time.Since(time.Unix(0, l.observed.Load())) < latencyLife
}

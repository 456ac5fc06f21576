package detector

import (
	"slices"
	"time"
)

// The control plane's prober and the transport measure with these too.

// Ran returns how much of the time between two steps counts, for a caller that
// steps once a tick. A process that is paused or throttled finds every server
// late, while their answers wait in its own sockets.
func Ran(last, now Time, tick time.Duration) time.Duration { return min(now-last, 2*tick) }

// Median is that of the last five samples. Unlike a mean and its deviation, it
// is not moved by the odd retransmission, handshake or pause. The zero value has none.
type Median struct {
	samples [5]time.Duration
	count   int
	value   time.Duration
}

// Add takes a sample in place of the oldest.
func (m *Median) Add(sample time.Duration) {
	m.samples[m.count%len(m.samples)] = sample
	m.count++
	sorted, n := m.samples, min(m.count, len(m.samples))
	slices.Sort(sorted[:n])
	m.value = sorted[(n-1)/2]
}

// Value returns the median, or zero if there is no sample.
func (m *Median) Value() time.Duration { return m.value }

// Least returns the smallest of the same samples, or zero if there is none.
func (m *Median) Least() time.Duration {
	return slices.Min(m.samples[:min(max(m.count, 1), len(m.samples))])
}

const (
	// firstHold is how long a server must stay well to return. Each further fall
	// within twice maxHold of the last multiplies it by four, up to maxHold.
	// So one fall costs little, and a server that flaps stays out.
	firstHold = time.Second
	maxHold   = time.Minute
)

// Flaps counts a server's recent falls. The zero value has none.
type Flaps struct {
	hold time.Duration
	last Time
}

// Fall counts one.
func (f *Flaps) Fall(now Time) {
	if now-f.last > 2*maxHold {
		f.hold = 0
	}
	f.hold, f.last = min(max(4*f.hold, firstHold), maxHold), now
}

// Hold returns how long the server must stay well to return.
func (f *Flaps) Hold() time.Duration { return f.hold }

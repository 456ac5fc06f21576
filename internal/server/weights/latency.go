package weights

import "time"

const (
	// smoothing is the weight of one second's latency in the average.
	smoothing = 0.15
	// A server loses weight while its latency is above loseFactor times the best
	// plus loseMargin, and regains it while below the gain line. Between the
	// two it stays as it is.
	loseFactor, loseMargin = 2, 25 * time.Millisecond
	gainFactor, gainMargin = 1.5, 10 * time.Millisecond
	loseStep, gainStep     = 0.8, 1.1
	minLatencyFactor       = 0.2
	// stepEvery lets one step show in the average before the next.
	stepEvery = 10 * time.Second
	// firstWait is the wait between losing weight and regaining it. It doubles,
	// up to maxWait, each time that regaining made the server slow again.
	firstWait = 30 * time.Second
	maxWait   = 10 * time.Minute
)

// latencyLoop takes weight from a server that is slower than its peers.
type latencyLoop struct {
	factor  float64
	average float64
	stepped time.Time
	// fine is when a sample was last below the line for losing weight.
	fine   time.Time
	lost   time.Time
	gained bool
	wait   time.Duration
}

// steerLatency reports whether it changed a weight.
func steerLatency(now time.Time, servers []*server) bool {
	var best float64
	for _, s := range servers {
		l := &s.latency
		if l.stepped.IsZero() {
			l.average, l.stepped = float64(s.Latency), now
		}
		// One stall may add no more than a steady excess would.
		sample := min(float64(s.Latency), loseFactor*l.average+float64(2*loseMargin))
		l.average += smoothing * (sample - l.average)
		if l.average > 0 && (best == 0 || l.average < best) {
			best = l.average
		}
	}
	changed := false
	for _, s := range servers {
		if s.latency.fine.IsZero() || float64(s.Latency) <= loseFactor*best+float64(loseMargin) {
			s.latency.fine = now
		}
		changed = s.latency.step(now, best) || changed
	}
	return changed
}

func (l *latencyLoop) step(now time.Time, best float64) bool {
	was := l.factor
	switch {
	case now.Sub(l.stepped) < stepEvery:
	case now.Sub(l.fine) >= stepEvery:
		// A burst, such as a fleet that connects, is over before this.
		if l.gained {
			l.wait = min(2*l.wait, maxWait)
		}
		l.factor, l.lost, l.gained, l.wait = max(l.factor*loseStep, minLatencyFactor), now, false, max(l.wait, firstWait)
	case l.average > gainFactor*best+float64(gainMargin) || now.Sub(l.lost) < l.wait:
	case l.factor < 1:
		l.factor, l.gained = min(l.factor*gainStep, 1), true
	case now.Sub(l.stepped) > maxWait:
		l.wait, l.gained = 0, false
	}
	if l.factor == was {
		return false
	}
	l.stepped = now
	return true
}

package weights

import (
	"math"
	"slices"
	"time"
)

const (
	// The loop acts when a server's share is off by more than a band. The band
	// is narrow for settling after a disturbance, when clients are moving anyway,
	// and wide after, so that a fleet that has settled stays still.
	narrowBand, wideBand = 0.05, 0.15
	settling             = 90 * time.Second
	// lag lets clients move and report before a window opens.
	lag = 4 * time.Second
	// A window lasts at least minWindow, and forgets with a time constant of memory.
	minWindow = 5 * time.Second
	memory    = 30 * time.Second
	// sigmas is how far beyond chance an error must be.
	sigmas = 2
	// grain is the most that one client counts for, as a part of a fair share.
	// No weight can place a heavier client, and chasing it would oscillate.
	grain = 0.03
	// coarse is the grain from which clients are too few to balance at all.
	coarse = 0.2
	// gain is the part of an error that one step corrects.
	gain                         = 0.8
	minCorrection, maxCorrection = 0.5, 2
)

// loadLoop evens out what hashing leaves uneven.
type loadLoop struct {
	disturbed time.Time
	// opens is when the present window began, or will.
	opens    time.Time
	observed time.Time
	// fleet is the number of reports when the fleet last changed by much.
	fleet int
	// steps counts corrections since the last disturbance. Each waits longer.
	steps int
}

func (l *loadLoop) disturb(now time.Time) {
	l.disturbed, l.opens, l.steps = now, now.Add(lag), 0
}

func (l *loadLoop) steer(now time.Time, servers []*server, reports []Report) {
	elapsed := min(now.Sub(l.observed), minWindow).Seconds()
	l.observed = now
	if change := math.Abs(float64(len(reports) - l.fleet)); change > 10 && change > 0.5*float64(l.fleet) {
		l.fleet = len(reports)
		l.disturb(now)
	}
	rates, limit, total := capped(reports, len(servers))
	clientShare := limit * float64(len(servers)) / total
	var requests, targets float64
	for _, s := range servers {
		s.requests = s.requests*math.Exp(-elapsed/memory.Seconds()) + rates[s.Name]*elapsed
		if now.Before(l.opens) {
			s.requests = 0
		}
		requests, targets = requests+s.requests, targets+s.target(now)
	}
	if requests == 0 || !(clientShare < coarse) || now.Sub(l.opens) < minWindow<<min(l.steps/3, 5) {
		return
	}

	band := wideBand
	if now.Sub(l.disturbed) < settling {
		band = narrowBand
	}
	off := slices.ContainsFunc(servers, func(s *server) bool {
		share := s.target(now) / targets
		excess := s.requests/(requests*share) - 1
		// A band narrower than one client would have the loop pass that client to and fro.
		oneClient := 1.5 * limit / (total * share)
		stuck := excess > 0 && s.correction <= minCorrection || excess < 0 && s.correction >= maxCorrection
		return !stuck && math.Abs(excess) > max(band, oneClient)+sigmas/math.Sqrt(requests*share)
	})
	if !off {
		return
	}
	var logSum float64
	for _, s := range servers {
		ratio := requests * s.target(now) / targets / max(s.requests, 1)
		s.correction *= math.Pow(min(max(ratio, 0.7), 1/0.7), gain)
		logSum += math.Log(s.correction)
	}
	for _, s := range servers {
		s.correction = min(max(s.correction/math.Exp(logSum/float64(len(servers))), minCorrection), maxCorrection)
	}
	l.opens, l.steps = now.Add(lag), l.steps+1
}

// capped sums the rates by server, counting no report for more than limit. That
// also keeps one client's absurd report from misleading the loop.
func capped(reports []Report, servers int) (rates map[string]float64, limit, total float64) {
	sorted := make([]float64, 0, len(reports))
	for _, r := range reports {
		if r.Rate > 0 {
			sorted = append(sorted, r.Rate)
			total += r.Rate
		}
	}
	if len(sorted) == 0 || servers == 0 {
		return nil, 0, 0
	}
	slices.Sort(sorted)
	// Cut the largest down until none is more than a grain of what is left.
	cut := len(sorted) - 1
	for ; cut > len(sorted)/2; cut-- {
		if sorted[cut] <= grain*(total+sorted[cut]*float64(len(sorted)-1-cut))/float64(servers) {
			break
		}
		total -= sorted[cut]
	}
	rates, limit, total = map[string]float64{}, sorted[cut], 0
	for _, r := range reports {
		if r.Rate > 0 {
			rates[r.Server] += min(r.Rate, limit)
			total += min(r.Rate, limit)
		}
	}
	return rates, limit, total
}

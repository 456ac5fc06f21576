// Package health probes servers and judges them: down fast, up slowly, and more
// slowly for a server that flaps.
package health

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
)

const (
	// Interval is the time between two runs of one basic check on one server.
	Interval = 250 * time.Millisecond
	// progressPeriod is the longest that a consistent read waits on a sound server. From Kubernetes 1.38 it is
	// served from the watch cache, after a progress notice that the server asks etcd for at most this often.
	progressPeriod = 100 * time.Millisecond
	// timeout outlasts the two seconds that /readyz waits for etcd.
	timeout = 3 * time.Second
)

// Prober runs checks on a changing set of servers. It is safe for concurrent use.
type Prober struct {
	checks  []Check
	running sync.WaitGroup

	mu    sync.Mutex
	judge *Judge
	stops map[string]context.CancelFunc
}

// NewProber returns a prober of some basic checks, with no servers.
func NewProber(checks []Check) *Prober {
	return &Prober{checks: checks, judge: NewJudge(checks), stops: map[string]context.CancelFunc{}}
}

// Set probes exactly these addresses from now on, until ctx ends.
func (p *Prober) Set(ctx context.Context, addresses []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, address := range addresses {
		if p.stops[address] == nil {
			p.startLocked(ctx, address)
		}
	}
	for address, stop := range p.stops {
		if !slices.Contains(addresses, address) {
			stop()
			p.judge.Remove(address)
			delete(p.stops, address)
		}
	}
}

func (p *Prober) startLocked(ctx context.Context, address string) {
	ctx, p.stops[address] = context.WithCancel(ctx)
	p.judge.Add(address)
	for i := range p.checks {
		p.running.Go(func() { p.loop(ctx, address, i) })
	}
	p.running.Go(func() { p.loopFunctional(ctx, address) })
}

// SetFunctional replaces the functional checks.
func (p *Prober) SetFunctional(checks []Check) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.judge.SetFunctional(checks)
}

// record changes the judge, unless the server whose context this is has been removed.
func (p *Prober) record(ctx context.Context, change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if ctx.Err() == nil {
		change()
	}
}

func (p *Prober) loopFunctional(ctx context.Context, address string) {
	for ctx.Err() == nil {
		var due []Check
		p.record(ctx, func() { due = p.judge.StartFunctional(address, time.Now()) })
		for _, check := range due {
			p.running.Go(func() {
				limited, cancel := context.WithTimeout(ctx, cmp.Or(check.Timeout, functionalTimeout))
				defer cancel()
				result := check.Run(limited, address)
				if limited.Err() != nil {
					result = Result{Failure: check.Late, Inconclusive: check.Late == ""}
				}
				p.record(ctx, func() { p.judge.FinishFunctional(address, check.Name, result, time.Now()) })
			})
		}
		// Rounds keep to the clock, so that the servers' answers can be compared.
		select {
		case <-time.After(time.Until(time.Now().Truncate(FunctionalInterval).Add(FunctionalInterval))):
		case <-ctx.Done():
		}
	}
}

func (p *Prober) loop(ctx context.Context, address string, check int) {
	// Checks take turns, so that a silence is noticed sooner.
	turn := Interval * time.Duration(check) / time.Duration(len(p.checks))
	var offset time.Duration
	for ctx.Err() == nil {
		last := offset
		offset = turn
		if p.checks[check].Timed {
			// On a fixed beat, one replica's read could always come just after another's, and wait for all of progressPeriod.
			offset += rand.N(progressPeriod) - progressPeriod/2 //nolint:gosec // Spreads samples; guards nothing.
		}
		next := time.After(Interval + offset - last)
		p.record(ctx, func() { p.judge.Sent(address, check, time.Now()) })
		limited, cancel := context.WithTimeout(ctx, timeout)
		result := p.checks[check].Run(limited, address)
		if result.Failure != "" && limited.Err() != nil {
			result = Result{Failure: p.checks[check].Name + " is not answered", Untimed: result.Untimed}
		}
		cancel()
		p.record(ctx, func() { p.judge.Answered(address, check, result, time.Now()) })
		select {
		case <-next:
		case <-ctx.Done():
		}
	}
}

// Verdicts returns the judgement on each address. Call it once in each Tick.
func (p *Prober) Verdicts() map[string]Verdict {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.judge.Verdicts(time.Now())
}

// Wait returns once the context given to Set has ended and the checks have stopped.
func (p *Prober) Wait() { p.running.Wait() }

// Package health probes servers and judges them: down fast, up slowly, and more
// slowly for a server that flaps.
package health

import (
	"context"
	"slices"
	"sync"
	"time"
)

const (
	// Interval is the time between two runs of one check on one server.
	Interval = 250 * time.Millisecond
	// timeout outlasts the two seconds that /readyz waits for etcd.
	timeout = 3 * time.Second
)

// Result is one answer to a check.
type Result struct {
	// Failure is empty if the check passed. It should not vary from one failure
	// to the next, since each change is sent to every client.
	Failure string
	// Certain failures count at once. Others must last.
	Certain bool
	// Untimed means that the time taken says nothing of the server's latency, and that the answer may be an old one.
	Untimed bool
	// Leader, if not nil, says whether the server leads its cluster.
	Leader *bool
}

// Check is one question to put to every server.
type Check struct {
	// Name is how reasons speak of the check.
	Name string
	// Timed marks the check whose time is the server's latency.
	Timed bool
	// Run asks the server at an address. It must return when ctx ends.
	Run func(ctx context.Context, address string) Result
}

// Prober runs checks on a changing set of servers. It is safe for concurrent use.
type Prober struct {
	checks  []Check
	running sync.WaitGroup

	mu    sync.Mutex
	judge *Judge
	stops map[string]context.CancelFunc
}

// NewProber returns a prober with no servers.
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
}

func (p *Prober) loop(ctx context.Context, address string, check int) {
	record := func(change func()) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if ctx.Err() == nil {
			change()
		}
	}
	// Checks take turns, so that a silence is noticed sooner.
	offset := Interval * time.Duration(check) / time.Duration(len(p.checks))
	for ctx.Err() == nil {
		next := time.After(Interval + offset)
		offset = 0
		record(func() { p.judge.Sent(address, check, time.Now()) })
		limited, cancel := context.WithTimeout(ctx, timeout)
		result := p.checks[check].Run(limited, address)
		if result.Failure != "" && limited.Err() != nil {
			result.Failure, result.Certain = p.checks[check].Name+" is not answered", false
		}
		cancel()
		record(func() { p.judge.Answered(address, check, result, time.Now()) })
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

package transport

import (
	"context"
	"errors"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// grade is how an attempt at a read ended.
type grade uint8

const (
	// failed means that the server did not do its job. Trying another is free.
	failed grade = iota
	// refused means 429 or 5xx, which all servers might answer. Trying another
	// costs budget.
	refused
	// opined means a refusal from the server's own caches. It waits for the attempts that began before it.
	opined
	// answered is final.
	answered
)

// outcome is the end of one attempt. A response that is not answered is wholly in memory.
type outcome struct {
	grade   grade
	attempt *attempt
	resp    *http.Response
	err     error
	source  source
	// mayHaveApplied is for a write.
	mayHaveApplied bool
}

func (o outcome) succeeded() bool {
	return o.resp != nil && o.resp.StatusCode < http.StatusMultipleChoices
}

// extraRounds is how often a race may start over.
const extraRounds = 2

// thirdServer is how long a read waits before a hedge is hedged in turn. Two servers that
// are late together are nearly always a stall of all, which more requests would prolong.
const thirdServer = 600 * time.Millisecond

// race gets one answer to a request that is safe to repeat. It tries each
// server at most once in a round. A lane tries servers one after another: the caller's
// goroutine is the first lane, and each hedge is another.
type race struct {
	*call
	ctx  context.Context
	kind kind
	// try makes one attempt. It ends the attempt unless the response's body needs it.
	try func(a *attempt, first bool) outcome
	// skip reports servers to leave out. It may be nil.
	skip func(*pool.Server) bool
	// optional means that no answer is better than a wait on a bad server.
	optional bool
	// guarded means that an outage of etcd is yet to be looked for, and etcdDown that one ended the race.
	guarded, etcdDown atomic.Bool

	start time.Time
	// hedges counts the lanes after the first. One starts only beside an attempt that still runs.
	hedges sync.WaitGroup

	mu      sync.Mutex
	tried   []*attempt
	backed  []*attempt // those for which a hedge was started
	paid    int
	rounds  int
	settled bool
	best    outcome
}

func (r *race) run() outcome {
	r.best.err, r.start = errNoServer, time.Now()
	r.mu.Lock()
	a := r.nextLocked(balancer.Dead, false)
	r.mu.Unlock()
	r.lane(a, true)
	r.hedges.Wait()

	r.mu.Lock()
	defer r.mu.Unlock()
	r.settled = true
	return r.best
}

// nextLocked returns an attempt on an untried server no worse than limit, or nil.
func (r *race) nextLocked(limit balancer.Health, pay bool) *attempt {
	if r.settled || len(r.tried) > 0 && (r.ctx.Err() != nil || r.givenUp()) {
		return nil
	}
	s := r.pick(func(s *pool.Server) bool {
		return s.Health() > limit || r.skip != nil && r.skip(s) ||
			slices.ContainsFunc(r.tried, func(a *attempt) bool { return a.server == s })
	})
	if s == nil || pay && !r.balancer.budget.Spend() {
		return nil
	}
	if pay {
		r.paid++
	}
	a := r.newAttempt(r.ctx, s)
	r.tried = append(r.tried, a)
	return a
}

func (r *race) lane(a *attempt, first bool) {
	for ; a != nil; first = false {
		a = r.finish(r.attempt(a, first))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.settled {
		// An attempt that this lane was backing may need another.
		r.backed = nil
	}
}

func (r *race) attempt(a *attempt, first bool) outcome {
	limit, known := r.balancer.usual.overdue(r.kind, a.server.RTT())
	if !first && r.accompanied(a) {
		limit = max(limit, thirdServer-a.start.Sub(r.start))
	}
	a.begin(limit, func(action pool.Action) {
		if action >= pool.MoveReads && r.optional {
			r.abandon()
		} else if action >= pool.MoveReads {
			r.hedge(a, balancer.Dead, false)
		}
		if action >= pool.FailWrites || a.server.Health() >= balancer.Unhealthy && r.dispensable() {
			a.cancel(errServerDown)
		}
	})
	defer time.AfterFunc(limit, func() { r.hedgeOverdue(a, known) }).Stop()
	out := r.try(a, first)
	out.attempt = a
	if cause := context.Cause(a.ctx); out.err != nil && (errors.Is(cause, errServerDown) || errors.Is(cause, errConnDead)) {
		out.err = cause
	}
	return out
}

// dispensable reports whether there is an answer to fall back on, which a bad server must not hold up.
func (r *race) dispensable() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.settled && (r.only != nil || r.best.grade == opined)
}

// over reports whether the race has its result.
func (r *race) over() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.settled
}

// accompanied reports whether another attempt is running.
func (r *race) accompanied(a *attempt) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.tried, func(other *attempt) bool { return other != a && !other.finished })
}

// hedgeOverdue hedges an attempt that is late. known is whether its kind has been timed before.
func (r *race) hedgeOverdue(a *attempt, known bool) {
	if r.guarded.Swap(false) {
		r.awaitOutage(outageAfter)
	}
	if r.optional || r.only != nil {
		a.server.Failed(detector.Silent, "")
	}
	switch health := a.server.Health(); {
	case health >= balancer.Unhealthy:
		// Only a better server is free. If all look bad, the cause may be their load.
		r.hedge(a, health-1, false)
		r.hedge(a, balancer.Dead, true)
	case r.class != classStream && (known || r.class != classList):
		// A list of unknown size may be slow everywhere. The ping will tell.
		r.hedge(a, max(health, balancer.Draining), true)
	}
}

// hedge starts another lane beside an attempt, once, on a server no worse than limit.
func (r *race) hedge(behind *attempt, limit balancer.Health, pay bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Contains(r.backed, behind) || behind.ctx.Err() != nil {
		return
	}
	if a := r.nextLocked(limit, pay); a != nil {
		r.backed = append(r.backed, behind)
		r.balancer.Counters.Hedges.Add(1)
		r.balancer.usual.hedged()
		r.hedges.Go(func() { r.lane(a, false) })
	}
}

// finish records an outcome, and returns the lane's next attempt, or nil.
func (r *race) finish(out outcome) *attempt {
	if out.grade == answered {
		r.settle(out)
		return nil
	}
	next := r.carryOn(out)
	if out.grade == opined {
		// Only a ping can now end the wait for a server that is silent.
		for _, a := range r.running() {
			a.server.Failed(detector.Silent, "")
		}
	}
	return next
}

func (r *race) running() []*attempt {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.tried), func(a *attempt) bool { return a.ctx.Err() != nil })
}

// carryOn records an outcome that is not final, and returns the lane's next attempt, or nil.
func (r *race) carryOn(out outcome) *attempt {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.settled {
		return nil
	}
	if r.prefers(out) {
		r.best = out
	}
	out.attempt.finished, out.attempt.cutOff = true, errors.Is(out.err, errServerDown) || errors.Is(out.err, net.ErrClosed)
	if r.best.grade == opined {
		r.settled = !slices.ContainsFunc(r.tried, func(a *attempt) bool {
			return !a.finished && a.start.Before(r.best.attempt.start) && a.server.Health() < balancer.Unhealthy
		})
		if r.settled {
			for _, a := range r.tried {
				a.cancel(errHedgeLost)
			}
		}
		return nil
	}
	if errors.Is(out.err, errConnDead) {
		// The server has shown that it works, on another connection.
		r.tried = slices.DeleteFunc(r.tried, func(a *attempt) bool { return a == out.attempt })
	} else if slices.Contains(r.backed, out.attempt) && r.runningLocked() {
		return nil
	}
	limit := balancer.Dead
	if r.best.grade == refused {
		// With a fit server's answer in hand, do not wait on one that is known to be worse.
		limit = max(r.best.attempt.server.Health(), balancer.Standby)
	}
	a := r.nextLocked(limit, out.grade == refused)
	if a == nil && r.shouldRestartLocked() {
		r.tried, r.backed, r.rounds = nil, nil, r.rounds+1
		a = r.nextLocked(balancer.Dead, false)
	}
	if a != nil {
		r.balancer.Counters.Retries.Add(1)
	}
	return a
}

func (r *race) runningLocked() bool {
	return slices.ContainsFunc(r.tried, func(a *attempt) bool { return !a.finished })
}

// shouldRestartLocked reports whether a round is over with only failures, and one of the
// client's own verdicts may be why. A wrong verdict must never fail a read.
func (r *race) shouldRestartLocked() bool {
	return r.best.grade == failed && r.rounds < extraRounds && !r.runningLocked() && r.ctx.Err() == nil && !r.givenUp() &&
		slices.ContainsFunc(r.tried, func(a *attempt) bool { return a.cutOff })
}

// prefers reports whether a failure would serve the caller better than the best so far.
func (r *race) prefers(out outcome) bool {
	switch {
	case r.best.attempt == nil:
		return true
	case r.best.resp != nil:
		return out.grade > r.best.grade || out.grade == opined && out.attempt.start.Before(r.best.attempt.start)
	default:
		// A reflector relists after any other error in starting a watch.
		return out.resp != nil || errors.Is(r.best.err, errServerDown) || errors.Is(r.best.err, errConnDead) || r.givenUp() ||
			r.class == classWatch && errors.Is(out.err, syscall.ECONNREFUSED)
	}
}

// settle makes an answer the result, unless another came first, and stops the rest.
func (r *race) settle(out outcome) {
	r.mu.Lock()
	late := r.settled
	if !late {
		r.settled, r.best = true, out
	}
	r.mu.Unlock()
	if late {
		out.attempt.end()
		out.resp.Body.Close()
		return
	}

	// Being settled, the race's fields no longer change.
	took := time.Since(out.attempt.start)
	var helped, farSooner bool
	for _, a := range r.tried {
		if a == out.attempt {
			continue
		}
		running := a.ctx.Err() == nil
		a.cancel(errHedgeLost)
		helped = helped || !running || a.start.Before(out.attempt.start)
		if running && time.Since(a.start)-a.server.RTT() > overdueFactor*took {
			farSooner = true
			a.server.HedgeLost(r.kind.stored)
			r.balancer.options.Log.V(1).Info("Hedged a read", "server", a.server.Target().HostPort, "cause", "slow", "detail", "another server answered first")
		}
	}
	if helped {
		r.balancer.budget.Refund(r.paid)
	}
	r.balancer.usual.observe(r.kind, took, out.attempt.server.RTT(), farSooner)
	if r.class == classGet {
		out.attempt.server.Load.Observe(took)
	}
}

// abandon ends a race that has no answer yet.
func (r *race) abandon() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.settled {
		r.settled = true
		for _, a := range r.tried {
			a.cancel(errServerDown)
		}
	}
}

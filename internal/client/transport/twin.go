package transport

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/pkg/balancer"
)

// twinAfter is the least that a conditional write waits before a second copy is sent on a hunch. A copy
// costs a call of each webhook, and may cost the certainty of a Conflict, so it waits longer than a read.
const twinAfter = 500 * time.Millisecond

// twin is the second copy of a conditional write, of which etcd applies at most one.
// The first runs on, since only its answer can explain a refusal of the second.
type twin struct {
	first  *attempt
	ctx    context.Context
	cancel context.CancelFunc
	// won is set by the first copy to succeed.
	won atomic.Bool

	// turn is full while the copy is under way, and guards the rest.
	turn         chan struct{}
	sent, closed bool
	out          outcome
}

// newTwin returns nil for a write that cannot be conditional.
func newTwin(first *attempt) *twin {
	if !first.mayBeConditional() {
		return nil
	}
	t := &twin{first: first, turn: make(chan struct{}, 1)}
	t.ctx, t.cancel = context.WithCancel(first.req.Context())
	return t
}

// send sends the copy, once, to a server no worse than limit.
func (t *twin) send(limit balancer.Health, pay bool) {
	first := t.first
	c := *first.call
	c.req, c.except = c.req.WithContext(t.ctx), append(slices.Clip(c.except), first.server)
	if s := c.pick(nil); s == nil || s.Health() > limit || first.unsent(nil) || !c.conditional(s) {
		return
	}
	t.turn <- struct{}{}
	defer func() { <-t.turn }()
	if t.sent || t.closed || pay && !c.balancer.budget.Spend() {
		return
	}
	start := time.Now()
	t.sent, t.out = true, c.sendCopy()
	if !t.out.succeeded() {
		return
	}
	// The body must outlast the context.
	object, err := io.ReadAll(t.out.resp.Body)
	if t.out.resp.Body.Close(); err != nil {
		t.out = outcome{attempt: t.out.attempt, err: err, mayHaveApplied: true}
		return
	}
	t.out.resp.Body = io.NopCloser(bytes.NewReader(object))
	if t.won.CompareAndSwap(false, true) {
		if pay {
			c.balancer.budget.Refund(1)
		}
		if first.ctx.Err() == nil && time.Since(first.start)-first.server.RTT() > overdueFactor*time.Since(start) {
			first.server.HedgeLost(true)
		}
		first.cancel(errHedgeLost)
	}
}

// sendCopy sends the call with a body of its own, past the servers that turn it away unread.
func (c *call) sendCopy() outcome {
	c.balancer.Counters.Retries.Add(1)
	body, err := c.req.GetBody()
	if err != nil {
		return outcome{err: err}
	}
	c.req.Body, c.body = body, &replayBody{req: c.req}
	defer c.body.finish()
	out := c.once()
	if out.source == ownLoad || out.source == ownCaches {
		next := *c
		next.req, next.except = c.req.WithContext(c.req.Context()), append(slices.Clip(c.except), out.attempt.server)
		if next.pick(nil) != nil {
			return next.sendCopy()
		}
	} else if out.resp != nil && out.resp.StatusCode == http.StatusConflict {
		return c.settleLease(out)
	}
	return out
}

// reconsider sends the copy when reads leave the first server.
func (t *twin) reconsider(action pool.Action) {
	if t != nil && action >= pool.MoveReads {
		go t.send(balancer.Dead, false)
	}
}

// finish takes the first copy's outcome, and returns the write's.
func (t *twin) finish(first outcome) outcome {
	if t == nil {
		return first
	}
	defer t.cancel()
	if first.succeeded() && t.won.CompareAndSwap(false, true) {
		return first
	}
	if first.mayHaveApplied && first.resp == nil {
		t.send(balancer.Dead, false)
	}
	t.turn <- struct{}{}
	defer func() { <-t.turn }()
	t.closed = true
	result, other := first, t.out
	if t.out.succeeded() || !first.mayHaveApplied && (t.out.mayHaveApplied || t.sent && first.resp == nil) {
		result, other = other, result
	}
	if other.resp != nil {
		other.resp.Body.Close()
	}
	return result
}

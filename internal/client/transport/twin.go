package transport

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"slices"
	"sync"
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

	// mu is held while the copy is under way.
	mu           sync.Mutex
	sent, closed bool
	out          outcome
}

// newTwin returns nil for a write that cannot be conditional.
func newTwin(first *attempt) *twin {
	if !first.mayBeConditional() {
		return nil
	}
	t := &twin{first: first}
	t.ctx, t.cancel = context.WithCancel(first.req.Context())
	return t
}

// send sends the copy, once, to a server no worse than limit.
func (t *twin) send(limit balancer.Health, pay bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	first := t.first
	c := *first.call
	c.req, c.except = c.req.WithContext(t.ctx), append(slices.Clip(c.except), first.server)
	s := c.pick(nil)
	if t.sent || t.closed || s == nil || s.Health() > limit || first.unsent(nil) || !c.conditional(s) || pay && !c.balancer.budget.Spend() {
		return
	}
	c.balancer.Counters.Retries.Add(1)
	start := time.Now()
	// GetBody's reader takes the place of the caller's, which is the first copy's.
	body, err := c.req.GetBody()
	if err != nil {
		return
	}
	c.req.Body, c.body = body, &replayBody{req: c.req}
	defer c.body.finish()
	if t.sent, t.out = true, c.once(); t.out.resp != nil && t.out.resp.StatusCode == http.StatusConflict {
		t.out = c.settleLease(t.out)
	}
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
	t.mu.Lock()
	defer t.mu.Unlock()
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

package transport

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
)

// outageAfter is how long a cached read that was made to wait for etcd does so, before a check that any server has one.
const outageAfter = 500 * time.Millisecond

// outage finds out whether etcd is down for every server. Cached reads are then sent as the caller made them.
type outage struct {
	// mu lets one check run at a time.
	mu      sync.Mutex
	checked time.Time
	// until is when the last finding of an outage runs out, or nil.
	until atomic.Pointer[time.Time]
}

// known reports whether an outage has just been found.
func (o *outage) known() bool {
	until := o.until.Load()
	return until != nil && time.Now().Before(*until)
}

// end notes an answer from storage.
func (o *outage) end() {
	if o.until.Load() != nil {
		o.until.Store(nil)
	}
}

// find reports whether some server is alive, and none is ready.
func (o *outage) find(ctx context.Context, servers []*pool.Server, pinger pool.Pinger) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.known() || time.Since(o.checked) < outageAfter {
		return o.known()
	}
	defer func() { o.checked = time.Now() }()
	passes := func(q detector.Question) bool {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		var passed atomic.Bool
		var pings sync.WaitGroup
		for i, s := range servers {
			pings.Go(func() {
				// Nearly always, the first is enough.
				if (i == 0 || sleep(ctx, detector.Quiet)) && s.Ask(ctx, pinger, q) == detector.None {
					passed.Store(true)
					cancel()
				}
			})
		}
		pings.Wait()
		return passed.Load()
	}
	if passes(detector.Ready) || !passes(detector.Live) || ctx.Err() != nil {
		return false
	}
	o.until.Store(new(time.Now().Add(detector.Routine)))
	return true
}

// runGuarded runs the race of a cached read that was rewritten. It reports false if that failed, or was given up, for an outage of etcd.
func (r *race) runGuarded() (outcome, bool) {
	outage := &r.balancer.outage
	find := func() bool { return outage.find(r.ctx, r.balancer.pool.Servers(), r.pinger(nil)) }
	var check func(gap time.Duration)
	check = func(gap time.Duration) {
		if r.over() {
			return
		}
		if find() {
			r.abandon()
		} else {
			time.AfterFunc(gap, func() { check(min(2*gap, detector.Routine)) })
		}
	}
	defer time.AfterFunc(outageAfter, func() { check(outageAfter) }).Stop()
	out := r.run()
	if out.resp == nil {
		return out, r.givenUp() || !outage.known()
	}
	return out, out.resp.StatusCode < http.StatusInternalServerError || !find()
}

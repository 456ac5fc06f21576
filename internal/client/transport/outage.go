package transport

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
)

// outageAfter is how long a cached read is overdue before a check that any server has etcd. Its hedge comes first.
const outageAfter = 500 * time.Millisecond

// outage finds out whether etcd is down for every server. Cached reads are then sent as the caller made them.
type outage struct {
	checks singleflight.Group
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
	if !o.known() {
		<-o.checks.DoChan("", func() (any, error) { o.check(ctx, servers, pinger); return nil, nil })
	}
	return o.known()
}

func (o *outage) check(ctx context.Context, servers []*pool.Server, pinger pool.Pinger) {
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
	if !passes(detector.Ready) && passes(detector.Live) {
		o.until.Store(new(time.Now().Add(detector.Routine)))
	}
}

// runGuarded runs the race of a cached read that was rewritten. It reports false if that failed, or was given up, for an outage of etcd.
func (r *race) runGuarded() (outcome, bool) {
	r.guarded.Store(true)
	out := r.run()
	if out.resp == nil {
		return out, !r.etcdDown.Load()
	}
	return out, out.resp.StatusCode < http.StatusInternalServerError || !r.findOutage()
}

func (r *race) findOutage() bool {
	return r.balancer.outage.find(r.ctx, r.balancer.pool.Servers(), r.pinger(nil))
}

// awaitOutage gives the race up if it finds one, after gaps that double.
func (r *race) awaitOutage(gap time.Duration) {
	time.AfterFunc(gap, func() {
		switch {
		case r.over():
		case r.findOutage():
			r.etcdDown.Store(true)
			r.abandon()
		default:
			r.awaitOutage(min(2*gap, detector.Routine))
		}
	})
}

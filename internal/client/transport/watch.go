package transport

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/client/watch"
	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// maxOpening is how many of a caller's watches are opened at once. Thousands that must move then
// reach a server no faster than it answers, and the caller's other requests queue behind no more than these.
const maxOpening = 32

// watchBody drives one watch machine, on the goroutine that reads it.
type watchBody struct {
	*call
	ctx    context.Context
	cancel context.CancelCauseFunc
	format wire.Format
	// machine is guarded by the balancer's lock.
	machine *watch.Machine
	// fetched brings the result of each fetch.
	fetched chan frame
	timer   *time.Timer

	// pending is the rest of an event, and gone the last that said that a server cannot resume.
	pending, gone []byte
	err           error
}

func (c *call) watch(plan session.Read) reply {
	w := &watchBody{call: c, fetched: make(chan frame, 1)}
	w.ctx, w.cancel = context.WithCancelCause(c.req.Context())
	w.machine = watch.New(time.Now(), &c.balancer.session, watch.Config{
		Request: &c.Request, Query: plan.Query(true), Servers: c, Random: random(), Table: strings.Contains(c.req.Header.Get("Accept"), "as=Table"),
	})
	x, r := w.open(retry.Policy{Rewritten: plan.Rewritten}, func(a *attempt, query url.Values) reply { return a.send(query) })
	x.close(true)
	if x.lostEtcd(r) {
		r.discard()
		w.cancel(nil)
		return c.watch(plan.AsAsked())
	}
	if r.code() == http.StatusTooManyRequests && r.source != apirequest.OwnLoad {
		c.balancer.locked(func(time.Time) { c.balancer.session.ForgetCaches(&c.Request) })
	}
	if r.code() == http.StatusOK {
		w.format = apirequest.FormatOf(r.resp.Header)
	}
	switch {
	case w.format != nil:
		w.adopt(r)
		r.resp.Body, r.resp.ContentLength = w, -1
	case r.attempt != nil:
		context.AfterFunc(r.attempt.ctx, func() { w.cancel(nil) })
	default:
		w.cancel(nil)
	}
	return r
}

// open waits for its place, and then asks for the rest of the watch.
func (w *watchBody) open(policy retry.Policy, try func(*attempt, url.Values) reply) (*exchange, reply) {
	waiting := w.ctx
	if policy.Goal == retry.Rebalance {
		// Its present leg is not read meanwhile, so it would rather try again later.
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(waiting, detector.Quiet)
		defer cancel()
	}
	defer w.balancer.opening.acquire(waiting, nil, detector.Quiet)()
	if policy.Goal == retry.Rebalance && waiting.Err() != nil {
		policy.Skip = func(session.Server) bool { return true }
	}
	var query url.Values
	w.balancer.locked(func(now time.Time) { query = w.machine.Query(now) })
	policy.Kind = session.KindOf(&w.Request, query)
	return w.run(w.ctx, policy, func(a *attempt) reply { return try(a, query) })
}

func (w *watchBody) adopt(r reply) {
	l := startLeg(w.ctx, r, w.format)
	w.balancer.locked(func(now time.Time) { w.machine.Opened(now, l) })
}

// await reports whether there is something in pending, and else leaves an error in err.
func (w *watchBody) await() bool {
	for len(w.pending) == 0 && w.err == nil {
		w.err = w.step()
	}
	return len(w.pending) > 0
}

// WriteTo writes each event whole, and needs no buffer while it waits.
func (w *watchBody) WriteTo(out io.Writer) (written int64, err error) {
	for err == nil && w.await() {
		var n int
		n, err = out.Write(w.pending)
		w.pending, written = nil, written+int64(n)
	}
	if err == nil && w.err != io.EOF { //nolint:errorlint // io.Copy compares it so.
		err = w.err
	}
	return written, err
}

func (w *watchBody) Read(p []byte) (int, error) {
	if !w.await() {
		return 0, w.err
	}
	n := copy(p, w.pending)
	w.pending = w.pending[n:]
	if len(w.pending) == 0 {
		// An empty slice would keep the event in memory until the next.
		w.pending = nil
	}
	return n, nil
}

func (w *watchBody) Close() error {
	w.cancel(http.ErrBodyReadAfterClose)
	return nil
}

// step does the machine's next action, and may leave an event in pending.
func (w *watchBody) step() error {
	if w.ctx.Err() != nil {
		w.timer = rearm(w.timer, time.Time{}, nil)
		return cmp.Or(w.req.Context().Err(), context.Cause(w.ctx))
	}
	var action watch.Action
	var l *leg
	w.balancer.locked(func(now time.Time) {
		action = w.machine.Step(now)
		l = w.machine.Leg().(*leg)
	})
	switch action.Verb {
	case watch.Wait:
		w.wait(l, action.WakeAt)
	case watch.Open:
		w.move(action)
	case watch.Release:
		w.balancer.Counters.WatchMoves.Add(1)
		action.Leg.(*leg).stop()
	case watch.Discard:
		action.Leg.(*leg).stop()
	case watch.CheckStopping:
		stopping := l.attempt.path.ask(w.ctx, w.pinger(nil), detector.Ready).Failed()
		w.balancer.locked(func(now time.Time) { w.machine.Stopping(now, stopping) })
	case watch.CheckConnection:
		go w.checkConnection(l.attempt)
	case watch.ReadRevision:
		go w.readRevision(l.attempt.path)
	case watch.WarmCaches:
		go func() {
			w.warm(w.ctx, action.Cold)
			w.tell(func(time.Time) { w.machine.Warmed() })
		}()
	case watch.FetchBookmark:
		go func() { w.fetched <- w.fetchBookmark(l.attempt.path, action.Query) }()
	case watch.Compare:
		go func() { w.fetched <- w.compare(l.attempt, w.pathTo(pooled(action.Server)), action.Query) }()
	case watch.End:
		w.end(l, action)
	}
	return nil
}

// tell gives the machine the result of something that was done in the background.
func (w *watchBody) tell(result func(now time.Time)) {
	w.balancer.locked(result)
	w.signal()
}

func (w *watchBody) wait(l *leg, until time.Time) {
	w.timer = rearm(w.timer, until, w.signal)
	select {
	case f := <-l.frames:
		w.receive(f)
	case f := <-w.fetched:
		w.balancer.locked(func(now time.Time) {
			if w.machine.Fetched(now, f.Event) {
				w.pending = f.data
			}
		})
	case <-w.wake:
	case <-w.ctx.Done():
	}
}

func (w *watchBody) receive(f frame) {
	if errors.Is(f.err, wire.ErrEventTooLarge) {
		w.cancel(f.err)
		return
	}
	w.balancer.locked(func(now time.Time) {
		switch {
		case f.err != nil:
			w.machine.Ended(f.ended)
		case w.machine.Receive(now, f.Event):
			w.pending = f.data
		case f.Type == "ERROR":
			w.gone = f.data
		}
	})
}

func (w *watchBody) move(action watch.Action) {
	var unauthorized atomic.Bool
	x, r := w.open(action.Policy, func(a *attempt, query url.Values) reply {
		if action.PingFirst && a.server.Health() >= balancer.Unhealthy && a.path.ask(a.ctx, w.pinger(nil), detector.Ready).Failed() {
			a.end()
			return reply{Ending: retry.Ending{Outcome: retry.Declined}, err: errServerDown}
		}
		r := a.send(query)
		unauthorized.CompareAndSwap(false, r.code() == http.StatusUnauthorized)
		return r
	})
	// After a break, that a server has begun to answer shows nothing yet.
	x.close(len(action.Policy.Breaks) == 0)
	if r.code() == http.StatusOK && apirequest.FormatOf(r.resp.Header) == w.format {
		w.adopt(r)
		return
	}
	r.discard()
	w.balancer.locked(func(now time.Time) { w.machine.NotOpened(now, unauthorized.Load()) })
}

func (w *watchBody) end(l *leg, action watch.Action) {
	if action.Cause != "" {
		w.balancer.options.Log.Info("Ending a watch", "resource", w.Resource, "server", l.attempt.server.Target().HostPort, "cause", action.Cause)
	}
	if action.Gone {
		w.pending = w.gone
	}
	w.cancel(io.EOF)
}

func (w *watchBody) checkConnection(a *attempt) {
	fault := a.path.ask(w.ctx, a.Pinger(), detector.Live)
	if fault == detector.Silent && w.ctx.Err() == nil {
		fault = a.path.ask(w.ctx, a.Pinger(), detector.Redial)
	}
	if fault.Answered() {
		w.tell(w.machine.Pinged)
	}
}

func (w *watchBody) readRevision(p *path) {
	asked := time.Now()
	etcd, err := w.revision(w.ctx, p)
	w.tell(func(now time.Time) {
		w.machine.ReadRevision(now, watch.Revision{Server: p.server, Asked: asked, Etcd: etcd, Final: errors.Is(err, errFinal)})
	})
}

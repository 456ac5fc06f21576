package transport

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/detector"
)

// shortWatch is how long a watch with no event must last, or a reflector relists.
const shortWatch = time.Second + 50*time.Millisecond

// watchBody is one watch as the caller sees it, spliced from legs on different
// servers. It passes on whole events only and follows their version, so a new
// leg can start exactly where the last one stopped. When that is not possible
// it ends with a clean EOF, after which a reflector resumes without a relist.
//
// Everything but Close and the wake channel belongs to the reading goroutine.
type watchBody struct {
	*call
	ctx    context.Context
	cancel context.CancelCauseFunc
	guard  guard
	format wire.Format
	opened time.Time
	cursor cursor

	leg     *leg
	pending []byte
	err     error
	// delivered is when the caller was last given an event, or zero.
	delivered time.Time

	// wake signals that the pool has changed.
	wake chan struct{}
	mover

	// aheadDue fires when the watch may be ahead of etcd, and compared tells.
	aheadDue   <-chan time.Time
	compared   <-chan comparison
	aheadPause time.Duration
	// sparesDue fires when the other servers' caches need a look, and spared gives the version that they need. aimed is the last such.
	sparesDue <-chan time.Time
	spared    <-chan uint64
	aimed     uint64
}

func (c *call) watch() outcome { return c.watchWith(c.guard()) }

func (c *call) watchWith(guard guard) outcome {
	// What steers the opening must not steer the moves.
	opening, later := *c, *c
	opening.stream = rand.Uint64() | 1 //nolint:gosec // Spreads load; guards nothing.
	later.stream, later.prefer, later.only = opening.stream, nil, nil
	w := &watchBody{call: &later, guard: guard, wake: make(chan struct{}, 1)}
	w.cursor = newCursor(c.query, guard.query(true))
	w.ctx, w.cancel = context.WithCancelCause(c.req.Context())
	r := w.newRace(w.cursor.query(), nil)
	r.call = &opening
	var out outcome
	if !guard.cached {
		out = r.run()
	} else if guarded, done := r.runGuarded(); done {
		out = guarded
	} else {
		w.cancel(nil)
		return c.watchWith(guard.unguarded())
	}
	resp := out.resp
	if resp == nil || resp.StatusCode >= http.StatusBadRequest {
		if w.cancel(nil); resp != nil && resp.StatusCode == http.StatusTooManyRequests && out.source != ownLoad {
			w.forgetCaches()
		}
		return out
	}
	if w.format = formatOf(resp); w.format == nil || resp.StatusCode != http.StatusOK {
		resp.Body = out.attempt.streamBody(resp.Body)
		context.AfterFunc(out.attempt.ctx, func() { w.cancel(nil) })
		return out
	}
	w.opened = time.Now()
	if w.adopt(w.startLeg(out)); w.custom() && w.listable() {
		w.checkSpares()
	}
	resp.Body, resp.ContentLength = w, -1
	return out
}

func (w *watchBody) Read(p []byte) (int, error) {
	for len(w.pending) == 0 && w.err == nil {
		if w.err = w.step(); w.err != nil {
			w.leg.stop()
		}
	}
	if len(w.pending) == 0 {
		return 0, w.err
	}
	n := copy(p, w.pending)
	if w.pending = w.pending[n:]; len(w.pending) == 0 {
		// An empty slice would keep the event in memory until the next.
		w.pending = nil
	}
	return n, nil
}

func (w *watchBody) Close() error {
	w.cancel(http.ErrBodyReadAfterClose)
	return nil
}

// step waits for one thing to happen, and may leave an event in pending.
func (w *watchBody) step() error {
	if f := w.leg.peeked; f != nil {
		w.leg.peeked = nil
		return w.receive(*f)
	}
	select {
	case f := <-w.leg.frames:
		return w.receive(f)
	case <-w.wake:
		w.plan()
	case <-w.due:
		if !w.act() {
			return w.end()
		}
	case <-w.checkDue:
		w.checkConnection()
	case result := <-w.checked:
		w.leaveUnchecked(result.Val.(detector.Fault))
	case b := <-w.bookmarks:
		w.advance(b)
	case <-w.aheadDue:
		w.compareWithEtcd()
	case c := <-w.compared:
		if w.ahead(c) {
			return w.end()
		}
	case <-w.sparesDue:
		w.checkSpares()
	case version := <-w.spared:
		w.passSpares(version)
	case <-w.ctx.Done():
		return w.cancelled()
	}
	return nil
}

func (w *watchBody) receive(f frame) error {
	first := !w.leg.started
	w.leg.started = true
	switch {
	case w.ctx.Err() != nil:
		return w.cancelled()
	case errors.Is(f.err, wire.ErrEventTooLarge):
		return f.err
	case errors.Is(f.err, io.EOF) && (!w.delivered.IsZero() || time.Since(w.opened) > shortWatch || w.cursor.expired()) && !w.shutOut():
		// The server ended the watch on purpose.
		return io.EOF
	case f.err != nil:
		if w.replace() {
			return nil
		}
		return w.end()
	case first && f.cannotResume():
		w.refusedBy = append(w.refusedBy, w.leg.attempt.server)
		if w.replace() {
			return nil
		}
		w.forgetCaches()
		// The leg has been stopped, so nothing more will come from it.
		w.deliver(f)
		return io.EOF
	}
	w.deliver(f)
	if first && f.Type == "BOOKMARK" && w.delivered.IsZero() && strings.Contains(w.req.Header.Get("Accept"), "as=Table") {
		// A table's columns come only with a leg's first event, and that has been dropped.
		server := w.leg.attempt.server
		if moved, _ := w.move(func(s *pool.Server) bool { return s != server }); !moved && !w.replace() {
			return w.end()
		}
	}
	return nil
}

// shutOut reports whether a leg that ended cleanly did so because its server is stopping.
// A caller that set a timeout expects its watches to end. One that set none, such as kubectl, would exit.
func (w *watchBody) shutOut() bool {
	server := w.leg.attempt.server
	return w.cursor.deadline.IsZero() && w.balancer.pool.Len() > 1 &&
		(server.Action() != pool.Keep || server.Ask(w.ctx, w.pinger(nil), detector.Ready) != detector.None)
}

func (w *watchBody) deliver(f frame) {
	if f.Type != "ERROR" {
		if f.Type != "BOOKMARK" || !w.cursor.resumable() {
			w.guard.sawEvent(f.Version)
		}
		if stuck := !w.cursor.resumable(); w.cursor.advance(f.Event) {
			if stuck && w.due != nil && w.planned >= pool.Leave {
				w.due = time.After(0)
			}
			w.noteReached(w.leg.attempt.server, number(f.Version))
			w.refusedBy, w.breaks = nil, 0
		}
	}
	if f.Type != "BOOKMARK" || w.cursor.wantsBookmarks {
		w.pending, w.delivered = f.data, time.Now()
	}
}

// end ends the watch in the way that makes a reflector resume.
func (w *watchBody) end() error {
	w.leg.stop()
	if w.cursor.deadline.IsZero() && w.ctx.Err() == nil {
		w.balancer.options.Log.Info("Ending a watch", "cause", "it cannot be moved from "+w.leg.attempt.server.Target().HostPort)
	}
	if w.delivered.IsZero() {
		sleep(w.ctx, shortWatch-time.Since(w.opened))
	}
	if w.ctx.Err() != nil {
		return w.cancelled()
	}
	return io.EOF
}

func (w *watchBody) cancelled() error {
	if err := w.req.Context().Err(); err != nil {
		return err
	}
	return context.Cause(w.ctx)
}

func (w *watchBody) signal(pool.Action) {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

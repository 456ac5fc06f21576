package transport

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// Moves that can wait are spread over these times, so that a fleet does not move at once.
	leaveSpread     = 2 * time.Second
	rebalanceSpread = 20 * time.Second
	// settle is how long a new leg has to say that it cannot resume, before the old one is let go.
	settle = 250 * time.Millisecond
	// openTimeout bounds a move, during which the caller gets no events.
	openTimeout = 3 * time.Second
	// maxBreaks is how many legs may break with no event between them.
	maxBreaks = 8
	// bookmarkSeconds is the timeout of a watch that is opened for the bookmark
	// which a server sends two seconds before the end.
	bookmarkSeconds = "4"
	// firstBookmark is how soon a server sends one unasked, with some slack.
	firstBookmark = 70 * time.Second
)

// moveRetries gives the waits after moves that fail.
var moveRetries = wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Steps: 9, Cap: time.Minute}

// mover decides when and where a watch moves.
type mover struct {
	// due fires when a planned move should happen. It is nil if none is planned.
	due <-chan time.Time
	// planned is the action that the move was planned for.
	planned pool.Action
	retries wait.Backoff
	breaks  int
	// refusedBy lists the servers that cannot resume from the cursor.
	refusedBy []*pool.Server
	// bookmarks is not nil while a newer version is being fetched.
	bookmarks chan bookmark
	// checkDue fires when the connection may need a check, and checked gives its result.
	checkDue <-chan time.Time
	checked  <-chan singleflight.Result
}

// bookmark is a later version for a watch that had no event since from.
type bookmark struct {
	from  string
	frame frame
}

func (w *watchBody) adopt(l *leg) {
	if w.leg != nil {
		w.leg.stop()
		w.balancer.Counters.WatchMoves.Add(1)
	}
	w.leg, w.due, w.checked, w.checkDue = l, nil, nil, time.After(quietConnection)
	w.suspectRestore()
	w.plan()
}

// plan sets the time of the next move, from where the watch is and should be.
func (w *watchBody) plan() {
	server := w.leg.attempt.server
	action := server.Action()
	var spread time.Duration
	switch home := w.pick(nil); {
	case home == server || home == nil || action == pool.Keep && home.Health() >= balancer.Unhealthy:
		w.due = nil
		return
	case w.due != nil && action <= w.planned:
		return
	case action == pool.Keep:
		spread = rebalanceSpread
	case action == pool.Leave:
		spread = leaveSpread
	}
	w.planned, w.retries = action, moveRetries
	w.due = time.After(rand.N(spread + 1)) //nolint:gosec // Spreads load; guards nothing.
}

// act makes a planned move while the old leg still stands. It returns false if
// the watch must end instead.
func (w *watchBody) act() bool {
	w.due = nil
	from, home := w.leg.attempt.server, w.pick(nil)
	if home == from || home == nil {
		return true
	}
	action := from.Action()
	if w.cursor.resumable() || action >= pool.MoveReads && w.cursor.restartable() {
		moved, unauthorized := w.move(func(s *pool.Server) bool {
			if action == pool.Keep {
				return s != home
			}
			return s == from || s.Health() > max(home.Health(), balancer.Standby) || action == pool.Leave && s.Health() > home.Health()
		})
		if moved {
			return true
		}
		if unauthorized && action != pool.Keep {
			// The token has expired, and only client-go can get another.
			return false
		}
	} else if action != pool.Keep && w.retries != moveRetries && time.Since(w.delivered) > shortWatch && !w.awaitsBookmark(action) {
		// The initial events have stopped coming, with no version to resume from.
		return false
	}
	// A watch that may be stale is worse than a relist. One on a server that is
	// only suspect, or is shutting down, still gets its events.
	if action >= pool.FailWrites {
		return false
	}
	if len(w.refusedBy) > 0 && w.bookmarks == nil && w.cursor.resumable() {
		w.fetchBookmark(from)
	}
	w.planned, w.due = action, time.After(w.retries.Step())
	return true
}

// awaitsBookmark reports whether a watch that must leave, and has no version yet, can stay until its server sends one.
func (w *watchBody) awaitsBookmark(action pool.Action) bool {
	return action == pool.Leave && !w.cursor.streamedList && time.Since(w.opened) < firstBookmark
}

// checkConnection pings for the watch's own connection, if that has brought nothing for long.
// The detector judges the server, which may be answering on another.
func (w *watchBody) checkConnection() {
	a := w.leg.attempt
	if w.leg.conn == nil {
		return
	}
	in := a.via.checkIn(w.leg.conn)
	if in == 0 && w.balancer.pool.Len() > 1 && a.server.Health() < balancer.Unhealthy {
		w.checked = a.via.check(w.ctx, w.leg.conn, a.Pinger())
	}
	w.checkDue = time.After(cmp.Or(in, quietConnection))
}

// leaveUnchecked opens the watch again if the ping was answered on another connection, as after a GOAWAY.
func (w *watchBody) leaveUnchecked(result detector.Fault) {
	w.checked = nil
	if a := w.leg.attempt; result.Answered() && a.via.checkIn(w.leg.conn) == 0 && w.cursor.resumable() {
		w.move(func(s *pool.Server) bool { return s != a.server })
	}
}

// replace finds another leg for one that has ended, and reports whether it did.
func (w *watchBody) replace() bool {
	w.leg.stop()
	if w.breaks++; w.breaks > maxBreaks || w.cursor.expired() || !w.cursor.resumable() && !w.cursor.restartable() {
		return false
	}
	// With a refusal in hand, a relist is better than waiting on a bad server.
	moved, _ := w.move(func(s *pool.Server) bool { return len(w.refusedBy) > 0 && s.Health() >= balancer.Unhealthy })
	return moved || len(w.refusedBy) > 0 && w.moveToRecovered()
}

// moveToRecovered tries the servers that have not refused the watch and pass a
// ping now. A verdict outlasts its fault, and must not be the cause of a relist.
func (w *watchBody) moveToRecovered() bool {
	var asked []*pool.Server
	pinger := w.pinger(nil)
	for {
		s := w.pick(func(s *pool.Server) bool { return slices.Contains(asked, s) || slices.Contains(w.refusedBy, s) })
		if s == nil {
			return false
		}
		asked = append(asked, s)
		if s.Ask(w.ctx, pinger, detector.Ready) != detector.None {
			continue
		}
		if moved, _ := w.move(func(other *pool.Server) bool { return other != s }); moved {
			return true
		}
	}
}

// move opens a new leg on a server that skip does not report and that can
// resume the watch. No event is delivered meanwhile, so the cursor stands still.
func (w *watchBody) move(skip func(*pool.Server) bool) (moved, unauthorized bool) {
	// opined lists the servers that lack the resource, or do not know the caller or its rights.
	var opined []*pool.Server
	for {
		refused := slices.Concat(w.refusedBy, opined)
		out := w.openWithin(w.cursor.query(), func(s *pool.Server) bool { return skip(s) || slices.Contains(refused, s) })
		if out.source == ownCaches {
			opined, unauthorized = append(opined, out.attempt.server), unauthorized || stoppedAt(out) == authentication
			continue
		}
		l := w.legOf(out)
		if l == nil {
			return false, unauthorized
		}
		select {
		case f := <-l.frames:
			l.peeked = &f
		case <-time.After(settle):
		case <-w.ctx.Done():
		}
		if l.peeked == nil || !l.peeked.cannotResume() {
			w.adopt(l)
			return true, false
		}
		l.stop()
		w.refusedBy = append(w.refusedBy, l.attempt.server)
	}
}

// legOf starts a leg, or returns nil if the response cannot continue the watch.
func (w *watchBody) legOf(out outcome) *leg {
	if out.resp == nil {
		return nil
	}
	if out.resp.StatusCode != http.StatusOK || formatOf(out.resp) != w.format {
		out.attempt.end()
		out.resp.Body.Close()
		return nil
	}
	return w.startLeg(out)
}

// openWithin is open with a limit on the wait for headers.
func (w *watchBody) openWithin(query url.Values, skip func(*pool.Server) bool) outcome {
	r := w.newRace(query, skip)
	// A leg that still brings events must not be held up for long.
	r.optional = w.leg.attempt.ctx.Err() == nil && w.leg.attempt.server.Action() < pool.MoveReads
	timer := time.AfterFunc(openTimeout, r.abandon)
	defer timer.Stop()
	return r.run()
}

// fetchBookmark asks the watch's server, in the background, for a newer version
// to resume from. A server that started after a quiet watch's last event cannot
// resume it, and regular bookmarks come only once a minute.
func (w *watchBody) fetchBookmark(server *pool.Server) {
	result := make(chan bookmark, 1)
	w.bookmarks = result
	from, query := w.cursor.version, w.cursor.query()
	query.Set("timeoutSeconds", bookmarkSeconds)
	go func() {
		b := bookmark{from: from}
		defer func() { result <- b }()
		if w.listable() {
			_, _ = w.revision(w.ctx, server) // If it fails, the bookmark is only older.
		}
		ctx, cancel := context.WithTimeout(w.ctx, 2*openTimeout)
		defer cancel()
		// Not by a pick, which would never give a server that has been withdrawn.
		a := w.newAttempt(ctx, server)
		a.begin(openTimeout, func(pool.Action) {})
		out := a.open(query)
		out.attempt = a
		if l := w.legOf(out); l != nil {
			defer l.stop()
			select {
			case b.frame = <-l.frames:
			case <-ctx.Done():
			}
		}
	}()
}

// advance takes a fetched bookmark, if the watch is still where it was fetched from.
func (w *watchBody) advance(b bookmark) {
	w.bookmarks = nil
	if b.frame.Type != "BOOKMARK" || b.from != w.cursor.version || b.frame.Version == b.from {
		return
	}
	w.deliver(b.frame)
	if w.due != nil {
		w.due = time.After(0)
	}
}

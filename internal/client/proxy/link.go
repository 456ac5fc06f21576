package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
)

const (
	// leaveSpread is the time over which a draining server's connections are closed.
	leaveSpread = 10 * time.Second
	// lull is the least time without traffic before a connection is closed.
	lull = 100 * time.Millisecond
	// lullTimeout is how long a connection that is moved by choice has to come to one. An apiserver gives a write 34 s.
	lullTimeout = 40 * time.Second
	// maxControl is the size of a TLS 1.3 record with two of HTTP/2's WINDOW_UPDATEs. A PING is smaller.
	maxControl = 48
)

// link is one client connection and its upstream. It is the server's user in the pool.
type link struct {
	proxy            *Proxy
	server           *pool.Server
	client, upstream halfCloser
	stream           uint64
	// active is when bytes last passed, in Unix nanoseconds. Those sent to a failed server do not count.
	active atomic.Int64
	// asked and answered are when the client and the server last sent more than maxControl bytes at once.
	asked, answered atomic.Int64
	// directions counts those that are still open.
	directions atomic.Int32

	mu sync.Mutex
	// abort is set while the link is being opened.
	abort context.CancelFunc
	// timer closes the link for the reason in planned.
	timer   *time.Timer
	planned cut
	closed  bool
	// finish is called once both directions have ended.
	finish func()
}

func (l *link) start(ctx context.Context, done func()) {
	stop := context.AfterFunc(ctx, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.planLocked(stopped, lull, stopTimeout)
	})
	l.finish = func() {
		stop()
		l.close()
		l.server.End(l)
		done()
	}
	l.directions.Store(2)
	go l.pump(l.client, l.upstream)
	go l.pump(l.upstream, l.client)
	l.Reconsider(l.server.Action())
}

// pump copies one direction. An EOF is passed on as a half-close, and an error ends both.
func (l *link) pump(to, from halfCloser) {
	spoke := &l.asked
	if from == l.upstream {
		spoke = &l.answered
	}
	err := copyBytes(to, from, func(bytes int) {
		now := time.Now().UnixNano()
		if bytes > maxControl {
			spoke.Store(now)
		}
		if from == l.upstream || l.server.Action() < detector.MoveReads {
			l.active.Store(now)
		}
		if from == l.upstream {
			l.server.Heard()
		}
	})
	if !errors.Is(err, io.EOF) || to.CloseWrite() != nil {
		l.abandon()
	}
	if l.directions.Add(-1) == 0 {
		l.finish()
	}
}

// abandon drops what the server has not yet received. After a mere close the kernel would go on sending
// that, and a machine that wakes from a pause would apply an old write on top of the client's later ones.
func (l *link) abandon() {
	reset(l.upstream)
	l.close()
}

func (l *link) close() {
	l.mu.Lock()
	l.closed = true
	l.cancelLocked()
	l.mu.Unlock()
	l.client.Close()
	l.upstream.Close()
}

func (l *link) cancelLocked() {
	if l.timer != nil {
		l.timer.Stop()
		l.timer = nil
	}
}

// Reconsider implements pool.User. Closing is the only way to move a
// connection: the client then dials again, and gets the best server.
func (l *link) Reconsider(action detector.Action) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.abort != nil && action >= detector.MoveReads:
		l.abort()
	case l.abort != nil || l.planned == stopped:
	case action >= detector.MoveReads:
		// Closing cannot be taken back, so a server that answers just after the verdict keeps its connections.
		l.planLocked(serverFailed, lull, lull)
	case action == detector.Leave:
		l.planLocked(serverLeft, rand.N(leaveSpread), lullTimeout) //nolint:gosec // Spreads load; guards nothing.
	case l.proxy.Rebalance > 0 && l.proxy.Pool.Pick(pool.Choice{Stream: l.stream}) != l.server:
		l.planLocked(rebalanced, rand.N(l.proxy.Rebalance), lullTimeout) //nolint:gosec // As above.
	default:
		l.cancelLocked()
	}
}

// untilLull returns how long to wait before looking again, or no more than zero at a lull.
//
// It sees only sizes and times, so an idle exec looks like an idle watch, which is why rebalancing is off by default.
// It can also miss a write that shares its connection with other traffic, or that starts at the moment of closing.
func (l *link) untilLull(why cut, deadline time.Time) time.Duration {
	wait, asked := lull-time.Since(time.Unix(0, l.active.Load())), l.asked.Load()
	switch {
	case why == serverFailed:
		return wait
	case asked > l.answered.Load():
		return lull
	default:
		// What looked like the answer may have been a watch's event. So the last request must also be a quarter
		// as old as the time that is left. As that shrinks, it finds the client's longest pause, and the end of it.
		return max(wait, min(lull, time.Until(deadline)/4-time.Since(time.Unix(0, asked))))
	}
}

// planLocked closes the link at the first lull after the delay, and waits for one no longer than the timeout.
func (l *link) planLocked(why cut, delay, timeout time.Duration) {
	if l.closed || l.timer != nil && why == l.planned {
		return
	}
	l.cancelLocked()
	deadline := time.Now().Add(delay + timeout)
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		l.mu.Lock()
		current := l.timer == timer
		wait := min(l.untilLull(why, deadline), time.Until(deadline))
		if current && wait > 0 {
			timer.Reset(wait)
		}
		l.mu.Unlock()
		if current && wait <= 0 {
			l.proxy.counters.cut[why].Add(1)
			if why == serverFailed {
				l.proxy.cutting(fmt.Errorf("apiserver %s has failed", l.server.Target().HostPort))
			}
			l.abandon()
		}
	})
	l.timer, l.planned = timer, why
}

package transport

import (
	"sync"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
)

// watchdog calls functions whose time has come. It stands in for a timer for
// each request, since setting one wakes a thread, which is a large part of what
// balancing would cost. Its one timer is set only when it would otherwise be
// late, and nearly all alarms are stopped long before then.
type watchdog struct {
	mu     sync.Mutex
	alarms map[*alarm]struct{}
	timer  *time.Timer
	// next is when the timer fires, or zero.
	next time.Time
}

type alarm struct {
	due     time.Time
	call    func()
	excuses pool.Excuses
	stopped bool
}

// set arranges for call to run on a goroutine of its own, unless stop comes first.
func (w *watchdog) set(due time.Time, call func()) *alarm {
	a := &alarm{due: due, call: call}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.alarms == nil {
		w.alarms, w.timer = map[*alarm]struct{}{}, time.AfterFunc(time.Hour, w.fire)
	}
	w.alarms[a] = struct{}{}
	w.coverLocked(due)
	return a
}

func (w *watchdog) stop(a *alarm) {
	w.mu.Lock()
	defer w.mu.Unlock()
	a.stopped = true
	delete(w.alarms, a)
}

func (w *watchdog) coverLocked(due time.Time) {
	if w.next.IsZero() || due.Before(w.next) {
		w.next = due
		w.timer.Reset(time.Until(due))
	}
}

func (w *watchdog) fire() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.next = time.Time{}
	now := time.Now()
	for a := range w.alarms {
		if a.due.After(now) {
			w.coverLocked(a.due)
		} else {
			delete(w.alarms, a)
			go w.ring(a)
		}
	}
}

// ring makes the alarm's call, or puts it off if this process is the one that is late.
func (w *watchdog) ring(a *alarm) {
	again := a.excuses.Again(a.due)
	w.mu.Lock()
	stopped := a.stopped
	if !stopped && again > 0 {
		a.due = time.Now().Add(again)
		w.alarms[a] = struct{}{}
		w.coverLocked(a.due)
	}
	w.mu.Unlock()
	if !stopped && again == 0 {
		a.call()
	}
}

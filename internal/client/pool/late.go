package pool

import (
	"runtime"
	"time"
)

// A process that is paused, throttled or short of CPU finds every server late, while
// their answers wait in its own sockets. Such a wait is no evidence, and starts again.

const (
	// lateTimer is how late a timer must be to show that this process was the slow one.
	lateTimer = 50 * time.Millisecond
	// maxExcuses is how often one wait starts again, so that a process that is always busy still fails over.
	maxExcuses = 4
)

// Excuses counts how often one wait has started again. The zero value is ready.
type Excuses uint8

// Again is called when a timer that was set for due has fired. It returns how
// much longer to wait, which is zero unless this process was late.
func (e *Excuses) Again(due time.Time) time.Duration {
	// A timer's goroutine jumps the queue in which the answers wait.
	runtime.Gosched()
	if time.Since(due) < lateTimer || *e >= maxExcuses {
		return 0
	}
	*e++
	return minPatience
}

// await waits for a result through one whole period in which this process ran.
func await[T pingResult | struct{}](results <-chan T, period time.Duration) (result T, came bool) {
	var excuses Excuses
	for period > 0 {
		due := time.Now().Add(period)
		select {
		case result = <-results:
			return result, true
		case <-time.After(period):
		}
		period = excuses.Again(due)
	}
	select {
	case result = <-results:
		return result, true
	default:
		return result, false
	}
}

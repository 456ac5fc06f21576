package transport

import (
	"context"
	"sync"
	"time"
)

// semaphore has as many places as its capacity, and gives them out in the order that they were asked for.
type semaphore chan struct{}

// acquire waits for a place, and keeps it until release is called or its time is up. So a holder that is stuck slows the
// others down, and never stops them. If ctx ends or giveUp is closed first, it returns without one. release may be called again.
func (s semaphore) acquire(ctx context.Context, giveUp <-chan struct{}, longest time.Duration) (release func()) {
	select {
	case s <- struct{}{}:
	case <-giveUp:
		return func() {}
	case <-ctx.Done():
		return func() {}
	}
	free := sync.OnceFunc(func() { <-s })
	timer := time.AfterFunc(longest, free)
	return func() {
		timer.Stop()
		free()
	}
}

package transport

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// An extra request costs budgetCost tokens and each call earns one, so a
	// cluster in trouble gets at most 4% more requests, after a small burst.
	budgetCost  = 25
	budgetBurst = 4 * budgetCost
)

// budget pays for extra requests that no verdict on a server justifies.
type budget struct{ tokens atomic.Int64 }

func (b *budget) earn() { b.add(1) }

// refund returns the cost of an extra request that helped, since it showed
// that one server was in trouble and not all.
func (b *budget) refund() { b.add(budgetCost) }

func (b *budget) spend() bool { return b.add(-budgetCost) }

func (b *budget) add(n int64) bool {
	for {
		old := b.tokens.Load()
		next := min(old+n, budgetBurst)
		if next < 0 {
			return false
		}
		if next == old || b.tokens.CompareAndSwap(old, next) {
			return true
		}
	}
}

const (
	// A request is overdue after overdueFactor times the usual for its kind,
	// and never sooner than minOverdue.
	overdueFactor = 3
	minOverdue    = 100 * time.Millisecond
	// firstOverdue applies to a kind that has not been seen.
	firstOverdue = 200 * time.Millisecond
	// compareEvery is how often a GET that is always slow is hedged early. A
	// client that started on a slow server could not learn of it otherwise.
	compareEvery = 15 * time.Second
	// maxKinds bounds the table, which is emptied when full.
	maxKinds = 1024
)

// kind groups requests that should take about as long as each other.
type kind struct {
	class class
	fresh bool
	// name is the resource, or for a list its path and selectors.
	name string
}

func (c *call) kind(fresh bool) kind {
	k := kind{class: c.class, fresh: fresh, name: c.resource}
	if c.class == classList {
		k.name = c.path + "?" + c.query.Get("labelSelector") + "&" + c.query.Get("fieldSelector") + "&" + c.query.Get("limit")
	}
	return k
}

// usualTimes remembers how long each kind of request takes, on any server.
type usualTimes struct {
	mu       sync.Mutex
	times    map[kind]time.Duration
	compared time.Time
}

// overdue returns when a request of the kind is far slower than usual.
func (u *usualTimes) overdue(k kind) (after time.Duration, known bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	usual, known := u.times[k]
	if !known {
		return firstOverdue, false
	}
	if k.class == classGet && usual > minOverdue && time.Since(u.compared) > compareEvery {
		u.compared = time.Now()
		return minOverdue / 2, true
	}
	return max(overdueFactor*usual, minOverdue), true
}

// observe follows a rise quickly, so that hedges stop when all servers slow
// down. It forgets the past when a hedge has shown that it need not be so.
func (u *usualTimes) observe(k kind, took time.Duration, outran bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	usual, known := u.times[k]
	switch {
	case !known && (u.times == nil || len(u.times) >= maxKinds):
		u.times = map[kind]time.Duration{k: took}
	case !known || outran:
		u.times[k] = took
	case took > usual:
		u.times[k] = usual + (took-usual)/4
	default:
		u.times[k] = usual - (usual-took)/4
	}
}

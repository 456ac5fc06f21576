package transport

import (
	"sync"
	"time"

	"k8s.io/utils/lru"

	"github.com/apilb/apilb/internal/detector"
)

const (
	// A request is overdue after two round trips, in which TCP mends most losses, and
	// overdueFactor times the usual work for its kind. The latter is never less than minOverdue.
	overdueFactor = 3
	minOverdue    = 100 * time.Millisecond
	// firstOverdue applies to a kind that has not been seen.
	firstOverdue = 200 * time.Millisecond
	// compareEvery is how often a GET that is always slow is hedged early. A
	// client that started on a slow server could not learn of it otherwise.
	compareEvery = 15 * time.Second
	maxKinds     = 1024
)

// kind groups requests that should take about as long as each other.
type kind struct {
	class  class
	stored bool
	// name is the resource, or for a list its path and selectors.
	name string
}

func (c *call) kind(stored bool) kind {
	k := kind{class: c.class, stored: stored, name: c.resource}
	if c.class == classList {
		k.name = c.path + "?" + c.query.Get("labelSelector") + "&" + c.query.Get("fieldSelector") + "&" + c.query.Get("limit")
	}
	return k
}

// usualTimes remembers how long servers work on each kind of request, beyond their round trip.
type usualTimes struct {
	mu       sync.Mutex
	times    *lru.Cache // of *detector.Median, by kind
	compared time.Time
}

// overdue returns when a request of the kind is far slower than usual. rtt is zero if it is unknown.
func (u *usualTimes) overdue(k kind, rtt time.Duration) (after time.Duration, known bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	found, known := u.times.Get(k)
	if !known {
		return 2*rtt + firstOverdue, false
	}
	usual := found.(*detector.Median).Value()
	if k.class == classGet && usual > minOverdue && rtt != 0 && time.Since(u.compared) > compareEvery {
		u.compared = time.Now()
		return 2*rtt + minOverdue/2, true
	}
	return 2*rtt + max(overdueFactor*usual, minOverdue), true
}

// hedged puts off the next early hedge, since this one compares the servers too.
func (u *usualTimes) hedged() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.compared = time.Now()
}

// observe adds a time. It forgets the past when a hedge has shown that it need not be so.
func (u *usualTimes) observe(k kind, took, rtt time.Duration, hedgeWon bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	found, known := u.times.Get(k)
	if !known || hedgeWon {
		found = &detector.Median{}
		u.times.Add(k, found)
	}
	found.(*detector.Median).Add(max(took-rtt, 0))
}

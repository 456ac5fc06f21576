// Package budget pays for hedges and repeats that no verdict on a server justifies.
package budget

import "sync/atomic"

const (
	// An extra request costs what this many calls earn, so a cluster in trouble
	// gets at most 4% more requests, after a burst.
	cost  = 25
	burst = 4
)

// Budget is safe for concurrent use. The zero value is full.
type Budget struct{ owed atomic.Int64 }

// Earn counts a call.
func (b *Budget) Earn() { b.owe(-1) }

// Spend reports whether an extra request may be sent, and pays for it if so.
func (b *Budget) Spend() bool { return b.owe(cost) }

// Refund returns the cost of n extra requests that helped, since they showed that not all servers are in trouble.
func (b *Budget) Refund(n int) { b.owe(-cost * int64(n)) }

func (b *Budget) owe(n int64) bool {
	for {
		old := b.owed.Load()
		next := max(old+n, 0)
		if next > burst*cost {
			return false
		}
		if next == old || b.owed.CompareAndSwap(old, next) {
			return true
		}
	}
}

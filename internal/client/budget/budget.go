// Package budget pays for hedges and repeats that no verdict on a server justifies.
package budget

const (
	// An extra request costs what this many calls earn, so a cluster in trouble
	// gets at most 4% more requests, after a burst.
	cost  = 25
	burst = 4
)

// Budget is not safe for concurrent use. The zero value is full.
type Budget struct{ owed, open int }

// Earn counts a call.
func (b *Budget) Earn() { b.owed = max(b.owed-1, 0) }

// Spend reports whether an extra request may be sent, and pays for it if so. It must be settled in the end.
func (b *Budget) Spend() bool {
	if b.owed+cost > burst*cost {
		return false
	}
	b.owed += cost
	b.open++
	return true
}

// Settle ends n extra requests. Those that helped are refunded, since they showed that not all servers are in trouble.
func (b *Budget) Settle(n int, helped bool) {
	b.open -= n
	if helped {
		b.owed = max(b.owed-n*cost, 0)
	}
}

// Pending reports whether a refund may yet come.
func (b *Budget) Pending() bool { return b.open > 0 }

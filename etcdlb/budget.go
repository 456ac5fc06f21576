package etcdlb

import (
	"sync"

	"github.com/apilb/apilb/internal/client/budget"
)

// hedgeBudget is safe for concurrent use.
type hedgeBudget struct {
	mu     sync.Mutex
	budget budget.Budget
}

func (b *hedgeBudget) spend() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.budget.Spend()
}

func (b *hedgeBudget) endRead(paid, refund bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.budget.Earn()
	if paid {
		b.budget.Settle(1, refund)
	}
}

package transport

import (
	"sync"
	"sync/atomic"

	"github.com/apilb/apilb/internal/client/pool"
)

// runs tells one run of a server's process from the next. It is one balancer's own: where
// several share a pool, one's new connection says nothing of the process behind another's.
type runs struct {
	// replaced holds an *atomic.Uint64 for each *pool.Server.
	replaced sync.Map
}

// of changes whenever the server may have restarted.
func (r *runs) of(s *pool.Server) uint64 {
	if count, known := r.replaced.Load(s); known {
		return s.Epoch() + count.(*atomic.Uint64).Load()
	}
	return s.Epoch()
}

// reconnected records a connection that has taken the place of another.
func (r *runs) reconnected(s *pool.Server) {
	count, known := r.replaced.LoadOrStore(s, new(atomic.Uint64))
	if count.(*atomic.Uint64).Add(1); known {
		return
	}
	for other := range r.replaced.Range {
		if other.(*pool.Server).Forgotten() {
			r.replaced.Delete(other)
		}
	}
}

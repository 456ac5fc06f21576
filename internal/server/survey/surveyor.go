package survey

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/apilb/apilb/internal/server/health"
)

const interval = 5 * time.Second

// Surveyor keeps a recent survey of a changing set of servers. It is safe for concurrent use.
type Surveyor struct {
	direct *health.Direct
	wake   chan struct{}

	mu        sync.Mutex
	addresses []string
	latest    Survey
}

// NewSurveyor returns a surveyor with no servers.
func NewSurveyor(direct *health.Direct) *Surveyor {
	return &Surveyor{direct: direct, wake: make(chan struct{}, 1)}
}

// Set names the servers to ask. If they have changed, they are asked at once. It does not wait.
func (s *Surveyor) Set(addresses []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Equal(addresses, s.addresses) {
		return
	}
	s.addresses = addresses
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// Latest returns the last survey that was finished.
func (s *Surveyor) Latest() Survey {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.latest
}

// Run takes surveys until ctx ends.
func (s *Surveyor) Run(ctx context.Context) {
	for {
		select {
		case <-s.wake:
		case <-time.After(interval):
		case <-ctx.Done():
			return
		}
		s.mu.Lock()
		addresses := s.addresses
		s.mu.Unlock()
		latest := Take(ctx, s.direct, addresses)
		s.mu.Lock()
		s.latest = latest
		s.mu.Unlock()
	}
}

package survey

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/apilb/apilb/internal/server/health"
)

const interval = 5 * time.Second

// Surveyor keeps a recent survey of a changing set of servers. It is safe for concurrent use.
type Surveyor struct {
	take func(context.Context, []string) Survey
	wake chan struct{}

	mu        sync.Mutex
	addresses []string
	// steady are the addresses that have stayed since the last survey began.
	steady []string
	latest Survey
}

// NewSurveyor returns a surveyor with no servers.
func NewSurveyor(direct *health.Direct) *Surveyor {
	take := func(ctx context.Context, addresses []string) Survey { return Take(ctx, direct, addresses) }
	return &Surveyor{take: take, wake: make(chan struct{}, 1)}
}

// Set names the servers to ask. If they have changed, they are asked at once. It does not wait.
// What a server has told is dropped when it leaves, since it may return as another process.
func (s *Surveyor) Set(addresses []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Equal(addresses, s.addresses) {
		return
	}
	s.addresses, s.latest = addresses, s.latest.only(addresses)
	s.steady = slices.DeleteFunc(s.steady, func(hostPort string) bool { return !slices.Contains(addresses, hostPort) })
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
		s.steady = slices.Clone(addresses)
		s.mu.Unlock()
		latest := s.take(ctx, addresses)
		s.mu.Lock()
		s.latest = latest.only(s.steady)
		s.mu.Unlock()
	}
}

// only returns a copy with no servers but those given.
func (s Survey) only(addresses []string) Survey {
	kept := maps.Clone(s.byAddress)
	maps.DeleteFunc(kept, func(hostPort string, _ facts) bool { return !slices.Contains(addresses, hostPort) })
	return Survey{kept}
}

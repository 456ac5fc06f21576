package etcdlb

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/pkg/balancer"
)

// roundPause is the wait before all the members are tried again.
const roundPause = 100 * time.Millisecond

// memberIterator hands out the members that one call should try.
type memberIterator struct {
	router *router
	target target
	tried  []string
	// problem is why the last try failed.
	problem error
}

// untried returns the best member no worse than limit that this round has not had, or "".
func (it *memberIterator) untried(limit balancer.Health) string {
	s := it.router.pool.Pick(pool.Choice{Skip: func(s *pool.Server) bool {
		return s.Health() > limit || slices.Contains(it.tried, s.Target().HostPort)
	}})
	if s == nil {
		return ""
	}
	it.tried = append(it.tried, s.Target().HostPort)
	return s.Target().HostPort
}

// limit keeps a call off members that are known to be bad while any is not:
// during an election it is better to ask the good ones again.
func (it *memberIterator) limit() balancer.Health {
	if home := it.router.pool.Home(); home != nil && home.Health() < balancer.Unhealthy {
		return balancer.Standby
	}
	return balancer.Dead
}

// next returns the next member to try. As with any etcd client, a call waits
// until ctx ends for a member that can serve it.
func (it *memberIterator) next(ctx context.Context) (string, error) {
	if it.target.member != "" {
		if it.problem != nil {
			return "", fmt.Errorf("etcdlb: member %s: %s", it.target.member, it.problem.Error())
		}
		return it.router.named(ctx, it.target.member)
	}
	for first := it.problem == nil; ctx.Err() == nil; first = false {
		if !it.target.leader {
			if address := it.untried(it.limit()); address != "" {
				return address, nil
			}
		}
		it.tried = nil
		if !first {
			select {
			case <-time.After(roundPause):
			case <-ctx.Done():
			case <-it.router.ctx.Done():
				return "", fmt.Errorf("etcdlb: the client is closed: %w", context.Canceled)
			}
		}
		if it.target.leader {
			address, err := it.router.leader(ctx)
			if err == nil {
				return address, nil
			}
			it.problem = err
		}
	}
	return "", it.expired(ctx)
}

// expired says why a call ran out of time, where plain clientv3 would say only that it did.
func (it *memberIterator) expired(ctx context.Context) error {
	if it.problem == nil || errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	// The cause is text only: clientv3 would retry if it found a gRPC status in the chain.
	return fmt.Errorf("etcdlb: no member served the call (last: %s): %w", it.problem.Error(), ctx.Err())
}

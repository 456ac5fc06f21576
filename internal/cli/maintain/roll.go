package maintain

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/cli/fleet"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Roll restarts servers one at a time.
type Roll struct {
	Waiter
	// MinServing is how many other servers must be serving while one is out.
	MinServing int
	// Settle is how long a restarted server must stay healthy before it is undrained.
	Settle time.Duration

	// Drain changes the policy if allow accepts the servers that the new policy leaves serving.
	Drain   func(name string, allow func(left []string) error) error
	Undrain func(name string) error
	Restart func(context.Context, *apilbv1.ServerStatus) error
	// Done is called for each server that is back in service.
	Done func(name string)
}

// Order puts first the servers that are out of service already, since taking them costs no spare.
func Order(servers []*apilbv1.ServerStatus) []*apilbv1.ServerStatus {
	rank := func(s *apilbv1.ServerStatus) int {
		return slices.Index([]bool{s.GetDraining(), s.GetHealth() != apilbv1.Health_HEALTH_HEALTHY, true}, true)
	}
	return slices.SortedStableFunc(slices.Values(servers), func(a, b *apilbv1.ServerStatus) int { return rank(a) - rank(b) })
}

// Stopped is the error of a roll that did not finish.
type Stopped struct {
	Err error
	// Left are the servers still to do. The roll stopped at the first, which may be Drained.
	Left    []string
	Drained bool
}

func (s *Stopped) Error() string { return s.Err.Error() }
func (s *Stopped) Unwrap() error { return s.Err }

// Run takes the servers in the order given, and stops at the first failure, with a *Stopped.
func (r Roll) Run(ctx context.Context, servers []*apilbv1.ServerStatus) error {
	for i, s := range servers {
		if drained, err := r.one(ctx, s); err != nil {
			stopped := &Stopped{Err: err, Drained: drained}
			for _, s := range servers[i:] {
				stopped.Left = append(stopped.Left, s.GetName())
			}
			return stopped
		}
		r.Done(s.GetName())
	}
	return nil
}

func (r Roll) one(ctx context.Context, s *apilbv1.ServerStatus) (drained bool, err error) {
	name := s.GetName()
	if err := r.spared(ctx, name); err != nil {
		return s.GetDraining(), err
	}
	// The policy may know of a drain that the replicas do not yet.
	drained = s.GetDraining()
	if err := r.Drain(name, func(left []string) error {
		err := r.enough(name, left)
		// A write that fails may yet have been applied.
		drained = s.GetDraining() || err == nil
		return err
	}); err != nil {
		return drained, err
	}
	if err := r.Empty(ctx, name); err != nil {
		return true, err
	}
	// Another may have failed during the wait.
	if err := r.spared(ctx, name); err != nil {
		return true, err
	}
	if err := r.Restart(ctx, s); err != nil {
		return true, err
	}
	if err := r.Healthy(ctx, name, r.Settle); err != nil {
		return true, err
	}
	if err := r.Undrain(name); err != nil {
		return true, err
	}
	return false, r.Serving(ctx, name)
}

// spared returns nil if every replica agrees that enough other servers are serving.
func (r Roll) spared(ctx context.Context, name string) error {
	view, err := r.Ask(ctx)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil:
		return err
	case len(view.Unreached) > 0 && !r.IgnoreUnreachable:
		return fmt.Errorf("cannot ask %w; mend it, or add --ignore-unreachable", view.Unreached[0])
	}
	var left []string
	for _, s := range view.Status.GetServers() {
		drained := slices.ContainsFunc(view.Replicas, func(r *apilbv1.GetStatusResponse) bool { return fleet.Find(r.GetServers(), s.GetName()).GetDraining() })
		if s.GetName() != name && !drained && ailment(view, s.GetName()) == "" {
			left = append(left, s.GetName())
		}
	}
	return r.enough(name, left)
}

func (r Roll) enough(name string, left []string) error {
	switch {
	case len(left) >= r.MinServing:
		return nil
	case len(left) == 0:
		return fmt.Errorf("without %s no apiserver would be serving: undrain or mend another first", name)
	default:
		return fmt.Errorf("without %s only %v would be serving, and a roll keeps %d: undrain or mend another first, or lower --min-serving", name, left, r.MinServing)
	}
}

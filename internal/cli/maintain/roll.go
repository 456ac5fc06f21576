package maintain

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/kube/policy"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Roll restarts servers one at a time, and stops at the first that comes back worse.
type Roll struct {
	Waiter
	// MinServing is how many other servers must be serving while one is out.
	MinServing int
	// Settle is how long a restarted server must stay healthy, and no worse, before it is undrained.
	Settle  time.Duration
	Allowed Allowed
	// IncludeDrained restarts a server that someone else has drained. Their drain stays.
	IncludeDrained bool
	// Holder names this roll in its lock and its drains, and Reason says what it is for.
	Holder, Reason string

	Edit    Edit
	Restart func(context.Context, *apilbv1.ServerStatus) error
	// Verify, if set, is the operator's own check of a server that has passed the gate.
	Verify func(context.Context, *apilbv1.ServerStatus) error
	// Notify gets what is about no one server. It may be called at the same time as the others.
	Notify func(string)
	// Done is called for each server that has been restarted and has passed.
	Done func(name string)
}

// Order puts first the servers that are out of service already, since taking them costs no spare.
func Order(servers []*apilbv1.ServerStatus) []*apilbv1.ServerStatus {
	rank := func(s *apilbv1.ServerStatus) int {
		return slices.Index([]bool{s.GetDraining(), s.GetHealth() != apilbv1.Health_HEALTH_HEALTHY, true}, true)
	}
	return slices.SortedStableFunc(slices.Values(servers), func(a, b *apilbv1.ServerStatus) int { return rank(a) - rank(b) })
}

// Stopped is the error of a roll that took the lock, and did not finish.
type Stopped struct {
	Err error
	// Left are the servers still to do.
	Left []string
	// State says which are drained, in sentences. It is read back from the policy, since a write that fails may yet have been applied.
	State []string
}

func (s *Stopped) Error() string { return s.Err.Error() }
func (s *Stopped) Unwrap() error { return s.Err }

// rolling is a roll that holds the lock.
type rolling struct {
	Roll
	lock *lock
	gate gate
	// passed are the servers that are done.
	passed []string
}

// Run takes the servers in the order given, and stops at the first failure. Its error is a *Stopped, unless nothing was changed.
func (r Roll) Run(ctx context.Context, servers []*apilbv1.ServerStatus) error {
	l, err := acquire(ctx, r.Edit, r.Holder, r.Notify)
	if err != nil {
		return fmt.Errorf("no server was drained or restarted: %w", err)
	}
	locked, stop := context.WithCancelCause(ctx)
	var keeping sync.WaitGroup
	keeping.Go(func() { stop(l.keep(locked, r.Notify)) })
	run := &rolling{Roll: r, lock: l}
	if err = run.all(locked, servers); err != nil && locked.Err() != nil {
		err = context.Cause(locked)
	}
	stop(nil)
	keeping.Wait()

	found, releaseErr := l.release(context.WithoutCancel(ctx))
	if releaseErr != nil {
		r.Notify(fmt.Sprintf("cannot release the lock, so the next roll will wait %v for it: %v", lockDuration, releaseErr))
	}
	if err == nil {
		return nil
	}
	stopped := &Stopped{Err: err, State: run.state(found, servers, err)}
	for _, s := range servers {
		if !slices.Contains(run.passed, s.GetName()) {
			stopped.Left = append(stopped.Left, s.GetName())
		}
	}
	return stopped
}

func (r *rolling) all(ctx context.Context, servers []*apilbv1.ServerStatus) error {
	view, err := r.surveyed(ctx)
	if err != nil {
		return err
	}
	var before baseline
	err = r.update(ctx, func(p *policy.Policy) error {
		p.Records.Unchecked = slices.DeleteFunc(p.Records.Unchecked, func(name string) bool { return fleet.Find(known(view), name) == nil })
		before = newBaseline(view, p.Records.Unchecked)
		return nil
	})
	if err != nil {
		return err
	}
	r.gate = gate{Waiter: r.Waiter, baseline: before, allowed: r.Allowed, settle: r.Settle}
	for _, text := range blindSpots(view, before) {
		r.Notify(text)
	}
	for _, s := range servers {
		if err := r.turn(ctx, s); err != nil {
			return err
		}
		r.passed = append(r.passed, s.GetName())
		r.Done(s.GetName())
	}
	return nil
}

// update finishes an edit that has begun, even after a signal, so that what is said of it is true.
func (r *rolling) update(ctx context.Context, change func(*policy.Policy) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return r.lock.update(context.WithoutCancel(ctx), change)
}

// record is that of this roll's drains.
func (r *rolling) record() policy.Drain {
	return policy.Drain{Owner: r.Holder, Reason: r.Reason, Roll: true}
}

// state says how a roll that stopped has left its servers. The policy is nil if it could not be read.
func (r *rolling) state(p *policy.Policy, servers []*apilbv1.ServerStatus, cause error) []string {
	if p == nil {
		return []string{`The policy cannot be read, so a server may be left drained; "apilb status" shows that.`}
	}
	var sentences []string
	worse, _ := errors.AsType[*Worse](cause)
	for _, s := range servers {
		name := s.GetName()
		switch {
		case slices.ContainsFunc(keysOf(s), func(key string) bool { return p.Records.Drains[key] == r.record() }) && foreignDrain(p, s) == "":
			sentences = append(sentences, fmt.Sprintf(`%[1]s is left drained; "apilb undrain %[1]s" ends that.`, name))
		case drained(p, s):
			sentences = append(sentences, fmt.Sprintf("%s is %s.", name, DescribeDrain(p.DrainOf(name, s.GetNode()))))
		case worse != nil && worse.Server == name:
			sentences = append(sentences, fmt.Sprintf(`%[1]s is not drained; "apilb drain %[1]s" moves its clients.`, name))
		}
	}
	if len(sentences) == 0 {
		return []string{"This roll has left no server drained."}
	}
	return sentences
}

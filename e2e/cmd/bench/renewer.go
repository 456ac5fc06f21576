package main

import (
	"context"
	"slices"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

// span is a stretch of time. One that still goes on has no end.
type span struct{ Start, End time.Time }

// renewer renews a Lease at each whole second of the clock. A renewal lasts until one try succeeds.
type renewer struct {
	mu       sync.Mutex
	renewals []span
}

// startRenewer creates the Lease, and renews it until ctx ends.
func startRenewer(ctx context.Context, t cluster.T, leases coordinationclient.LeaseInterface, name string) *renewer {
	lease, err := leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: coordinationv1.LeaseSpec{HolderIdentity: &name}}, metav1.CreateOptions{})
	cluster.Must(t, err)
	try := func(readFirst bool) (err error) {
		ctx, cancel := context.WithTimeout(ctx, traffic.Timeout)
		defer cancel()
		if readFirst {
			lease, err = leases.Get(ctx, name, metav1.GetOptions{})
			if err != nil {
				return err
			}
		}
		lease.Spec.RenewTime = &metav1.MicroTime{Time: time.Now()}
		lease, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
		return err
	}
	r := &renewer{}
	go func() {
		for sleepUntil(ctx, nextSecond()) {
			r.begin()
			err := try(false)
			for err != nil && sleepUntil(ctx, time.Now().Add(100*time.Millisecond)) {
				err = try(true)
			}
			r.end()
		}
	}()
	return r
}

func (r *renewer) begin() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.renewals = append(r.renewals, span{Start: time.Now()})
}

func (r *renewer) end() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.renewals[len(r.renewals)-1].End = time.Now()
}

func (r *renewer) record() []span {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.renewals)
}

// longestRenewal returns the longest wait among the renewals that were due in a window. It
// counts from when each was due, since a starved process also starts its renewals late.
func longestRenewal(renewals []span, window span) (longest time.Duration) {
	for i, r := range renewals {
		due, end := r.Start, r.End
		if i > 0 {
			due = renewals[i-1].End.Truncate(time.Second).Add(time.Second)
		}
		if end.IsZero() {
			end = time.Now()
		}
		if !due.Before(window.Start) && due.Before(window.End) {
			longest = max(longest, end.Sub(due))
		}
	}
	return longest
}

func nextSecond() time.Time { return time.Now().Truncate(time.Second).Add(time.Second) }

// sleepUntil reports whether the moment came before ctx ended.
func sleepUntil(ctx context.Context, moment time.Time) bool {
	select {
	case <-time.After(time.Until(moment)):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// Package maintain takes apiservers out of service and back, going by what the replicas of xds-server say.
package maintain

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/apilb/apilb/internal/cli/fleet"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	pollEvery = 500 * time.Millisecond
	// reportLag is how long a server must stay empty. Load reports lag, and a client that has just come may not have sent one.
	reportLag = 2 * time.Second
	// maxHolders is how many clients are named, and nameAfter how long they have to leave before that.
	maxHolders = 5
	nameAfter  = 15 * time.Second
)

// Waiter waits for a server to reach a state.
type Waiter struct {
	// Ask should list the clients.
	Ask func(context.Context) (fleet.View, error)
	// Timeout bounds each wait.
	Timeout time.Duration
	// IgnoreUnreachable lets a wait end without a replica that cannot be asked.
	IgnoreUnreachable bool
	// Report gets each change of progress.
	Report func(server, progress string)
}

// reading is what one view shows of a state that is waited for.
type reading struct {
	// progress says why the state does not hold, or that it does.
	progress string
	holds    bool
	// hold is how long the state must hold without a break.
	hold time.Duration
	// err ends the wait.
	err error
}

// until waits for a state. It tells read when the wait is getting long.
func (w Waiter) until(ctx context.Context, name, state string, read func(view fleet.View, overdue bool) reading) error {
	var shown string
	var since time.Time
	for start := time.Now(); ; {
		view, err := w.Ask(ctx)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		waited := time.Since(start)
		var r reading
		if err != nil {
			r.progress = err.Error()
		} else if r = read(view, waited >= min(nameAfter, w.Timeout)); r.err != nil {
			return r.err
		} else if len(view.Unreached) > 0 && !w.IgnoreUnreachable {
			// It may have clients, and a verdict, of its own.
			r = reading{progress: fmt.Sprintf("%s; unknown for %v (--ignore-unreachable does not wait for it)", r.progress, view.Unreached[0])}
		}
		if r.progress != shown {
			shown = r.progress
			w.Report(name, r.progress)
		}
		since = cmp.Or(since, time.Now())
		if !r.holds {
			since = time.Time{}
		}
		switch {
		case r.holds && time.Since(since) >= r.hold:
			return nil
		case !r.holds && waited >= w.Timeout:
			return fmt.Errorf("%s is not %s after %v: %s", name, state, w.Timeout, r.progress)
		}
		if err := sleep(ctx, pollEvery); err != nil {
			return err
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// everyReplica asks once, and fails if a replica that counts cannot be asked.
func (w Waiter) everyReplica(ctx context.Context) (fleet.View, error) {
	view, err := w.Ask(ctx)
	switch {
	case ctx.Err() != nil:
		return view, context.Cause(ctx)
	case err == nil && len(view.Unreached) > 0 && !w.IgnoreUnreachable:
		return view, fmt.Errorf("cannot ask %w; mend it, or add --ignore-unreachable", view.Unreached[0])
	default:
		return view, err
	}
}

// Empty waits until clients report nothing left on a drained server. Its error names those that stay.
func (w Waiter) Empty(ctx context.Context, name string) error {
	return w.until(ctx, name, "empty", func(view fleet.View, overdue bool) reading {
		for _, replica := range view.Replicas {
			if s := fleet.Find(replica.GetServers(), name); s != nil && !s.GetDraining() {
				return reading{progress: unreadPolicy(replica)}
			}
		}
		s := fleet.Find(view.Status.GetServers(), name)
		progress := fmt.Sprintf("%.1f requests/s, %d in flight, %d watches and connections", s.GetRequestRate(), s.GetRequestsInFlight(), s.GetOpenStreams())
		if held := holders(view.Status, name); overdue && held != "" {
			progress += ", held by " + held
		}
		return reading{progress: progress, holds: s.GetRequestRate() == 0 && s.GetRequestsInFlight()+s.GetOpenStreams() == 0, hold: reportLag}
	})
}

func unreadPolicy(replica *apilbv1.GetStatusResponse) string {
	return strings.TrimSpace("waiting for every xds-server to read the policy " + replica.GetPolicyError())
}

// holders names the clients that use a server.
func holders(status *apilbv1.GetStatusResponse, name string) string {
	var all []string
	for _, c := range status.GetClients() {
		for _, load := range c.GetServers() {
			if open := load.GetOpenStreams() + load.GetRequestsInFlight(); load.GetName() == name && (open > 0 || load.GetRequestRate() > 0) {
				all = append(all, fmt.Sprintf("%s (%s at %s, %d open)", c.GetId(), c.GetKind(), c.GetPeer(), open))
			}
		}
	}
	if len(all) > maxHolders {
		all = append(all[:maxHolders], fmt.Sprintf("and %d more", len(all)-maxHolders))
	}
	if unlisted := int(status.GetClientCount()) - len(status.GetClients()); unlisted > 0 && status.GetRestricted() {
		all = append(all, fmt.Sprintf("perhaps some of %d clients that you may not list (apilb status says how to get the right)", unlisted))
	} else if unlisted > 0 {
		all = append(all, fmt.Sprintf("perhaps some of %d clients that xds-server does not list", unlisted))
	}
	return strings.Join(all, ", ")
}

// Serving waits until every replica offers a server to its clients.
func (w Waiter) Serving(ctx context.Context, name string) error {
	return w.until(ctx, name, "serving", func(view fleet.View, _ bool) reading {
		problem := ailment(view, name)
		for _, replica := range view.Replicas {
			if fleet.Find(replica.GetServers(), name).GetDraining() {
				problem = cmp.Or(problem, unreadPolicy(replica))
			}
		}
		return reading{progress: cmp.Or(problem, "serving"), holds: problem == ""}
	})
}

// ailment says what any replica has against a server's health, or "".
func ailment(view fleet.View, name string) string {
	for _, replica := range view.Replicas {
		switch s := fleet.Find(replica.GetServers(), name); {
		case s == nil:
			return "not a member yet"
		case s.GetHealth() != apilbv1.Health_HEALTH_HEALTHY:
			return "not healthy: " + s.GetReason()
		}
	}
	return ""
}

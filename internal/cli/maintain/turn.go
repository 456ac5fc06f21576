package maintain

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/kube/policy"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// turn takes one server out, restarts it, and puts it back if it passes.
func (r *rolling) turn(ctx context.Context, s *apilbv1.ServerStatus) error {
	name := s.GetName()
	view, err := r.spared(ctx, name)
	if err != nil {
		return err
	}
	if err := r.update(ctx, func(p *policy.Policy) error { return r.drain(p, s, view) }); err != nil {
		return err
	}
	if err := r.Empty(ctx, name); err != nil {
		return err
	}
	// Another may have failed during the wait.
	if view, err = r.spared(ctx, name); err != nil {
		return err
	}
	if err := r.update(ctx, func(p *policy.Policy) error { return r.commit(p, s, view) }); err != nil {
		return err
	}
	if err := r.Restart(ctx, s); err != nil {
		return err
	}
	if err := r.gate.await(ctx, name, processOf(view, name)); err != nil {
		return err
	}
	if r.Verify != nil {
		if err := r.Verify(ctx, s); err != nil {
			return err
		}
	}
	var foreign string
	err = r.update(ctx, func(p *policy.Policy) error {
		if key := r.lock.drain.key; key != "" {
			p.Undrain(key)
		}
		p.Records.Unchecked = slices.DeleteFunc(p.Records.Unchecked, func(other string) bool { return other == name })
		foreign = foreignDrain(p, s)
		return nil
	})
	if err != nil {
		return err
	}
	if foreign != "" {
		r.Report(name, "stays "+foreign)
		return nil
	}
	return r.Serving(ctx, name)
}

// drain makes this roll's drain, in place of any that an earlier roll left.
func (r *rolling) drain(p *policy.Policy, s *apilbv1.ServerStatus, view fleet.View) error {
	// For a server that is drained already, no wait would show that xds-server reads another policy.
	if fleet.Find(known(view), s.GetName()).GetDraining() && !drained(p, s) {
		return fmt.Errorf("xds-server has %s drained, and the policy does not: check that it serves the kubeconfig's cluster, and --namespace", s.GetName())
	}
	for _, key := range keysOf(s) {
		if p.Records.Drains[key].Roll {
			p.Undrain(key)
		}
	}
	key := entryFor(p, s, known(view))
	if key != "" {
		p.Drain(key, r.record())
	}
	if err := r.mayRestart(p, s, view); err != nil {
		return err
	}
	r.lock.drain = ownDrain{key, r.record()}
	return nil
}

// commit is the last look before the command. From here on, the server is no baseline for a later roll until it has passed.
func (r *rolling) commit(p *policy.Policy, s *apilbv1.ServerStatus, view fleet.View) error {
	if !drained(p, s) {
		return fmt.Errorf("someone has undrained %s, so it was not restarted", s.GetName())
	}
	distrust(p, s.GetName())
	return r.mayRestart(p, s, view)
}

func distrust(p *policy.Policy, name string) {
	if !slices.Contains(p.Records.Unchecked, name) {
		p.Records.Unchecked = append(p.Records.Unchecked, name)
	}
}

// mayRestart goes by the policy, which may know of a drain that the replicas do not yet.
func (r *rolling) mayRestart(p *policy.Policy, s *apilbv1.ServerStatus, view fleet.View) error {
	if foreign := foreignDrain(p, s); foreign != "" && !r.IncludeDrained {
		return fmt.Errorf("%s is %s, and a roll lifts no drain but its own: have it undrained, name only the other servers, "+
			"or add --include-drained to restart it and leave it drained", s.GetName(), foreign)
	}
	return r.enough(s.GetName(), ServingUnder(p, view.Status.GetServers()))
}

// spared returns a view in which those that have passed are still no worse, and every replica agrees that enough others are serving.
func (r *rolling) spared(ctx context.Context, name string) (fleet.View, error) {
	view, err := r.surveyed(ctx)
	if err != nil {
		return view, err
	}
	// Some problems show only once a server has clients again.
	if i := slices.IndexFunc(r.passed, func(earlier string) bool { return r.gate.suspects(view, earlier) }); i >= 0 {
		if err := r.recheck(ctx, r.passed[i]); err != nil {
			return view, err
		}
		return r.spared(ctx, name)
	}
	var left []string
	for _, s := range view.Status.GetServers() {
		draining := slices.ContainsFunc(view.Replicas, func(r *apilbv1.GetStatusResponse) bool { return fleet.Find(r.GetServers(), s.GetName()).GetDraining() })
		if s.GetName() != name && !draining && ailment(view, s.GetName()) == "" {
			left = append(left, s.GetName())
		}
	}
	return view, r.enough(name, left)
}

// recheck puts a server that has passed through the gate again. If it fails, it is to do once more.
func (r *rolling) recheck(ctx context.Context, name string) error {
	err := r.gate.await(ctx, name, process{})
	if _, worse := errors.AsType[*Worse](err); !worse {
		return err
	}
	r.passed = slices.DeleteFunc(r.passed, func(other string) bool { return other == name })
	return errors.Join(err, r.update(ctx, func(p *policy.Policy) error {
		distrust(p, name)
		return nil
	}))
}

func (r *rolling) enough(name string, left []string) error {
	switch {
	case len(left) >= r.MinServing:
		return nil
	case len(left) == 0:
		return fmt.Errorf("without %s no apiserver would be serving: undrain or mend another first", name)
	default:
		return fmt.Errorf("without %s only %v would be serving, and a roll keeps %d: undrain or mend another first, or lower --min-serving", name, left, r.MinServing)
	}
}

// known returns the members and the lost servers.
func known(view fleet.View) []*apilbv1.ServerStatus {
	return slices.Concat(view.Status.GetServers(), view.Status.GetLostServers())
}

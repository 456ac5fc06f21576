package controlplane

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/server/roster"
	"github.com/apilb/apilb/internal/server/weights"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// firstVerdicts is how long the first snapshot waits for probes and for the policy.
const firstVerdicts = 2 * time.Second

// pipeline takes one cluster from discovery, through health and weights, to a snapshot.
type pipeline struct {
	plane      *ControlPlane
	name       string
	source     discovery.Source
	recall     func(context.Context) []discovery.Member
	prober     *health.Prober
	addressMap address.Map
	// policy returns what is in force, and false until that is known.
	policy func() (policy.Policy, bool)
	// roster is nil if members leave only when an operator removes them.
	roster *roster.Keeper
	// onPublish gets each snapshot that differs from the last.
	onPublish func(snapshot.Snapshot)
	log       logr.Logger

	// These belong to run.
	weights   weights.Controller
	published snapshot.Snapshot
	observed  time.Time
	local     []balancer.Client
	clients   int
	// serving is how many were at the last step, and outage since when none has been.
	serving int
	outage  time.Time

	mu      sync.Mutex
	members []discovery.Member
	found   time.Time
	// discovered means that the members are the source's, and not saved or recalled ones, which may have left long ago.
	discovered bool
	// unlisted says since when the source has left out each member that it has.
	unlisted map[string]time.Time
	servers  []server
}

// server is all that is known of one member.
type server struct {
	// Member is as published, and verdict as probed. They differ in a drain, and when all look bad.
	snapshot.Member
	verdict  health.Verdict
	draining bool
	// drainOwner and drainReason are empty if the drain does not say.
	drainOwner, drainReason string
	operator                uint32
	told                    told
	// since is the verdict's, or earlier if that health has lasted through a restart of this replica.
	since time.Time
	// lastUnhealthy is when it last was, or else when it became a member.
	lastUnhealthy time.Time
	// failedFrom and failedTo span its latest run of failed probes.
	failedFrom, failedTo time.Time
}

// remember carries over what is known of a server's past. It reports whether since has changed.
func (p *pipeline) remember(now time.Time, before []server, s *server) (changed bool) {
	was, known := find(before, s.Name)
	s.since, s.lastUnhealthy, s.failedFrom, s.failedTo = was.since, was.lastUnhealthy, was.failedFrom, was.failedTo
	if !known || s.verdict.Health == balancer.Unhealthy {
		s.lastUnhealthy = now
	}
	if !s.verdict.Failing.IsZero() {
		s.failedFrom, s.failedTo = s.verdict.Failing, now
	}
	switch {
	case before == nil:
		s.since = p.firstSince(*s)
	case !s.verdict.Since.Equal(was.verdict.Since):
		s.since = s.verdict.Since
	}
	return !s.since.Equal(was.since)
}

func (p *pipeline) run(ctx context.Context) {
	var running sync.WaitGroup
	defer p.prober.Wait()
	defer running.Wait()
	silent, spoke := context.WithCancel(ctx)
	defer spoke()
	running.Go(func() {
		p.source(ctx, func(members []discovery.Member) {
			spoke()
			p.setMembers(ctx, members, true)
		})
	})
	if p.recall != nil {
		running.Go(func() { p.setMembers(ctx, p.recall(silent), false) })
	}
	ticker := time.NewTicker(health.Tick)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			p.step(ctx, time.Now())
		case <-ctx.Done():
			return
		}
	}
}

func (p *pipeline) step(ctx context.Context, now time.Time) {
	p.mu.Lock()
	verdicts := p.prober.Verdicts()
	p.dropUnlistedLocked(ctx, now, verdicts)
	members, discovered, found, before := p.members, p.discovered, p.found, p.servers
	p.mu.Unlock()
	rules, known := p.policy()

	servers := make([]server, len(members))
	for i, m := range members {
		s := &servers[i]
		s.Name, s.Address, s.Node, s.Zone = m.Address, p.addressMap.Apply(m.Address), m.Node, m.Zone
		s.verdict = verdicts[s.Address]
		s.Health, s.Leader = s.verdict.Published, s.verdict.Leader
		s.operator, s.draining = rules.For(m.Address, m.Node)
		s.drainOwner, s.drainReason = rules.DrainOf(m.Address, m.Node)
		s.operator = cmp.Or(s.operator, m.Weight, policy.DefaultWeight)
		if s.Health != balancer.Healthy {
			s.Reason = s.verdict.Reason
		} else if s.draining {
			s.Health, s.Reason = balancer.Draining, "drained by the policy"
		}
		known = known && !s.verdict.Since.IsZero()
	}
	if len(servers) == 0 || before == nil && !known && now.Sub(found) < firstVerdicts {
		return
	}
	changed := len(servers) != len(before)
	for i := range servers {
		changed = p.remember(now, before, &servers[i]) || changed
	}
	if changed {
		p.saveHealth(servers)
	}
	p.weigh(now, servers, rules.Affinity)
	p.noteChanges(now, before, servers)
	p.mu.Lock()
	p.servers = servers
	p.mu.Unlock()
	p.publish(servers, rules.Affinity)
	if p.roster != nil && discovered {
		departures, changed := p.roster.Observe(now, sightings(servers))
		for _, e := range departures {
			p.plane.noteDeparture(e)
		}
		if changed {
			p.plane.save()
		}
	}
	if p.name == snapshot.APIServers {
		p.noteServing(now, servers)
	}
}

func sightings(servers []server) []roster.Sighting {
	all := make([]roster.Sighting, len(servers))
	for i, s := range servers {
		all[i] = roster.Sighting{Name: s.Name, Node: s.Node, Zone: s.Zone, Drained: s.draining}
		if s.verdict.Health != balancer.Healthy {
			all[i].Failed, all[i].Cause = s.since, s.verdict.Reason
		}
	}
	return all
}

func (p *pipeline) weigh(now time.Time, servers []server, affinity balancer.Affinity) {
	inputs := make([]weights.Server, len(servers))
	endpoints := make([]*balancer.Endpoint, len(servers))
	names := map[string]string{}
	for i, s := range servers {
		inputs[i] = weights.Server{Name: s.Name, Operator: s.operator, Serving: s.Health == balancer.Healthy, Latency: s.verdict.LeastWork}
		endpoints[i], names[s.Address] = &servers[i].Endpoint, s.Name
	}
	byName := p.weights.Weights(now, inputs)
	for _, e := range endpoints {
		e.Weight, e.HashWeight = byName[e.Name].Weight, byName[e.Name].HashWeight
	}
	if now.Sub(p.observed) >= time.Second {
		p.observed = now
		var reports []weights.Report
		for _, load := range p.plane.XDS.Loads(p.name) {
			reports = append(reports, weights.Report{Server: names[load.Address], Rate: load.Demand})
		}
		p.weights.Observe(now, reports)
		identities := p.plane.XDS.Identities(p.name)
		p.local, p.clients = nil, len(identities)
		for _, id := range identities {
			if id.Effective(affinity) == balancer.AffinityLocal {
				p.local = append(p.local, id.Client)
			}
		}
	}
	weights.Spill(endpoints, p.local, p.clients)
}

func (p *pipeline) publish(servers []server, affinity balancer.Affinity) {
	next := snapshot.Snapshot{Name: p.name, Affinity: affinity}
	for _, s := range servers {
		next.Members = append(next.Members, s.Member)
	}
	if next.Affinity == p.published.Affinity && slices.Equal(next.Members, p.published.Members) {
		return
	}
	p.published = next
	if _, err := p.plane.XDS.Publish(next); err != nil {
		p.log.Error(err, "Cannot publish the endpoints")
	}
	if p.onPublish != nil {
		p.onPublish(next)
	}
}

// view returns the servers as last published. A nil pipeline has none.
func (p *pipeline) view() []server {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.servers
}

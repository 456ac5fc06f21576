package controlplane

import (
	"cmp"
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// unlistedGrace is how long a server that works stays a member after its source has dropped it. An apiserver
// lists itself every ten seconds, so after etcd has taken no writes for a while, the first to do so drops the rest.
const unlistedGrace = 30 * time.Second

func (p *pipeline) setMembers(ctx context.Context, members []discovery.Member, discovered bool) {
	// An empty list never replaces a good one.
	if len(members) == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.discovered && !discovered {
		return
	}
	members = slices.Clone(members)
	unlisted := map[string]time.Time{}
	for _, old := range p.members {
		if p.discovered && p.roster != nil && !slices.ContainsFunc(members, func(m discovery.Member) bool { return m.Address == old.Address }) {
			members, unlisted[old.Address] = append(members, old), cmp.Or(p.unlisted[old.Address], time.Now())
		}
	}
	slices.SortFunc(members, func(a, b discovery.Member) int {
		return cmp.Or(cmp.Compare(a.Address, b.Address), cmp.Compare(a.Node, b.Node))
	})
	members = slices.CompactFunc(members, func(a, b discovery.Member) bool { return a.Address == b.Address })
	members = members[:min(len(members), snapshot.MaxMembers)]
	for i, m := range members {
		// The saved state may know a node that the Nodes have yet to tell of.
		if j := slices.IndexFunc(p.members, func(old discovery.Member) bool { return old.Address == m.Address }); j >= 0 && m.Node == "" && m.Zone == "" {
			members[i].Node, members[i].Zone = p.members[j].Node, p.members[j].Zone
		}
	}
	p.discovered, p.unlisted = discovered, unlisted
	p.replaceMembersLocked(ctx, members)
}

// dropUnlistedLocked ends the grace of those that fail their probes, or have had it all.
func (p *pipeline) dropUnlistedLocked(ctx context.Context, now time.Time, verdicts map[string]health.Verdict) {
	for name, since := range p.unlisted {
		works := verdicts[p.addressMap.Apply(name)].Health != balancer.Unhealthy
		if works && now.Sub(since) < unlistedGrace {
			continue
		}
		if works {
			p.roster.Dismiss(now, name, "no longer listed, though it passes its probes")
		}
		delete(p.unlisted, name)
		p.replaceMembersLocked(ctx, slices.DeleteFunc(slices.Clone(p.members), func(m discovery.Member) bool { return m.Address == name }))
	}
}

func (p *pipeline) replaceMembersLocked(ctx context.Context, members []discovery.Member) {
	if slices.Equal(members, p.members) {
		return
	}
	var addresses []string
	for _, m := range members {
		addresses = append(addresses, p.addressMap.Apply(m.Address))
	}
	before, after := sets.New(discovery.Addresses(p.members)...), sets.New(discovery.Addresses(members)...)
	p.log.Info("Members changed", "addresses", addresses, "joined", sets.List(after.Difference(before)), "left", sets.List(before.Difference(after)))
	p.members, p.found = members, cmp.Or(p.found, time.Now())
	p.prober.Set(ctx, addresses)
}

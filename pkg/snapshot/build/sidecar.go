package build

import (
	"cmp"
	"slices"

	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// Sidecar is a snapshot as one Envoy should see it. All of a sidecar's
// connections come from loopback, so Envoy has nothing to hash. Instead each
// member gets a priority, in the order that a Go client would prefer them.
type Sidecar struct {
	name    string
	members []snapshot.Member
	order   []int
	// spread means that equally healthy members share a priority, by weight.
	spread bool
}

// ForSidecar returns the view of one client. AffinityResource needs HTTP, and acts as AffinityClient.
func ForSidecar(s snapshot.Snapshot, client balancer.Client, affinity balancer.Affinity) Sidecar {
	members := sorted(s)
	endpoints := make([]balancer.Endpoint, len(members))
	for i, m := range members {
		endpoints[i] = m.Endpoint
	}
	view := Sidecar{name: s.Name, members: members, spread: affinity == balancer.AffinityNone}
	view.order = balancer.NewPicker(endpoints, affinity, client).Order()
	if view.spread {
		slices.SortFunc(view.order, func(i, j int) int {
			return cmp.Or(cmp.Compare(members[i].Health, members[j].Health), cmp.Compare(i, j))
		})
	}
	return view
}

// Key is the same for two views of one snapshot if they give the same resource.
func (s Sidecar) Key() string {
	key := make([]rune, 0, len(s.order)+1)
	for _, i := range s.order {
		key = append(key, rune(i)) //nolint:gosec // An index of a member.
	}
	if s.spread {
		key = append(key, 0)
	}
	return string(key)
}

// LoadAssignment returns the EDS resource. While one member is healthy, it marks those
// that are not, and a sidecar from apilb bootstrap envoy closes its connections to them.
func (s Sidecar) LoadAssignment() *endpointv3.ClusterLoadAssignment {
	var levels [][]snapshot.Member
	for _, i := range s.order {
		m := s.members[i]
		// Leaving out what Envoy has no use for spares it most updates.
		m.Reason, m.SpillPercent, m.HashWeight = "", 0, 0
		if !s.spread {
			m.Weight = 1
		}
		if last := len(levels) - 1; s.spread && last >= 0 && levels[last][0].Health == m.Health {
			levels[last] = append(levels[last], m)
		} else {
			levels = append(levels, []snapshot.Member{m})
		}
	}
	assignment := &endpointv3.ClusterLoadAssignment{ClusterName: s.name}
	somewhere := slices.ContainsFunc(s.members, func(m snapshot.Member) bool { return m.Health == balancer.Healthy })
	for priority, level := range levels {
		group := locality(uint32(priority), level)
		for i, m := range level {
			if somewhere && m.Health != balancer.Healthy {
				group.GetLbEndpoints()[i].Metadata.FilterMetadata = map[string]*structpb.Struct{
					xdsproto.SidecarMetadata: {Fields: map[string]*structpb.Value{xdsproto.LeaveKey: structpb.NewStringValue("apilb-leave")}},
				}
			}
		}
		assignment.Endpoints = append(assignment.Endpoints, group)
	}
	return assignment
}

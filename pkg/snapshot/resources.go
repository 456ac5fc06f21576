package snapshot

import (
	"strings"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/apilb/apilb/internal/address"
	"github.com/apilb/apilb/internal/xdsnode"
	"github.com/apilb/apilb/pkg/balancer"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Cluster returns the CDS resource, which carries the policy.
func (s Snapshot) Cluster() *clusterv3.Cluster {
	return &clusterv3.Cluster{
		Name:                 ClusterName,
		ClusterDiscoveryType: &clusterv3.Cluster_Type{Type: clusterv3.Cluster_EDS},
		EdsClusterConfig: &clusterv3.Cluster_EdsClusterConfig{EdsConfig: &corev3.ConfigSource{
			ResourceApiVersion:    corev3.ApiVersion_V3,
			ConfigSourceSpecifier: &corev3.ConfigSource_Ads{Ads: &corev3.AggregatedConfigSource{}},
		}},
		Metadata: metadata(&apilbv1.Policy{Affinity: xdsnode.AffinityToProto(s.Affinity)}),
	}
}

// LoadAssignment returns the EDS resource for clients that choose for
// themselves. Unhealthy members stay in it, marked, as a last resort.
func (s Snapshot) LoadAssignment() *endpointv3.ClusterLoadAssignment {
	return &endpointv3.ClusterLoadAssignment{
		ClusterName: ClusterName,
		Endpoints:   []*endpointv3.LocalityLbEndpoints{locality(0, "", s.sorted())},
	}
}

// SidecarAssignment returns the EDS resource for one Envoy. All of a sidecar's
// connections come from loopback, so Envoy has nothing to hash; instead each
// member gets a priority, in the order that a Go client would prefer them.
// AffinityResource needs HTTP, and acts as AffinityClient.
func (s Snapshot) SidecarAssignment(client balancer.Client, affinity balancer.Affinity) *endpointv3.ClusterLoadAssignment {
	members := s.sorted()
	endpoints := make([]balancer.Endpoint, len(members))
	for i, m := range members {
		endpoints[i] = m.Endpoint
	}
	var levels [][]Member
	for _, i := range balancer.NewPicker(endpoints, affinity, client).Order() {
		m := members[i]
		// Envoy has no use for these, and they change often.
		m.Reason, m.SpillPercent = "", 0
		if affinity != balancer.AffinityNone {
			m.Weight = 1
		}
		if last := len(levels) - 1; affinity == balancer.AffinityNone && last >= 0 && levels[last][0].Health == m.Health {
			levels[last] = append(levels[last], m)
		} else {
			levels = append(levels, []Member{m})
		}
	}
	assignment := &endpointv3.ClusterLoadAssignment{ClusterName: ClusterName}
	for priority, level := range levels {
		// A locality may appear at one priority only.
		assignment.Endpoints = append(assignment.Endpoints,
			locality(uint32(priority), level[0].Name, Snapshot{Members: level}.sorted()))
	}
	return assignment
}

func locality(priority uint32, subZone string, members []Member) *endpointv3.LocalityLbEndpoints {
	group := &endpointv3.LocalityLbEndpoints{
		Priority: priority,
		// gRPC ignores a group that has no locality or no weight.
		Locality:            &corev3.Locality{Region: ClusterName, SubZone: subZone},
		LoadBalancingWeight: wrapperspb.UInt32(1),
	}
	for _, m := range members {
		group.LbEndpoints = append(group.LbEndpoints, lbEndpoint(m))
	}
	return group
}

func lbEndpoint(m Member) *endpointv3.LbEndpoint {
	host, port := address.Split(m.Address)
	text := func(s string) string { return strings.ToValidUTF8(s, "?") }
	return &endpointv3.LbEndpoint{
		HostIdentifier: &endpointv3.LbEndpoint_Endpoint{Endpoint: &endpointv3.Endpoint{
			Address: &corev3.Address{Address: &corev3.Address_SocketAddress{SocketAddress: &corev3.SocketAddress{
				Address:       host,
				PortSpecifier: &corev3.SocketAddress_PortValue{PortValue: port},
			}}},
		}},
		HealthStatus:        healthStatus(m.Health),
		LoadBalancingWeight: wrapperspb.UInt32(max(m.Weight, 1)),
		Metadata: metadata(&apilbv1.EndpointMetadata{
			Name: text(m.Name), Node: text(m.Node), Zone: text(m.Zone), SpillPercent: m.SpillPercent, Reason: text(m.Reason),
		}),
	}
}

func healthStatus(h balancer.Health) corev3.HealthStatus {
	switch h {
	case balancer.Healthy:
		return corev3.HealthStatus_HEALTHY
	case balancer.Draining:
		return corev3.HealthStatus_DRAINING
	case balancer.Degraded:
		return corev3.HealthStatus_DEGRADED
	default:
		return corev3.HealthStatus_UNHEALTHY
	}
}

func metadata(m proto.Message) *corev3.Metadata {
	return &corev3.Metadata{TypedFilterMetadata: map[string]*anypb.Any{metadataKey: pack(m)}}
}

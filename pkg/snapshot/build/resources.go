// Package build turns a snapshot into xDS resources. Its functions are pure:
// the same members in any order give the same bytes.
package build

import (
	"cmp"
	"slices"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	routerv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Listener returns the LDS resource, where a gRPC client that dials xds:///NAME starts.
func Listener(s snapshot.Snapshot) *listenerv3.Listener {
	s.Name = xdsproto.Text(s.Name)
	route := &routev3.Route{
		Match:  &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_Prefix{}},
		Action: &routev3.Route_Route{Route: &routev3.RouteAction{ClusterSpecifier: &routev3.RouteAction_Cluster{Cluster: s.Name}}},
	}
	return &listenerv3.Listener{Name: s.Name, ApiListener: &listenerv3.ApiListener{ApiListener: pack(&hcmv3.HttpConnectionManager{
		StatPrefix: s.Name,
		RouteSpecifier: &hcmv3.HttpConnectionManager_RouteConfig{RouteConfig: &routev3.RouteConfiguration{
			Name:         s.Name,
			VirtualHosts: []*routev3.VirtualHost{{Name: s.Name, Domains: []string{"*"}, Routes: []*routev3.Route{route}}},
		}},
		HttpFilters: []*hcmv3.HttpFilter{{Name: "router", ConfigType: &hcmv3.HttpFilter_TypedConfig{TypedConfig: pack(&routerv3.Router{})}}},
	})}}
}

// Cluster returns the CDS resource, which carries the policy.
func Cluster(s snapshot.Snapshot) *clusterv3.Cluster {
	return &clusterv3.Cluster{
		Name:                 s.Name,
		ClusterDiscoveryType: &clusterv3.Cluster_Type{Type: clusterv3.Cluster_EDS},
		EdsClusterConfig: &clusterv3.Cluster_EdsClusterConfig{EdsConfig: &corev3.ConfigSource{
			ResourceApiVersion:    corev3.ApiVersion_V3,
			ConfigSourceSpecifier: &corev3.ConfigSource_Ads{Ads: &corev3.AggregatedConfigSource{}},
		}},
		Metadata: metadata(&apilbv1.Policy{Affinity: xdsproto.AffinityToProto(s.Affinity)}),
	}
}

// LoadAssignment returns the EDS resource for clients that choose for
// themselves. Unhealthy members stay in it, marked, as a last resort.
func LoadAssignment(s snapshot.Snapshot) *endpointv3.ClusterLoadAssignment {
	return &endpointv3.ClusterLoadAssignment{
		ClusterName: s.Name,
		Endpoints:   []*endpointv3.LocalityLbEndpoints{locality(0, sorted(s))},
	}
}

func locality(priority uint32, members []snapshot.Member) *endpointv3.LocalityLbEndpoints {
	group := &endpointv3.LocalityLbEndpoints{
		Priority: priority,
		// gRPC ignores a group that has no locality or no weight.
		Locality:            &corev3.Locality{Region: xdsproto.MetadataKey},
		LoadBalancingWeight: wrapperspb.UInt32(1),
	}
	for _, m := range members {
		group.LbEndpoints = append(group.LbEndpoints, lbEndpoint(m))
	}
	return group
}

func lbEndpoint(m snapshot.Member) *endpointv3.LbEndpoint {
	return &endpointv3.LbEndpoint{
		HostIdentifier:      &endpointv3.LbEndpoint_Endpoint{Endpoint: &endpointv3.Endpoint{Address: socketAddress(m.Address)}},
		HealthStatus:        healthStatus(m.Health),
		LoadBalancingWeight: wrapperspb.UInt32(max(m.Weight, 1)),
		Metadata: metadata(&apilbv1.EndpointMetadata{
			Name: xdsproto.Text(m.Name), Node: xdsproto.Text(m.Node), Zone: xdsproto.Text(m.Zone), SpillPercent: m.SpillPercent,
			Reason: xdsproto.Text(m.Reason), Leader: m.Leader, HashWeight: m.HashWeight,
		}),
	}
}

// socketAddress returns the xDS form of a canonical "host:port".
func socketAddress(hostPort string) *corev3.Address {
	host, port := address.Split(hostPort)
	return &corev3.Address{Address: &corev3.Address_SocketAddress{SocketAddress: &corev3.SocketAddress{
		Address:       host,
		PortSpecifier: &corev3.SocketAddress_PortValue{PortValue: port},
	}}}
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
	return &corev3.Metadata{TypedFilterMetadata: map[string]*anypb.Any{xdsproto.MetadataKey: pack(m)}}
}

// pack wraps a message that this package built. Only invalid UTF-8 could make
// that fail, and the builders replace it.
func pack(m proto.Message) *anypb.Any {
	r, err := xdsproto.Encode(m)
	if err != nil {
		panic(err)
	}
	return r.Body
}

func sorted(s snapshot.Snapshot) []snapshot.Member {
	members := slices.SortedFunc(slices.Values(s.Members), func(a, b snapshot.Member) int {
		return cmp.Or(cmp.Compare(a.Address, b.Address), cmp.Compare(a.Name, b.Name))
	})
	return slices.CompactFunc(members, func(a, b snapshot.Member) bool { return a.Address == b.Address })
}

// Package parse reads the xDS resources that package build makes, and checks them.
// It takes the messages of apilb.xds.v1, which are the same as Envoy's on the wire.
package parse

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
)

// Cluster returns the affinity in a CDS resource, or the zero value if it
// has none. It reads nothing else: TLS settings from xDS are never trusted.
func Cluster(cluster *xdsv1.Cluster) (balancer.Affinity, error) {
	policy := &apilbv1.Policy{}
	if err := unpack(cluster.GetMetadata(), policy); err != nil {
		return "", err
	}
	return xdsproto.AffinityFromProto(policy.GetAffinity()), nil
}

// LoadAssignment returns the members in an EDS resource. It refuses the
// whole resource if it is empty or any endpoint is invalid.
func LoadAssignment(assignment *xdsv1.ClusterLoadAssignment) ([]snapshot.Member, error) {
	var members []snapshot.Member
	for i, group := range assignment.GetEndpoints() {
		for j, endpoint := range group.GetLbEndpoints() {
			if len(members) == snapshot.MaxMembers {
				return nil, fmt.Errorf("more than %d endpoints", snapshot.MaxMembers)
			}
			m, err := parseEndpoint(endpoint)
			if err == nil && slices.ContainsFunc(members, func(o snapshot.Member) bool { return o.Address == m.Address || o.Name == m.Name }) {
				err = fmt.Errorf("%s is listed twice", m.Name)
			}
			if err != nil {
				return nil, fmt.Errorf("endpoints[%d].lb_endpoints[%d]: %w", i, j, err)
			}
			m.Zone = cmp.Or(m.Zone, group.GetLocality().GetZone())
			members = append(members, m)
		}
	}
	if len(members) == 0 {
		return nil, errors.New("no endpoints: an empty list never replaces a good one")
	}
	return members, nil
}

func parseEndpoint(endpoint *xdsv1.LbEndpoint) (snapshot.Member, error) {
	hostPort, err := xdsproto.ParseAddress(endpoint.GetEndpoint().GetAddress().GetSocketAddress())
	if err != nil {
		return snapshot.Member{}, err
	}
	if ip, err := netip.ParseAddr(address.HostOf(hostPort)); err == nil && (ip.IsUnspecified() || ip.IsMulticast()) {
		return snapshot.Member{}, fmt.Errorf("%s is not the address of one machine", ip)
	}
	if weight := endpoint.GetLoadBalancingWeight(); weight != nil && weight.GetValue() == 0 {
		return snapshot.Member{}, errors.New("load_balancing_weight must be at least 1")
	}
	extra := &apilbv1.EndpointMetadata{}
	if err := unpack(endpoint.GetMetadata(), extra); err != nil {
		return snapshot.Member{}, err
	}
	return snapshot.Member{
		Address: hostPort,
		Reason:  extra.GetReason(),
		Leader:  extra.GetLeader(),
		Endpoint: balancer.Endpoint{
			Name:         cmp.Or(extra.GetName(), hostPort),
			Weight:       max(endpoint.GetLoadBalancingWeight().GetValue(), 1),
			HashWeight:   extra.GetHashWeight(),
			Health:       parseHealth(endpoint.GetHealthStatus()),
			Node:         extra.GetNode(),
			Zone:         extra.GetZone(),
			SpillPercent: extra.GetSpillPercent(),
		},
	}, nil
}

func parseHealth(status xdsv1.HealthStatus) balancer.Health {
	switch status {
	case xdsv1.HealthStatus_HEALTH_STATUS_HEALTHY, xdsv1.HealthStatus_HEALTH_STATUS_UNSPECIFIED:
		return balancer.Healthy
	case xdsv1.HealthStatus_HEALTH_STATUS_DRAINING:
		return balancer.Draining
	case xdsv1.HealthStatus_HEALTH_STATUS_DEGRADED:
		return balancer.Degraded
	default:
		return balancer.Unhealthy
	}
}

func unpack(md *xdsv1.Metadata, into proto.Message) error {
	packed := md.GetTypedFilterMetadata()[xdsproto.MetadataKey]
	if packed == nil {
		return nil
	}
	if err := packed.UnmarshalTo(into); err != nil {
		return fmt.Errorf("metadata %q: %w", xdsproto.MetadataKey, err)
	}
	return nil
}

package discovery

import (
	"context"
	"errors"
	"net"
	"strconv"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/ratelog"
)

// SliceName is the one EndpointSlice that counts, in the default namespace.
// Anyone who may create slices there could copy its label, but not its name.
const SliceName = "kubernetes"

// ErrNoEndpoints means that the apiservers do not publish themselves.
var ErrNoEndpoints = errors.New("EndpointSlice default/kubernetes is missing or empty: " +
	"if the apiservers run with --endpoint-reconciler-type=none, choose another --discovery")

// EndpointSlice follows the addresses that the apiservers publish, which are of the cluster's primary
// IP family. A killed server stays listed for about 20 s under --endpoint-reconciler-type=lease, and
// for good under master-count. That does no harm, since the probes find it unhealthy.
func EndpointSlice(client kubernetes.Interface) Source {
	return func(ctx context.Context, update func([]Member)) {
		empty := ratelog.New(ctx, "Found no apiservers; the last list stays")
		kube.Follow(ctx, client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault), kube.Follower[*discoveryv1.EndpointSlice]{
			Fields:  "metadata.name=" + SliceName,
			OnError: ratelog.New(ctx, "Cannot read EndpointSlice default/kubernetes"),
			OnChange: func(all []*discoveryv1.EndpointSlice) {
				var members []Member
				if len(all) > 0 {
					members = fromSlice(all[0])
				}
				update(members)
				if len(members) == 0 {
					empty(ErrNoEndpoints)
				}
			},
		})
	}
}

// Published reads the members from the EndpointSlice once. With none, the error is ErrNoEndpoints.
func Published(ctx context.Context, client kubernetes.Interface) ([]Member, error) {
	slice, err := client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).Get(ctx, SliceName, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	if members := fromSlice(slice); len(members) > 0 {
		return members, nil
	}
	return nil, ErrNoEndpoints
}

// Addresses returns each member's address.
func Addresses(members []Member) []string {
	var addresses []string
	for _, m := range members {
		addresses = append(addresses, m.Address)
	}
	return addresses
}

// fromSlice returns the ready members of an EndpointSlice.
func fromSlice(slice *discoveryv1.EndpointSlice) []Member {
	var port int32
	for _, p := range slice.Ports {
		if port == 0 || ptr.Deref(p.Name, "") == "https" {
			port = ptr.Deref(p.Port, 0)
		}
	}
	var members []Member
	for _, e := range slice.Endpoints {
		if len(e.Addresses) == 0 || !ptr.Deref(e.Conditions.Ready, true) {
			continue
		}
		// An endpoint's addresses are interchangeable, so the first will do.
		if hostPort, err := address.HostPort(net.JoinHostPort(e.Addresses[0], strconv.Itoa(int(port)))); err == nil {
			members = append(members, Member{Address: hostPort, Node: ptr.Deref(e.NodeName, ""), Zone: ptr.Deref(e.Zone, "")})
		}
	}
	return members
}

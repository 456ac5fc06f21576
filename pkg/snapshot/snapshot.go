// Package snapshot turns members and policy into xDS resources, and back. Its
// functions are pure: the same members in any order give the same bytes.
package snapshot

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
)

// The clusters. Each name is that of a Listener, a Cluster and a ClusterLoadAssignment.
const (
	// APIServers are the kube-apiservers.
	APIServers = "kube-apiserver"
	// Etcd are the voting members of the etcd cluster.
	Etcd = "etcd"
	// Replicas are the xds-servers that advertise themselves.
	Replicas = "xds-server"
)

// MaxMembers is the most members that a client accepts.
const MaxMembers = 256

// metadataKey is where apilb.v1 messages sit in typed_filter_metadata.
const metadataKey = "apilb"

// Member is one server as the control plane publishes it.
type Member struct {
	// Endpoint is what the choice needs. Its Load does not travel.
	balancer.Endpoint
	// Address is where to reach the server, as "host:port".
	Address string
	// Reason says why the server is not healthy.
	Reason string
	// Leader marks the leader of an etcd cluster.
	Leader bool
}

// Snapshot is everything that the control plane says of one cluster at one moment.
type Snapshot struct {
	// Name is the cluster's, such as APIServers.
	Name string
	// Affinity applies to clients that have not chosen their own.
	Affinity balancer.Affinity
	// Members may be in any order. Of two with one address, the first by name counts.
	Members []Member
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

func (s Snapshot) sorted() []Member {
	members := slices.SortedFunc(slices.Values(s.Members), func(a, b Member) int {
		return cmp.Or(cmp.Compare(a.Address, b.Address), cmp.Compare(a.Name, b.Name))
	})
	return slices.CompactFunc(members, func(a, b Member) bool { return a.Address == b.Address })
}

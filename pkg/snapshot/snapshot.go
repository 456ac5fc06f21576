// Package snapshot holds what the control plane says of a cluster, as plain values.
// Package build turns them into xDS resources, and package parse reads them back.
package snapshot

import "github.com/apilb/apilb/pkg/balancer"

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

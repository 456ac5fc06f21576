package xdsclient

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/balancer"
)

// avoidFor is how long a replica that failed is tried only after the others. It
// is also the least time between two moves away from a replica that works.
const avoidFor = 5 * time.Minute

// replicas chooses among the xds-servers in the bootstrap and those they advertise.
type replicas struct {
	config  Config
	learned []string
	failed  map[string]time.Time
	moved   time.Time
}

// best spreads clients by hashing their IDs. When all replicas have failed, it takes them in turn.
func (r *replicas) best() bootstrap.Server {
	servers := slices.Clone(r.config.Bootstrap.Servers)
	for _, hostPort := range r.learned {
		sibling, allowed := servers[0].Sibling(hostPort)
		if allowed && !slices.ContainsFunc(servers, func(s bootstrap.Server) bool { return s.Address == hostPort }) {
			servers = append(servers, sibling)
		}
	}
	var home string
	if r.config.HomeHost != nil {
		home = r.config.HomeHost()
	}
	endpoints := make([]balancer.Endpoint, len(servers))
	for i, s := range servers {
		endpoints[i].Name = s.Address
		if len(r.learned) > 0 && !slices.Contains(r.learned, s.Address) {
			// Likely another name for an advertised replica, which would count twice.
			endpoints[i].Health = balancer.Standby
		} else if address.HostOf(s.Address) == home {
			endpoints[i].Health = balancer.Degraded
		}
	}
	order := balancer.NewPicker(endpoints, balancer.AffinityClient, r.config.Identity.Client).Order()
	for hostPort, at := range r.failed {
		if time.Since(at) > avoidFor {
			delete(r.failed, hostPort)
		}
	}
	return servers[slices.MinFunc(order, func(i, j int) int {
		return r.failed[servers[i].Address].Compare(r.failed[servers[j].Address])
	})]
}

func (r *replicas) fail(s bootstrap.Server) { r.failed[s.Address] = time.Now() }

// shouldLeave reports whether to give up a working stream for a better replica.
func (r *replicas) shouldLeave(current bootstrap.Server) bool {
	delete(r.failed, current.Address)
	if time.Since(r.moved) < avoidFor || r.best().Address == current.Address {
		return false
	}
	r.moved = time.Now()
	return true
}

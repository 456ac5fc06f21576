package pool

import (
	"cmp"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
)

// Status describes one server at one moment.
type Status struct {
	Server *Server
	Target trust.Target
	// Advertised is the address that the control plane gave, or empty.
	Advertised string
	Health     balancer.Health
	Reason     string
	Weight     uint32
	Latency    time.Duration
	// Withdrawn servers are no longer picked, but may still have users.
	Withdrawn bool
	// Issued counts all requests so far. InFlight and Streams count the users that are open.
	Issued, InFlight, Streams int64
	// Pings counts the checks made.
	Pings int64
}

// Status describes the servers, in order of address.
func (p *Pool) Status() []Status {
	var all []Status
	for _, s := range p.view.Load().ranked {
		l := s.standing.Load()
		status := Status{
			Server: s, Target: l.target, Advertised: l.member.Address, Health: l.health, Weight: max(l.member.Weight, 1),
			Latency: s.Load.Latency(), Withdrawn: l.withdrawn,
			Issued: s.issued.Load(), InFlight: s.Load.InFlight(), Streams: s.openStreams(), Pings: s.pings.Load(),
		}
		if cause, detail := l.cause(); cause != "" {
			status.Reason = cause + ": " + detail
		}
		all = append(all, status)
	}
	slices.SortFunc(all, func(a, b Status) int { return cmp.Compare(a.Target.HostPort, b.Target.HostPort) })
	return all
}

package clientlb

import (
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

// Health ranks a server in the client's eyes. Lower is better.
type Health = balancer.Health

// The ranks, best first. Package balancer describes each.
const (
	Healthy   = balancer.Healthy
	Draining  = balancer.Draining
	Degraded  = balancer.Degraded
	Standby   = balancer.Standby
	Unhealthy = balancer.Unhealthy
	Dead      = balancer.Dead
)

// Status is the client's own view at one moment.
type Status struct {
	// Affinity is the mode in force.
	Affinity Affinity
	// Preferred is the URL of the server that gets all requests under
	// AffinityClient and AffinityLocal. Under the others it is one of the healthiest.
	Preferred string
	// Servers are in order of address.
	Servers []ServerStatus
	// ControlPlane is the zero value if there is no bootstrap.
	ControlPlane ControlPlaneStatus
}

// ServerStatus describes one apiserver.
type ServerStatus struct {
	// URL is where requests for it go.
	URL string
	// Address is its host and port, as logs, metrics and errors name it.
	Address string
	// Advertised is true if the control plane or the saved state named it.
	Advertised bool
	// Health merges the control plane's verdict with the client's.
	Health Health
	// Reason says why it is not healthy, for people to read.
	Reason string
	// Weight is its share. Only its ratio to the others' has a meaning.
	Weight uint32
	// Latency is the usual time of a GET, or zero if none has been made.
	Latency time.Duration
	// Requests counts those sent to it, with repeats and hedges.
	Requests int64
	// Pings counts the client's own checks of it, which Requests leaves out.
	Pings int64
	// InFlight counts open requests, and Watches open watches and logs.
	InFlight, Watches int64
}

// ControlPlaneStatus describes the xDS stream.
type ControlPlaneStatus struct {
	// Server is the xds-server in use, or being tried.
	Server string
	// Connected is true while a stream that has brought endpoints is open.
	Connected bool
	// Version is that of the endpoints last accepted.
	Version string
	// Err is why the last stream ended or the last update was rejected, or nil.
	Err error
}

// Status returns the client's view. It does no I/O.
func (b *Balancer) Status() Status {
	xds := b.client.Feed.Status()
	status := Status{
		Affinity:     b.client.Pool.Affinity(),
		Preferred:    b.client.Transport.Home().Target().String(),
		ControlPlane: ControlPlaneStatus{Server: xds.Server, Connected: xds.Connected, Version: xds.Version, Err: xds.Err},
	}
	for _, s := range b.client.Transport.Status() {
		if !s.Withdrawn {
			status.Servers = append(status.Servers, ServerStatus{
				URL: s.Target.String(), Address: s.Target.HostPort, Advertised: s.Advertised != "", Health: s.Health, Reason: s.Reason, Weight: s.Weight,
				Latency: s.Latency, Requests: s.Issued, Pings: s.Pings, InFlight: s.InFlight, Watches: s.Streams,
			})
		}
	}
	return status
}

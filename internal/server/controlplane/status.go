package controlplane

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/history"
	"github.com/apilb/apilb/internal/server/xdsserver"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const maxListedClients = 1000

// GetStatus implements the status service.
func (c *ControlPlane) GetStatus(_ context.Context, req *apilbv1.GetStatusRequest) (*apilbv1.GetStatusResponse, error) {
	rules, _ := c.currentPolicy()
	resp := &apilbv1.GetStatusResponse{
		Version:     c.XDS.Version(snapshot.APIServers),
		Affinity:    xdsproto.AffinityToProto(rules.Affinity),
		Servers:     c.describe(c.apiservers),
		EtcdMembers: c.describe(c.etcd),
		Warnings:    c.warnings(),
		History:     c.history.Newest(int(min(req.GetMaxChanges(), history.Limit))),

		AdvertisedAddress: c.config.Advertise, Instance: c.instance,
	}
	resp.LostServers = c.describeLost(resp.GetServers())
	resp.ProbeExempt = c.surveyor.Latest().ProbeExempt()
	c.mu.Lock()
	resp.Replicas = c.replicas
	if c.policyErr != nil {
		resp.PolicyError = c.policyErr.Error()
	}
	c.mu.Unlock()

	clients := c.XDS.Clients()
	attention := func(client xdsserver.Client) int {
		return slices.Index([]bool{client.Rejection != "", !client.UpToDate, true}, true)
	}
	slices.SortFunc(clients, func(a, b xdsserver.Client) int {
		return cmp.Or(cmp.Compare(attention(a), attention(b)), cmp.Compare(a.ID, b.ID), cmp.Compare(a.Peer, b.Peer))
	})
	for _, client := range clients {
		resp.ClientCount++
		if !client.UpToDate {
			resp.StaleClientCount++
		}
		if resp.GetClientCount() <= min(req.GetMaxClients(), maxListedClients) {
			resp.Clients = append(resp.Clients, &apilbv1.ClientStatus{
				Id: client.ID, Kind: client.Kind, Peer: client.Peer, UpToDate: client.UpToDate, Rejection: client.Rejection,
				Affinity: xdsproto.AffinityToProto(client.Effective(rules.Affinity)), Connected: timestamppb.New(client.Connected),
				Servers: c.describeLoads(client),
			})
		}
	}
	return resp, nil
}

func (c *ControlPlane) describeWithoutLoad(now time.Time, p *pipeline) (all []*apilbv1.ServerStatus) {
	servers := p.view()
	for _, s := range servers {
		status := &apilbv1.ServerStatus{
			Name: s.Name, Address: s.Address, Node: s.Node, Zone: s.Zone, Leader: s.Leader,
			Health: healthToProto(s.verdict.Health), Reason: s.verdict.Reason, Latency: durationpb.New(s.verdict.Latency),
			Draining: s.draining, DrainOwner: s.drainOwner, DrainReason: s.drainReason, OperatorWeight: s.operator, Weight: s.HashWeight,
			Since: timestampOrNil(s.since), CertificateExpiry: timestampOrNil(s.verdict.Certificate.NotAfter),
		}
		all = append(all, status)
	}
	if p == c.apiservers {
		found := c.surveyor.Latest()
		for i, problems := range c.problems(now, servers) {
			all[i].Problems = problems
			found.Describe(all[i])
			notBeforeStart(all[i], c.past)
		}
	}
	return all
}

func timestampOrNil(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return timestamppb.New(t)
}

func (c *ControlPlane) describe(p *pipeline) []*apilbv1.ServerStatus {
	all := c.describeWithoutLoad(time.Now(), p)
	if len(all) == 0 {
		return nil
	}
	byAddress := map[string]*apilbv1.ServerStatus{}
	for _, status := range all {
		byAddress[status.GetAddress()] = status
	}
	for _, load := range c.XDS.Loads(p.name) {
		if status := byAddress[load.Address]; status != nil {
			status.RequestRate += load.Rate
			status.RequestsInFlight += load.InFlight
			status.OpenStreams += load.Streams
		}
	}
	for _, status := range all {
		status.RequestRate = math.Round(status.GetRequestRate()*100) / 100
	}
	return all
}

func (c *ControlPlane) describeLoads(client xdsserver.Client) []*apilbv1.ClientLoad {
	var all []*apilbv1.ClientLoad
	for _, load := range client.Loads {
		if name := c.nameOf(load.Cluster, load.Address); name != "" {
			all = append(all, &apilbv1.ClientLoad{Name: name, RequestRate: math.Round(load.Rate*100) / 100, RequestsInFlight: load.InFlight, OpenStreams: load.Streams})
		}
	}
	slices.SortFunc(all, func(a, b *apilbv1.ClientLoad) int {
		return cmp.Or(cmp.Compare(b.GetRequestRate(), a.GetRequestRate()), cmp.Compare(b.GetOpenStreams(), a.GetOpenStreams()), cmp.Compare(a.GetName(), b.GetName()))
	})
	return all
}

// nameOf returns the name of the server that clients were given an address for, or "".
func (c *ControlPlane) nameOf(cluster, address string) string {
	for _, p := range []*pipeline{c.apiservers, c.etcd} {
		for _, s := range p.view() {
			if p.name == cluster && s.Address == address {
				return s.Name
			}
		}
	}
	if keeper := c.apiservers.roster; keeper != nil && cluster == snapshot.APIServers {
		// The report of a failover may come after the server has gone.
		for name := range keeper.Roster() {
			if c.config.AddressMap.Apply(name) == address {
				return name
			}
		}
	}
	return ""
}

// describeLost leaves out the members that its caller describes, so that no server is given twice.
func (c *ControlPlane) describeLost(members []*apilbv1.ServerStatus) []*apilbv1.ServerStatus {
	if c.apiservers.roster == nil {
		return nil
	}
	rules, _ := c.currentPolicy()
	var all []*apilbv1.ServerStatus
	for _, s := range c.apiservers.roster.Lost() {
		if slices.ContainsFunc(members, func(m *apilbv1.ServerStatus) bool { return m.GetName() == s.Name }) {
			continue
		}
		weight, drained := rules.For(s.Name, s.Node)
		owner, reason := rules.DrainOf(s.Name, s.Node)
		all = append(all, &apilbv1.ServerStatus{
			Name: s.Name, Address: c.config.AddressMap.Apply(s.Name), Node: s.Node, Zone: s.Zone,
			Health: apilbv1.Health_HEALTH_UNHEALTHY, Reason: s.Cause, Since: timestamppb.New(s.Failed), Lost: timestamppb.New(s.Left),
			Draining: drained, DrainOwner: owner, DrainReason: reason, OperatorWeight: cmp.Or(weight, policy.DefaultWeight),
		})
	}
	return all
}

func healthToProto(h balancer.Health) apilbv1.Health {
	switch h {
	case balancer.Healthy:
		return apilbv1.Health_HEALTH_HEALTHY
	case balancer.Degraded:
		return apilbv1.Health_HEALTH_DEGRADED
	default:
		return apilbv1.Health_HEALTH_UNHEALTHY
	}
}

// Servers describes the apiservers, without the cost of describing the clients.
func (c *ControlPlane) Servers() []*apilbv1.ServerStatus { return c.describe(c.apiservers) }

// Healthy reports whether any apiserver works, if slowly.
func (c *ControlPlane) Healthy() bool {
	return slices.ContainsFunc(c.apiservers.view(), func(s server) bool { return s.verdict.Health != balancer.Unhealthy })
}

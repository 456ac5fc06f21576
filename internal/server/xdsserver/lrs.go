package xdsserver

import (
	"slices"
	"sync/atomic"
	"time"

	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/snapshot"
)

const (
	// A client reports every minReportInterval, or less often in a large fleet,
	// so that a replica gets about reportsPerSecond.
	minReportInterval = 2 * time.Second
	maxReportInterval = 30 * time.Second
	reportsPerSecond  = 250
	// Figures above these are cut down to them. No one client could reach them.
	maxRate = 100_000
	maxOpen = 100_000
)

// Load is one client's last report on one server.
type Load struct {
	Cluster string
	// Address is the server's, as published.
	Address string
	// Rate is in requests a second. It leaves out those that a sidecar passes through, which nobody can count.
	Rate float64
	// Demand is what weights even out. It is the rate or, since that may be only a
	// part of a sidecar's load, one for each request and connection that a sidecar has open.
	Demand float64
	// InFlight counts open requests, and Streams open watches and connections.
	InFlight, Streams uint64
}

type reporter struct{ last atomic.Pointer[report] }

// origin ties a client's load reports to its ADS stream. A process may hold many clients with one ID, each with its own connection.
type origin struct{ id, peer string }

type report struct {
	origin  origin
	expires time.Time
	loads   []Load
	// home is the server that the client prefers, with no load.
	home Load
}

// Loads returns the reports on a cluster that are still current.
func (s *Server) Loads(cluster string) []Load {
	var loads []Load
	for _, r := range s.reports() {
		for _, load := range r.loads {
			if load.Cluster == cluster {
				loads = append(loads, load)
			}
		}
	}
	return loads
}

func (s *Server) reports() []*report {
	s.mu.Lock()
	defer s.mu.Unlock()
	current, now := make([]*report, 0, len(s.reporters)), time.Now()
	for r := range s.reporters {
		if last := r.last.Load(); last != nil && now.Before(last.expires) {
			current = append(current, last)
		}
	}
	return current
}

// StreamLoadStats collects one client's load reports.
func (s *Server) StreamLoadStats(g lrsv3.LoadReportingService_StreamLoadStatsServer) error {
	r := &reporter{}
	leave, err := admit(s, g, s.reporters, r)
	if err != nil {
		return err
	}
	defer leave()
	first, err := g.Recv()
	if err != nil {
		return s.endOf(g, err)
	}
	identity := xdsnode.Parse(first.GetNode())
	from := origin{identity.ID, peerOf(g)}
	interval := min(max(time.Duration(s.ClientCount())*time.Second/reportsPerSecond, minReportInterval), maxReportInterval)
	response := &lrsv3.LoadStatsResponse{
		Clusters:                  []string{snapshot.APIServers, snapshot.Etcd},
		LoadReportingInterval:     durationpb.New(interval),
		ReportEndpointGranularity: true,
	}
	err = g.Send(response)
	var home Load
	limiter := rate.NewLimiter(requestRate, requestBurst)
	for err == nil {
		var req *lrsv3.LoadStatsRequest
		if req, err = g.Recv(); err != nil {
			break
		}
		if !limiter.Allow() {
			return s.refuse(g, "a stream may send at most %d load reports a second", requestRate)
		}
		if entries(req) > maxReportEntries {
			return s.refuse(g, "a load report may have at most %d entries", maxReportEntries)
		}
		if news := s.takeNews(req, identity.ID); news != nil {
			home = Load{Cluster: xdsnode.Clip(req.GetClusterStats()[0].GetClusterName()), Address: xdsnode.Clip(news.GetHome())}
			if len(news.GetFailovers()) > 0 {
				err = g.Send(response)
			}
		}
		r.last.Store(&report{origin: from, home: home, expires: time.Now().Add(3 * interval), loads: parseReport(req, identity, s.state.Load())})
	}
	return s.endOf(g, err)
}

func entries(req *lrsv3.LoadStatsRequest) int {
	n := len(req.GetClusterStats())
	for _, stats := range req.GetClusterStats() {
		for _, group := range stats.GetUpstreamLocalityStats() {
			n += 1 + len(group.GetUpstreamEndpointStats())
		}
	}
	return n
}

// parseReport keeps one entry for each known server, so that a client cannot
// pass for many, or make the server remember addresses of its own invention.
func parseReport(req *lrsv3.LoadStatsRequest, client xdsnode.Identity, s *state) []Load {
	var loads []Load
	for _, stats := range req.GetClusterStats() {
		index := clusterIndex(stats.GetClusterName())
		if index < 0 || s.clusters[index] == nil {
			continue
		}
		seconds := max(stats.GetLoadReportInterval().AsDuration(), time.Second).Seconds()
		for _, group := range stats.GetUpstreamLocalityStats() {
			for _, endpoint := range group.GetUpstreamEndpointStats() {
				load := parseLoad(endpoint, client, seconds)
				load.Cluster = clusterNames[index]
				known := slices.ContainsFunc(s.clusters[index].snapshot.Members, func(m snapshot.Member) bool { return m.Address == load.Address })
				if known && !slices.ContainsFunc(loads, func(l Load) bool { return l.Cluster == load.Cluster && l.Address == load.Address }) {
					loads = append(loads, load)
				}
			}
		}
	}
	return loads
}

func parseLoad(stats *endpointv3.UpstreamEndpointStats, client xdsnode.Identity, seconds float64) Load {
	var load Load
	load.Address, _ = xdsproto.ParseAddress(stats.GetAddress().GetSocketAddress())
	open := min(stats.GetTotalRequestsInProgress(), maxOpen)
	load.Rate = min(float64(stats.GetTotalIssuedRequests())/seconds, maxRate)
	for _, m := range stats.GetLoadMetricStats() {
		// NaN fails the comparison too.
		if value := m.GetTotalMetricValue(); m.GetMetricName() == xdsnode.StreamsMetric && value > 0 {
			load.Streams = uint64(min(value, float64(open)))
		}
	}
	if client.Kind == xdsnode.KindEnvoy {
		// Its tcp_proxy reports each connection as a request.
		load.Streams, load.Rate = open, 0
	}
	load.InFlight, load.Demand = open-load.Streams, load.Rate
	if client.Sidecar() {
		load.Demand = float64(open)
	}
	return load
}

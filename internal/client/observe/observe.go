// Package observe has the metrics that clientlb and apilb proxy share.
package observe

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/apilb/apilb/internal/client/feed"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/transport"
	"github.com/apilb/apilb/internal/program/metric"
	"github.com/apilb/apilb/pkg/balancer"
)

// Client is one client's metrics.
type Client struct {
	// Counters are for the options of all the client's transports, and outlive each.
	Counters  transport.Counters
	failovers *prometheus.CounterVec
}

// New returns metrics that have counted nothing.
func New() *Client {
	return &Client{failovers: prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "apilb_client_failovers_total", Help: "Times that the client left a server that it was using. The cause is rejecting, shedding, slow, suspect, " +
			"unready, unreachable, untrusted, no_storage or silent if it found out itself, and else withdrawn, draining, degraded or unhealthy.",
	}, []string{"cause"})}
}

// Failover is for a pool's OnFailover.
func (c *Client) Failover(_, cause string) { c.failovers.WithLabelValues(cause).Inc() }

// Collectors read the servers, and whether the feed is connected, when scraped.
func (c *Client) Collectors(servers func() []pool.Status, f *feed.Feed) []prometheus.Collector {
	return []prometheus.Collector{
		c.failovers,
		metric.Gauge("apilb_client_server_healthy", "Whether a server is healthy in the client's view.",
			PerServer(servers, func(s pool.Status) float64 { return metric.Bool(s.Health == balancer.Healthy) }), "server"),
		metric.Gauge("apilb_client_xds_connected", "Whether the client has a stream from the control plane.",
			func(emit metric.Emit) { emit(metric.Bool(f.Status().Connected)) }),
		metric.Counter("apilb_client_requests_total", "Requests sent to a server, with repeats and hedges. A proxy counts only those that it reads.",
			PerServer(servers, func(s pool.Status) float64 { return float64(s.Issued) }), "server"),
		metric.Counter("apilb_client_retries_total", "Requests sent again after a server failed or refused them, with second copies of conditional writes.", metric.Int(&c.Counters.Retries)),
		metric.Counter("apilb_client_hedges_total", "Reads sent to a second server while the first had not answered.", metric.Int(&c.Counters.Hedges)),
		metric.Counter("apilb_client_watch_moves_total", "Watches that were resumed on another connection.", metric.Int(&c.Counters.WatchMoves)),
		metric.Counter("apilb_client_outcomes_unknown_total", "Writes that ended with an unknown outcome.", metric.Int(&c.Counters.OutcomesUnknown)),
	}
}

// PerServer is the source of a metric whose label is a server's address.
func PerServer(servers func() []pool.Status, value func(pool.Status) float64) metric.Source {
	return func(emit metric.Emit) {
		for _, s := range servers() {
			if !s.Withdrawn {
				emit(value(s), s.Target.HostPort)
			}
		}
	}
}

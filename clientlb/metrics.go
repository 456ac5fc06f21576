package clientlb

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/apilb/apilb/internal/program/metric"
)

// metrics reads the balancer's own counters when scraped, so a request pays nothing for them.
type metrics struct {
	failovers  *prometheus.CounterVec
	unregister func()
}

func newMetrics() *metrics {
	return &metrics{unregister: func() {}, failovers: prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "apilb_client_failovers_total", Help: "Times that the client left a server that it was using. The cause is rejecting, shedding, slow, suspect, " +
			"unready, unreachable, untrusted, no_storage or silent if it found out itself, and else withdrawn, draining, degraded or unhealthy.",
	}, []string{"cause"})}
}

func (m *metrics) failover(_, cause string) { m.failovers.WithLabelValues(cause).Inc() }

func (m *metrics) register(b *Balancer, registerer prometheus.Registerer) error {
	if registerer == nil {
		return nil
	}
	counters := &b.transport.Counters
	perServer := func(value func(ServerStatus) float64) metric.Source {
		return func(emit metric.Emit) {
			for _, s := range b.Status().Servers {
				emit(value(s), s.Address)
			}
		}
	}
	// A registry is a collector too, so that all are registered or none is.
	set := prometheus.NewRegistry()
	set.MustRegister(
		m.failovers,
		metric.Counter("apilb_client_requests_total", "Requests sent to a server, with repeats and hedges.",
			perServer(func(s ServerStatus) float64 { return float64(s.Requests) }), "server"),
		metric.Gauge("apilb_client_watches", "Watches and logs open on a server.",
			perServer(func(s ServerStatus) float64 { return float64(s.Watches) }), "server"),
		metric.Gauge("apilb_client_server_healthy", "Whether a server is healthy in the client's view.",
			perServer(func(s ServerStatus) float64 { return metric.Bool(s.Health == Healthy) }), "server"),
		metric.Counter("apilb_client_retries_total", "Requests sent again after a server failed or refused them, with second copies of conditional writes.", metric.Int(&counters.Retries)),
		metric.Counter("apilb_client_hedges_total", "Reads sent to a second server while the first had not answered.", metric.Int(&counters.Hedges)),
		metric.Counter("apilb_client_watch_moves_total", "Watches that were resumed on another connection.", metric.Int(&counters.WatchMoves)),
		metric.Counter("apilb_client_outcomes_unknown_total", "Writes that ended with an unknown outcome.", metric.Int(&counters.OutcomesUnknown)),
		metric.Gauge("apilb_client_xds_connected", "Whether the client has a stream from the control plane.",
			func(emit metric.Emit) { emit(metric.Bool(b.feed.Status().Connected)) }),
	)
	if err := registerer.Register(set); err != nil {
		return fmt.Errorf("option Registerer: %w; give each balancer a label with prometheus.WrapRegistererWith", err)
	}
	m.unregister = func() { registerer.Unregister(set) }
	return nil
}

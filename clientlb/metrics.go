package clientlb

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/apilb/apilb/internal/client/observe"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/program/metric"
)

// metrics reads the balancer's own counters when scraped, so a request pays nothing for them.
type metrics struct {
	*observe.Client
	unregister func()
}

func newMetrics() *metrics {
	return &metrics{Client: observe.New(), unregister: func() {}}
}

func (m *metrics) register(b *Balancer, registerer prometheus.Registerer) error {
	if registerer == nil {
		return nil
	}
	servers, counters := b.client.Transport.Status, &b.client.Transport.Counters
	// A registry is a collector too, so that all are registered or none is.
	set := prometheus.NewRegistry()
	set.MustRegister(m.Collectors(servers, b.client.Feed)...)
	set.MustRegister(
		metric.Counter("apilb_client_requests_total", "Requests sent to a server, with repeats and hedges.",
			observe.PerServer(servers, func(s pool.Status) float64 { return float64(s.Issued) }), "server"),
		metric.Gauge("apilb_client_watches", "Watches and logs open on a server.",
			observe.PerServer(servers, func(s pool.Status) float64 { return float64(s.Streams) }), "server"),
		metric.Counter("apilb_client_retries_total", "Requests sent again after a server failed or refused them, with second copies of conditional writes.", metric.Int(&counters.Retries)),
		metric.Counter("apilb_client_hedges_total", "Reads sent to a second server while the first had not answered.", metric.Int(&counters.Hedges)),
		metric.Counter("apilb_client_watch_moves_total", "Watches that were resumed on another connection.", metric.Int(&counters.WatchMoves)),
		metric.Counter("apilb_client_outcomes_unknown_total", "Writes that ended with an unknown outcome.", metric.Int(&counters.OutcomesUnknown)),
	)
	if err := registerer.Register(set); err != nil {
		return fmt.Errorf("option Registerer: %w; give each balancer a label with prometheus.WrapRegistererWith", err)
	}
	m.unregister = func() { registerer.Unregister(set) }
	return nil
}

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
	servers := b.client.Transport.Status
	// A registry is a collector too, so that all are registered or none is.
	set := prometheus.NewRegistry()
	set.MustRegister(m.Collectors(servers, b.client.Feed)...)
	set.MustRegister(
		metric.Gauge("apilb_client_watches", "Watches and logs open on a server.",
			observe.PerServer(servers, func(s pool.Status) float64 { return float64(s.Streams) }), "server"),
	)
	if err := registerer.Register(set); err != nil {
		return fmt.Errorf("option Registerer: %w; give each balancer a label with prometheus.WrapRegistererWith", err)
	}
	m.unregister = func() { registerer.Unregister(set) }
	return nil
}

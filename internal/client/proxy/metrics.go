package proxy

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/apilb/apilb/internal/client/observe"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/program/metric"
)

// cut is why the proxy itself closes a connection.
type cut uint8

const (
	serverFailed cut = iota
	serverLeft
	rebalanced
	stopped
	cuts
)

func (c cut) String() string { return [cuts]string{"failed", "leaving", "rebalanced", "stopping"}[c] }

type counters struct {
	cut     [cuts]atomic.Int64
	refused atomic.Int64
}

// Metrics returns those that a library has no use for.
func (p *Proxy) Metrics() []prometheus.Collector {
	return []prometheus.Collector{
		metric.Gauge("apilb_proxy_connections", "Connections passed through to a server, and watches that are read from it.",
			observe.PerServer(p.Pool.Status, func(s pool.Status) float64 { return float64(s.Streams) }), "server"),
		metric.Counter("apilb_proxy_connections_closed_total", "Passed connections that the proxy closed. The cause is failed, leaving (a drain, or a slow server), rebalanced or stopping.",
			func(emit metric.Emit) {
				for why := range cuts {
					emit(float64(p.counters.cut[why].Load()), why.String())
				}
			}, "cause"),
		metric.Counter("apilb_proxy_connections_refused_total", "Connections reset because no server answered, pods were at their limit, or the proxy was out of files.", metric.Int(&p.counters.refused)),
	}
}

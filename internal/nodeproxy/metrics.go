package nodeproxy

import (
	"context"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/apilb/apilb/internal/client/feed"
	"github.com/apilb/apilb/internal/client/observe"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/proxy"
	"github.com/apilb/apilb/internal/program/metric"
	"github.com/apilb/apilb/internal/program/probe"
	"github.com/apilb/apilb/internal/program/version"
	"github.com/apilb/apilb/pkg/balancer"
)

// Metrics returns all of apilb proxy's own.
func Metrics(p *proxy.Proxy, client *observe.Client, f *feed.Feed) []prometheus.Collector {
	return slices.Concat(p.Metrics(), client.Collectors(p.Pool.Status, f), []prometheus.Collector{
		metric.Gauge("apilb_build_info", "Always 1, labelled with the version.", func(emit metric.Emit) { emit(1, version.String()) }, "version"),
	})
}

// serveMetrics serves /metrics, /livez and /readyz until the result is closed.
func serveMetrics(ctx context.Context, listener net.Listener, servers *pool.Pool, own []prometheus.Collector) *http.Server {
	mux := probe.Routes(
		probe.Check{Name: "apiservers", OK: func() bool { home := servers.Home(); return home != nil && home.Health() < balancer.Unhealthy }},
		probe.Check{Name: "shutdown", OK: func() bool { return ctx.Err() == nil }},
	)
	registry := prometheus.NewRegistry()
	registry.MustRegister(append(own, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))...)
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	go func() { _ = server.Serve(listener) }()
	return server
}

package cli

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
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

// listenForClients takes the socket that systemd holds, if there is one. Connections wait in it during a restart.
func listenForClients(ctx context.Context, address string) (net.Listener, error) {
	inherited, err := activation.Listeners()
	switch {
	case err != nil:
		return nil, err
	case len(inherited) == 0:
		return listenOn(ctx, "--listen", address)
	}
	if tcp, is := inherited[0].(*net.TCPListener); is && len(inherited) == 1 {
		return tcp, nil
	}
	return nil, fmt.Errorf("systemd passed %d sockets: the socket unit must have one ListenStream, with a TCP address", len(inherited))
}

func listenOn(ctx context.Context, flag, address string) (net.Listener, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return listener, nil
}

// ProxyMetrics returns all of apilb proxy's own.
func ProxyMetrics(p *proxy.Proxy, client *observe.Client, f *feed.Feed) []prometheus.Collector {
	return slices.Concat(p.Metrics(), client.Collectors(p.Pool, func() *feed.Feed { return f }), []prometheus.Collector{
		metric.Gauge("apilb_build_info", "Always 1, labelled with the version.", func(emit metric.Emit) { emit(1, version.String()) }, "version"),
	})
}

// serveProxyMetrics serves /metrics, /livez and /readyz until the result is closed.
func serveProxyMetrics(ctx context.Context, listener net.Listener, servers *pool.Pool, own []prometheus.Collector) *http.Server {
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

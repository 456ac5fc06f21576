package controlplane

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/apilb/apilb/internal/program/metric"
	"github.com/apilb/apilb/internal/program/version"
	"github.com/apilb/apilb/internal/server/weights"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Metrics returns the replica's metrics.
func (c *ControlPlane) Metrics() []prometheus.Collector {
	perServer := func(name, help string, value func(*apilbv1.ServerStatus) float64) prometheus.Collector {
		return metric.Gauge(name, help, func(emit metric.Emit) {
			members := c.describe(c.apiservers)
			for _, s := range append(members, c.describeLost(members)...) {
				emit(value(s), snapshot.APIServers, s.GetName())
			}
			for _, s := range c.describe(c.etcd) {
				emit(value(s), snapshot.Etcd, s.GetName())
			}
		}, "xds_cluster", "server")
	}
	counters := &c.XDS.Counters
	return []prometheus.Collector{
		metric.Gauge("apilb_build_info", "Always 1, labelled with the version.", func(emit metric.Emit) { emit(1, version.String()) }, "version"),
		perServer("apilb_server_healthy", "Whether a server passes its probes, and is not far slower than its peers.",
			func(s *apilbv1.ServerStatus) float64 {
				return metric.Bool(s.GetHealth() == apilbv1.Health_HEALTH_HEALTHY)
			}),
		perServer("apilb_server_lost", "Whether an apiserver has left the members, and has not been replaced or forgotten.",
			func(s *apilbv1.ServerStatus) float64 { return metric.Bool(s.GetLost() != nil) }),
		perServer("apilb_server_health_changed_timestamp_seconds", "When a server's health last changed.",
			func(s *apilbv1.ServerStatus) float64 { return float64(s.GetSince().GetSeconds()) }),
		perServer("apilb_server_draining", "Whether the policy drains a server.",
			func(s *apilbv1.ServerStatus) float64 { return metric.Bool(s.GetDraining()) }),
		perServer("apilb_server_weight", "A server's weight after slow start and feedback, in the policy's units.",
			func(s *apilbv1.ServerStatus) float64 { return float64(s.GetWeight()) / weights.Scale }),
		perServer("apilb_server_probe_latency_seconds", "The median time of the last five consistent reads from a server.",
			func(s *apilbv1.ServerStatus) float64 { return s.GetLatency().AsDuration().Seconds() }),
		perServer("apilb_server_reported_requests_per_second", "Requests a second to a server, as this replica's clients report them.",
			(*apilbv1.ServerStatus).GetRequestRate),
		perServer("apilb_server_reported_streams", "Watches and sidecar connections open on a server, as this replica's clients report them.",
			func(s *apilbv1.ServerStatus) float64 { return float64(s.GetOpenStreams()) }),
		metric.Gauge("apilb_server_problem", "1 while an apiserver has a kind of problem, though it may pass /readyz.",
			c.perKind(func(s *apilbv1.ServerStatus) []string { return kindsOf(s.GetProblems(), "PROBLEM_KIND_") }), "xds_cluster", "server", "kind"),
		metric.Gauge("apilb_server_differs", "1 while an apiserver is unlike the others in some way.",
			c.perKind(func(s *apilbv1.ServerStatus) []string { return kindsOf(s.GetDifferences(), "DIFFERENCE_KIND_") }), "xds_cluster", "server", "kind"),
		metric.Gauge("apilb_server_certificate_expiry_timestamp_seconds", "When the certificate that an apiserver last proved itself with expires.",
			c.serverExpiries, "xds_cluster", "server"),
		metric.Gauge("apilb_policy_valid", "Whether the policy ConfigMap, if there is one, is in force.", func(emit metric.Emit) {
			c.mu.Lock()
			defer c.mu.Unlock()
			emit(metric.Bool(c.policyErr == nil))
		}),
		metric.Gauge("apilb_write_endpoints_standing_back", "Whether write-back has stopped because something else writes the endpoints.",
			func(emit metric.Emit) { emit(metric.Bool(c.writer != nil && c.writer.StandingBack())) }),
		metric.Gauge("apilb_xds_clients", "Open ADS streams.", func(emit metric.Emit) { emit(float64(c.XDS.ClientCount())) }),
		metric.Counter("apilb_xds_updates_total", "Snapshots that differed from the one before.", metric.Int(&counters.Updates)),
		metric.Counter("apilb_xds_responses_total", "Responses sent to clients.", metric.Int(&counters.Responses)),
		metric.Counter("apilb_xds_nacks_total", "Responses that a client rejected.", metric.Int(&counters.NACKs)),
		metric.Counter("apilb_xds_refusals_total", "Streams, connections and tokens refused for passing a limit.", metric.Int(&counters.Refusals)),
		c.failovers,
		metric.Gauge("apilb_certificate_expiry_timestamp_seconds", `When xds-server's "serving" certificate expires, and the one in its "kubeconfig".`,
			c.certificateExpiries, "certificate"),
	}
}

// perKind has a series only for the kinds that an apiserver has.
func (c *ControlPlane) perKind(kinds func(*apilbv1.ServerStatus) []string) metric.Source {
	return func(emit metric.Emit) {
		for _, s := range c.describeWithoutLoad(time.Now(), c.apiservers) {
			for _, kind := range kinds(s) {
				emit(1, snapshot.APIServers, s.GetName(), kind)
			}
		}
	}
}

// kindsOf returns each kind once, as a label's value.
func kindsOf[K fmt.Stringer, T interface{ GetKind() K }](items []T, prefix string) (kinds []string) {
	for _, item := range items {
		kinds = append(kinds, strings.ToLower(strings.TrimPrefix(item.GetKind().String(), prefix)))
	}
	slices.Sort(kinds)
	return slices.Compact(kinds)
}

func newFailoverCounter() *prometheus.CounterVec {
	counter := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "apilb_xds_failovers_total", Help: "Failovers that this replica's clients have reported.",
	}, []string{"cause"})
	// A series that starts at 1 has no increase.
	for cause := range failoverCauses {
		counter.WithLabelValues(cause)
	}
	return counter
}

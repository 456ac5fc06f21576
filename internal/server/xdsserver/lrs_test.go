package xdsserver

import (
	"testing"

	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"

	"github.com/apilb/apilb/internal/xds/xdsnode"
)

func TestOnlyRequestsCountAsRequests(t *testing.T) {
	stats := &endpointv3.UpstreamEndpointStats{
		TotalIssuedRequests: 6, TotalRequestsInProgress: 25,
		LoadMetricStats: []*endpointv3.EndpointLoadMetricStats{{MetricName: xdsnode.StreamsMetric, TotalMetricValue: 24}},
	}
	for kind, want := range map[string]Load{
		"clientlb":        {Rate: 3, Demand: 3, InFlight: 1, Streams: 24},
		xdsnode.KindProxy: {Rate: 3, Demand: 25, InFlight: 1, Streams: 24},
		xdsnode.KindEnvoy: {Demand: 25, Streams: 25},
	} {
		got := parseLoad(stats, xdsnode.Identity{Kind: kind}, 2)
		if got.Address = ""; got != want {
			t.Errorf("%s: got %+v, want %+v", kind, got, want)
		}
	}
}

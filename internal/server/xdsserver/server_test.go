package xdsserver_test

import (
	"context"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	adsv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	first, second = testxds.Member("192.0.2.1:1"), testxds.Member("192.0.2.2:1")
	ours          = []string{snapshot.APIServers}
)

func dial(t *testing.T, s *testxds.Server) (context.Context, *grpc.ClientConn) {
	conn, err := grpc.NewClient(s.Address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64<<10))
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(func() { cancel(); conn.Close() })
	return ctx, conn
}

type client struct {
	adsv3.AggregatedDiscoveryService_StreamAggregatedResourcesClient
	t *testing.T
}

func subscribe(t *testing.T, s *testxds.Server, id string, names ...string) client {
	ctx, conn := dial(t, s)
	stream, err := adsv3.NewAggregatedDiscoveryServiceClient(conn).StreamAggregatedResources(ctx)
	if err != nil {
		t.Fatal(err)
	}
	_ = stream.Send(&adsv3.DiscoveryRequest{Node: &corev3.Node{Id: id}, TypeUrl: xdsproto.EndpointType, ResourceNames: names})
	return client{stream, t}
}

// expect receives a response with the given version, and answers it.
func (c client) expect(version string, rejection error) {
	c.t.Helper()
	resp, err := c.Recv()
	if err != nil || resp.GetVersionInfo() != version {
		c.t.Fatalf("got version %q, %v; want %q", resp.GetVersionInfo(), err, version)
	}
	_ = c.Send(&adsv3.DiscoveryRequest{TypeUrl: resp.GetTypeUrl(), ResourceNames: ours, ResponseNonce: resp.GetNonce(), ErrorDetail: status.Convert(rejection).Proto()})
}

func (c client) endsWith(code codes.Code, text string) {
	c.t.Helper()
	for {
		if _, err := c.Recv(); err != nil {
			if status.Code(err) != code || !strings.Contains(err.Error(), text) {
				c.t.Errorf("got %v, want %v with %q", err, code, text)
			}
			return
		}
	}
}

func eventually(t *testing.T, ok func() bool) {
	t.Helper()
	if wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return ok(), nil }) != nil {
		t.Fatal("it never happened")
	}
}

func TestOnlyChangesAreSentAndANACKIsNotResent(t *testing.T) {
	s := testxds.Start(t, first, second)
	c := subscribe(t, s, "c", snapshot.APIServers, "unknown")
	c.expect(s.Version(snapshot.APIServers), status.Error(codes.InvalidArgument, "I dislike it"))
	eventually(t, func() bool { return s.Clients()[0].Rejection == "I dislike it" && !s.Clients()[0].UpToDate })
	s.Set(second, first)
	s.Set()
	s.Set(first)
	c.expect(s.Version(snapshot.APIServers), nil)
	eventually(t, func() bool { return s.Clients()[0].UpToDate })
	if updates, nacks := s.Counters.Updates.Load(), s.Counters.NACKs.Load(); updates != 2 || nacks != 1 {
		t.Errorf("%d updates and %d NACKs, want 2 and 1", updates, nacks)
	}
}

func TestAChangedClusterIsFollowedByItsEndpoints(t *testing.T) {
	s := testxds.Start(t, first)
	c := subscribe(t, s, "c", ours...)
	expect := func(typeURL string) {
		t.Helper()
		resp, err := c.Recv()
		if err != nil || resp.GetTypeUrl() != typeURL || len(resp.GetResources()) != 1 {
			t.Fatalf("got %v, %v; want one %s", resp, err, typeURL)
		}
		_ = c.Send(&adsv3.DiscoveryRequest{TypeUrl: typeURL, ResourceNames: ours, ResponseNonce: resp.GetNonce()})
	}
	expect(xdsproto.EndpointType)
	// A listener that this replica lacks gets no answer, which would delete it.
	_ = c.Send(&adsv3.DiscoveryRequest{TypeUrl: xdsproto.ListenerType, ResourceNames: []string{snapshot.Etcd}})
	_ = c.Send(&adsv3.DiscoveryRequest{TypeUrl: xdsproto.ClusterType, ResourceNames: ours})
	expect(xdsproto.ClusterType)
	if _, err := s.Publish(snapshot.Snapshot{Name: snapshot.APIServers, Affinity: balancer.AffinityNone, Members: []snapshot.Member{first}}); err != nil {
		t.Fatal(err)
	}
	expect(xdsproto.ClusterType)
	expect(xdsproto.EndpointType)
}

func TestDelta(t *testing.T) {
	s := testxds.Start(t, first)
	publishEtcd := func(m snapshot.Member) {
		if _, err := s.Publish(snapshot.Snapshot{Name: snapshot.Etcd, Members: []snapshot.Member{m}}); err != nil {
			t.Fatal(err)
		}
	}
	publishEtcd(first)
	ctx, conn := dial(t, s)
	stream, err := adsv3.NewAggregatedDiscoveryServiceClient(conn).DeltaAggregatedResources(ctx)
	if err != nil {
		t.Fatal(err)
	}
	expect := func(name string, unsubscribe ...string) {
		t.Helper()
		resp, err := stream.Recv()
		if r := resp.GetResources(); err != nil || len(r) != 1 || r[0].GetName() != name || r[0].GetVersion() != s.Version(name) {
			t.Fatalf("got %v, %v; want only %s", resp, err, name)
		}
		_ = stream.Send(&adsv3.DeltaDiscoveryRequest{TypeUrl: xdsproto.EndpointType, ResponseNonce: resp.GetNonce(), ResourceNamesUnsubscribe: unsubscribe})
		eventually(t, func() bool { return s.Clients()[0].UpToDate })
	}
	_ = stream.Send(&adsv3.DeltaDiscoveryRequest{
		TypeUrl: xdsproto.EndpointType, ResourceNamesSubscribe: []string{snapshot.APIServers, snapshot.Etcd},
		InitialResourceVersions: map[string]string{snapshot.APIServers: s.Version(snapshot.APIServers)},
	})
	expect(snapshot.Etcd, snapshot.Etcd)
	publishEtcd(second)
	s.Set(second)
	expect(snapshot.APIServers)
}

func TestBadClientsDelayNobody(t *testing.T) {
	s := testxds.Start(t, first)
	subscribe(t, s, "never reads", ours...)
	// These answer without reading, by guessing nonces, until their windows are full and sends to them block.
	var guessers []client
	for range 4 {
		guessers = append(guessers, subscribe(t, s, "guesses", ours...))
	}
	good := subscribe(t, s, "good", ours...)
	good.expect(s.Version(snapshot.APIServers), nil)
	big := first
	for generation := range int64(12) {
		for _, c := range guessers {
			_ = c.Send(&adsv3.DiscoveryRequest{TypeUrl: xdsproto.EndpointType, ResourceNames: ours, ResponseNonce: fmt.Sprintf("%x.0", generation+1)})
		}
		big.Reason = strings.Repeat(fmt.Sprint(generation), 50_000)
		s.Set(big)
		good.expect(s.Version(snapshot.APIServers), nil)
	}
}

func TestLimits(t *testing.T) {
	subscribe(t, testxds.Start(t), "early", ours...).endsWith(codes.Unavailable, "has not found the apiservers")
	s := testxds.Start(t, first)
	subscribe(t, s, "greedy", make([]string, 101)...).endsWith(codes.ResourceExhausted, "at most 100 resources")
	subscribe(t, s, strings.Repeat("x", 600<<10)).endsWith(codes.ResourceExhausted, "larger than max")
	looping := subscribe(t, s, "loops", ours...)
	for range 5000 {
		_ = looping.Send(&adsv3.DiscoveryRequest{TypeUrl: xdsproto.EndpointType, ErrorDetail: status.New(codes.Internal, "no").Proto()})
	}
	looping.endsWith(codes.ResourceExhausted, "requests a second")
	eventually(t, func() bool { return s.ClientCount() == 0 })
	for range testxds.MaxClients {
		subscribe(t, s, "one of many", ours...).expect(s.Version(snapshot.APIServers), nil)
	}
	subscribe(t, s, "one too many", ours...).endsWith(codes.ResourceExhausted, "--max-clients")
}

func TestAbsurdLoadIsCutDown(t *testing.T) {
	s := testxds.Start(t, first)
	ctx, conn := dial(t, s)
	stream, err := lrsv3.NewLoadReportingServiceClient(conn).StreamLoadStats(ctx)
	if err != nil {
		t.Fatal(err)
	}
	entry := func(hostPort string) *endpointv3.UpstreamEndpointStats {
		return &endpointv3.UpstreamEndpointStats{
			Address: socketAddress(hostPort), TotalIssuedRequests: math.MaxUint64, TotalRequestsInProgress: 3,
			LoadMetricStats: []*endpointv3.EndpointLoadMetricStats{{MetricName: xdsnode.StreamsMetric, TotalMetricValue: math.NaN()}},
		}
	}
	_ = stream.Send(&lrsv3.LoadStatsRequest{})
	_ = stream.Send(&lrsv3.LoadStatsRequest{ClusterStats: []*endpointv3.ClusterStats{{ClusterName: snapshot.APIServers, UpstreamLocalityStats: []*endpointv3.UpstreamLocalityStats{{
		UpstreamEndpointStats: []*endpointv3.UpstreamEndpointStats{entry(first.Address), entry(first.Address), entry(second.Address)},
	}}}}})
	eventually(t, func() bool { return len(s.Loads(snapshot.APIServers)) > 0 })
	if loads := s.Loads(snapshot.APIServers); len(loads) != 1 || loads[0].Rate != 100_000 || loads[0].InFlight != 3 {
		t.Errorf("got %+v", loads)
	}
}

func socketAddress(hostPort string) *corev3.Address {
	host, port := address.Split(hostPort)
	socket := &corev3.SocketAddress{Address: host, PortSpecifier: &corev3.SocketAddress_PortValue{PortValue: port}}
	return &corev3.Address{Address: &corev3.Address_SocketAddress{SocketAddress: socket}}
}

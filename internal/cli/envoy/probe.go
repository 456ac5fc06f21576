package envoy

import (
	"encoding/hex"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/snapshot"
)

// failedInterval is the least time between the probes of a server that fails them, each of which costs it a TLS handshake.
const failedInterval = 2 * time.Second

// probe adds the active health check, whose failure is all that makes Envoy close a server's connections.
func (c Config) probe(cluster *clusterv3.Cluster) {
	interval := durationpb.New(c.ProbeInterval)
	check := &corev3.HealthCheck{
		Timeout: durationpb.New(c.ProbeTimeout), Interval: interval, NoTrafficInterval: interval,
		UnhealthyInterval:  durationpb.New(max(c.ProbeInterval, failedInterval)),
		UnhealthyThreshold: wrapperspb.UInt32(1), HealthyThreshold: wrapperspb.UInt32(1),
	}
	cluster.HealthChecks, cluster.CloseConnectionsOnHostHealthFailure = []*corev3.HealthCheck{check}, true
	switch {
	case c.Cluster != snapshot.APIServers:
		check.HealthChecker = &corev3.HealthCheck_TcpHealthCheck_{TcpHealthCheck: &corev3.HealthCheck_TcpHealthCheck{}}
	case c.CAFile == "":
		// With no CA to verify, do no TLS at all. The kernel accepts connections for
		// a process that hangs, but only a live one answers plain HTTP with an error.
		payload := func(text string) *corev3.HealthCheck_Payload {
			return &corev3.HealthCheck_Payload{Payload: &corev3.HealthCheck_Payload_Text{Text: hex.EncodeToString([]byte(text))}}
		}
		check.ReuseConnection = wrapperspb.Bool(false)
		check.HealthChecker = &corev3.HealthCheck_TcpHealthCheck_{TcpHealthCheck: &corev3.HealthCheck_TcpHealthCheck{
			Send: payload("GET / HTTP/1.0\r\n\r\n"), Receive: []*corev3.HealthCheck_Payload{payload("HTTP/1.")},
		}}
	default:
		// Only the probe matches this socket. Clients' bytes pass untouched.
		match := &structpb.Struct{Fields: map[string]*structpb.Value{"probe": structpb.NewBoolValue(true)}}
		cluster.TransportSocketMatches = []*clusterv3.Cluster_TransportSocketMatch{{
			Name: "probe", Match: match, TransportSocket: tlsSocket(tlsfiles.Files{CA: c.CAFile}, "http/1.1", trust.SharedName),
		}}
		check.TransportSocketMatchCriteria = match
		check.HealthChecker = &corev3.HealthCheck_HttpHealthCheck_{HttpHealthCheck: askReadyz()}
	}
}

func askReadyz() *corev3.HealthCheck_HttpHealthCheck {
	return &corev3.HealthCheck_HttpHealthCheck{
		// Envoy judges each server alone, so it must not ask about etcd, which may have stalled for all.
		// And a server that is shutting down should finish what it has.
		Host: trust.SharedName, Path: readyz.Path(detector.Live, "shutdown"),
		// This is how xds-server's verdict fails the probe. Envoy leaves out a header that is empty. If it is not, the
		// apiserver answers 417, as HTTP says for an unknown expectation, and does so before it authenticates.
		RequestHeadersToAdd: []*corev3.HeaderValueOption{{
			Header: &corev3.HeaderValue{Key: "expect", Value: "%UPSTREAM_METADATA(" + xdsproto.SidecarMetadata + ":" + xdsproto.LeaveKey + ")%"},
		}},
		// 401 means only that anonymous requests are off. A server that is starting answers 403.
		ExpectedStatuses: []*typev3.Int64Range{{Start: 200, End: 403}, {Start: 404, End: 417}, {Start: 418, End: 500}},
	}
}

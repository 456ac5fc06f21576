// Package envoy generates the bootstrap of an Envoy sidecar that takes its
// endpoints from xds-server and passes TLS through. docs/sidecars.md gives the
// reasons for its settings. All text from the user goes through protobuf and
// YAML encoders, and so stays text.
package envoy

import (
	"errors"
	"fmt"
	"time"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	tcpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/snapshot/build"
)

// Config describes a sidecar. Its addresses are canonical "host:port".
type Config struct {
	// XDS lists the replicas. The first one's credentials serve for all.
	XDS      []bootstrap.Server
	Identity xdsnode.Identity
	// Cluster is the xDS cluster to proxy to.
	Cluster string
	Listen  string
	// Admin is empty for no admin port.
	Admin string
	// Seeds are used while no control plane has named a healthy server.
	Seeds []string
	// CAFile is the cluster's CA. With it, probes ask /readyz.
	CAFile                      string
	ProbeInterval, ProbeTimeout time.Duration
}

// Bootstrap returns the YAML.
func Bootstrap(c Config) ([]byte, error) {
	if c.XDS[0].TokenFile != "" {
		return nil, errors.New("an Envoy sidecar cannot read a token from a file: give it a client certificate")
	}
	if c.XDS[0].TLS && c.XDS[0].Files.CA == "" {
		return nil, errors.New("an Envoy sidecar verifies no certificate unless it is given a CA: name xds-server's")
	}
	xds := &corev3.ApiConfigSource{
		ApiType: corev3.ApiConfigSource_GRPC, TransportApiVersion: corev3.ApiVersion_V3, SetNodeOnFirstMessageOnly: true,
		GrpcServices: []*corev3.GrpcService{{TargetSpecifier: &corev3.GrpcService_EnvoyGrpc_{EnvoyGrpc: &corev3.GrpcService_EnvoyGrpc{
			ClusterName: xdsCluster,
			RetryPolicy: &corev3.RetryPolicy{RetryBackOff: backoff(250*time.Millisecond, 10*time.Second)},
		}}}},
	}
	clusters := []*clusterv3.Cluster{c.controlPlane(), c.advertised()}
	upstream := c.Cluster
	if len(c.Seeds) > 0 {
		upstream = eitherCluster
		clusters = append(clusters, c.seeds(), c.either())
	}
	node := &corev3.Node{}
	if err := xdsproto.Convert(c.Identity.Node("", "apilb-sidecar"), node); err != nil {
		return nil, err
	}
	b := &bootstrapv3.Bootstrap{
		Node:             node,
		StaticResources:  &bootstrapv3.Bootstrap_StaticResources{Listeners: []*listenerv3.Listener{c.listener(upstream)}, Clusters: clusters},
		DynamicResources: &bootstrapv3.Bootstrap_DynamicResources{AdsConfig: xds},
		ClusterManager:   &bootstrapv3.ClusterManager{LoadStatsConfig: xds},
	}
	if c.Admin != "" {
		b.Admin = &bootstrapv3.Admin{Address: build.Address(c.Admin)}
	}
	if err := b.ValidateAll(); err != nil {
		return nil, fmt.Errorf("the config would not be valid: %w", err)
	}
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(b)
	if err != nil {
		return nil, err
	}
	return textfile.JSONToYAML(text)
}

func (c Config) listener(upstream string) *listenerv3.Listener {
	proxy := &tcpproxyv3.TcpProxy{
		StatPrefix:       "apilb",
		ClusterSpecifier: &tcpproxyv3.TcpProxy_Cluster{Cluster: upstream},
		// The default of an hour would cut idle watches and exec sessions.
		IdleTimeout:        durationpb.New(0),
		MaxConnectAttempts: wrapperspb.UInt32(30),
		// Together the waits outlast a probe's interval, by when the server that refuses has been left.
		BackoffOptions: backoff(10*time.Millisecond, 100*time.Millisecond),
	}
	return &listenerv3.Listener{Name: "apilb", Address: build.Address(c.Listen), FilterChains: []*listenerv3.FilterChain{{
		Filters: []*listenerv3.Filter{{Name: "envoy.filters.network.tcp_proxy", ConfigType: &listenerv3.Filter_TypedConfig{TypedConfig: pack(proxy)}}},
	}}}
}

func backoff(base, limit time.Duration) *corev3.BackoffStrategy {
	return &corev3.BackoffStrategy{BaseInterval: durationpb.New(base), MaxInterval: durationpb.New(limit)}
}

// pack can fail only for invalid UTF-8 in a path. The empty result then fails validation.
func pack(m proto.Message) *anypb.Any {
	packed, _ := anypb.New(m)
	return packed
}

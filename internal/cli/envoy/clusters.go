package envoy

import (
	"slices"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	aggregatev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/aggregate/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/pkg/snapshot/build"
)

const (
	xdsCluster    = "apilb-xds"
	seedCluster   = "apilb-seeds"
	eitherCluster = "apilb-advertised-or-seeds"

	// Linux's numbers for the TCP_USER_TIMEOUT socket option.
	ipprotoTCP, tcpUserTimeout = 6, 18
)

func (c Config) controlPlane() *clusterv3.Cluster {
	var addresses, names []string
	for _, s := range c.XDS {
		addresses, names = append(addresses, s.Address), append(names, s.Name())
	}
	cluster := fixed(xdsCluster, addresses)
	cluster.LbPolicy, cluster.ConnectTimeout = clusterv3.Cluster_ROUND_ROBIN, durationpb.New(2*time.Second)
	cluster.TypedExtensionProtocolOptions = map[string]*anypb.Any{
		"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": pack(&httpv3.HttpProtocolOptions{
			UpstreamProtocolOptions: &httpv3.HttpProtocolOptions_ExplicitHttpConfig_{ExplicitHttpConfig: &httpv3.HttpProtocolOptions_ExplicitHttpConfig{
				ProtocolConfig: &httpv3.HttpProtocolOptions_ExplicitHttpConfig_Http2ProtocolOptions{Http2ProtocolOptions: &corev3.Http2ProtocolOptions{
					ConnectionKeepalive: &corev3.KeepaliveSettings{Interval: durationpb.New(15 * time.Second), Timeout: durationpb.New(5 * time.Second)},
				}},
			}},
		}),
	}
	if c.XDS[0].TLS {
		cluster.TransportSocket = tlsSocket(c.XDS[0].Files, "h2", slices.Compact(names)...)
	}
	return cluster
}

// advertised is defined here and not by CDS, so that the control plane can say
// where to connect but never how.
func (c Config) advertised() *clusterv3.Cluster {
	cluster := passThrough(&clusterv3.Cluster{
		Name:                 c.Cluster,
		ClusterDiscoveryType: &clusterv3.Cluster_Type{Type: clusterv3.Cluster_EDS},
		EdsClusterConfig: &clusterv3.Cluster_EdsClusterConfig{EdsConfig: &corev3.ConfigSource{
			ResourceApiVersion:    corev3.ApiVersion_V3,
			ConfigSourceSpecifier: &corev3.ConfigSource_Ads{Ads: &corev3.AggregatedConfigSource{}},
			InitialFetchTimeout:   durationpb.New(time.Second),
		}},
		IgnoreHealthOnHostRemoval: true,
	})
	c.probe(cluster)
	return cluster
}

// seeds are not probed: they are mostly the advertised servers again, which would get twice the probes.
// Only they have outlier detection. Among probed servers, one failed connect would close all of that server's connections.
func (c Config) seeds() *clusterv3.Cluster {
	cluster := passThrough(fixed(seedCluster, c.Seeds))
	cluster.OutlierDetection = &clusterv3.OutlierDetection{
		Consecutive_5Xx: wrapperspb.UInt32(1), MaxEjectionPercent: wrapperspb.UInt32(100), EnforcingSuccessRate: wrapperspb.UInt32(0),
		Interval: durationpb.New(time.Second), BaseEjectionTime: durationpb.New(3 * time.Second), MaxEjectionTime: durationpb.New(30 * time.Second),
	}
	return cluster
}

func (c Config) either() *clusterv3.Cluster {
	return &clusterv3.Cluster{
		Name: eitherCluster, LbPolicy: clusterv3.Cluster_CLUSTER_PROVIDED, CircuitBreakers: unlimited(),
		ClusterDiscoveryType: &clusterv3.Cluster_ClusterType{ClusterType: &clusterv3.Cluster_CustomClusterType{
			Name: "envoy.clusters.aggregate", TypedConfig: pack(&aggregatev3.ClusterConfig{Clusters: []string{c.Cluster, seedCluster}}),
		}},
	}
}

func passThrough(cluster *clusterv3.Cluster) *clusterv3.Cluster {
	cluster.ConnectTimeout, cluster.CircuitBreakers = durationpb.New(time.Second), unlimited()
	// Use unhealthy servers only when all are. And take a change of health at once, or a closed connection would come back to the same server.
	cluster.CommonLbConfig = &clusterv3.Cluster_CommonLbConfig{HealthyPanicThreshold: &typev3.Percent{Value: 1}, UpdateMergeWindow: durationpb.New(0)}
	// These end a connection that alone has died, or that no probe covers.
	cluster.UpstreamConnectionOptions = &clusterv3.UpstreamConnectionOptions{TcpKeepalive: &corev3.TcpKeepalive{
		KeepaliveTime: wrapperspb.UInt32(3), KeepaliveInterval: wrapperspb.UInt32(1), KeepaliveProbes: wrapperspb.UInt32(3),
	}}
	cluster.UpstreamBindConfig = &corev3.BindConfig{SocketOptions: []*corev3.SocketOption{{
		Description: "TCP_USER_TIMEOUT", Level: ipprotoTCP, Name: tcpUserTimeout, Value: &corev3.SocketOption_IntValue{IntValue: 6000},
	}}}
	return cluster
}

// unlimited lifts the default of 1,024 connections.
func unlimited() *clusterv3.CircuitBreakers {
	many := wrapperspb.UInt32(1 << 20)
	return &clusterv3.CircuitBreakers{Thresholds: []*clusterv3.CircuitBreakers_Thresholds{{MaxConnections: many, MaxPendingRequests: many}}}
}

func fixed(name string, addresses []string) *clusterv3.Cluster {
	kind, group := clusterv3.Cluster_STATIC, &endpointv3.LocalityLbEndpoints{}
	for _, hostPort := range addresses {
		if !address.IsIP(address.HostOf(hostPort)) {
			kind = clusterv3.Cluster_STRICT_DNS
		}
		group.LbEndpoints = append(group.LbEndpoints, &endpointv3.LbEndpoint{
			HostIdentifier: &endpointv3.LbEndpoint_Endpoint{Endpoint: &endpointv3.Endpoint{Address: build.Address(hostPort)}},
		})
	}
	cluster := &clusterv3.Cluster{
		Name: name, ClusterDiscoveryType: &clusterv3.Cluster_Type{Type: kind},
		LoadAssignment: &endpointv3.ClusterLoadAssignment{ClusterName: name, Endpoints: []*endpointv3.LocalityLbEndpoints{group}},
	}
	if kind == clusterv3.Cluster_STRICT_DNS {
		cluster.DnsLookupFamily = clusterv3.Cluster_V4_PREFERRED
	}
	return cluster
}

// tlsSocket verifies that the server has one of the names.
func tlsSocket(files tlsfiles.Files, protocol string, names ...string) *corev3.TransportSocket {
	file := func(path string) *corev3.DataSource {
		return &corev3.DataSource{Specifier: &corev3.DataSource_Filename{Filename: path}}
	}
	validation := &tlsv3.CertificateValidationContext{TrustedCa: file(files.CA)}
	context := &tlsv3.UpstreamTlsContext{CommonTlsContext: &tlsv3.CommonTlsContext{
		AlpnProtocols:         []string{protocol},
		TlsParams:             &tlsv3.TlsParameters{TlsMaximumProtocolVersion: tlsv3.TlsParameters_TLSv1_3},
		ValidationContextType: &tlsv3.CommonTlsContext_ValidationContext{ValidationContext: validation},
	}}
	for _, name := range names {
		kind := tlsv3.SubjectAltNameMatcher_IP_ADDRESS
		if !address.IsIP(name) {
			kind, context.Sni = tlsv3.SubjectAltNameMatcher_DNS, name
		}
		validation.MatchTypedSubjectAltNames = append(validation.MatchTypedSubjectAltNames, &tlsv3.SubjectAltNameMatcher{
			SanType: kind, Matcher: &matcherv3.StringMatcher{MatchPattern: &matcherv3.StringMatcher_Exact{Exact: name}},
		})
	}
	if files.Cert != "" {
		context.CommonTlsContext.TlsCertificates = []*tlsv3.TlsCertificate{{CertificateChain: file(files.Cert), PrivateKey: file(files.Key)}}
	}
	return &corev3.TransportSocket{Name: "envoy.transport_sockets.tls", ConfigType: &corev3.TransportSocket_TypedConfig{TypedConfig: pack(context)}}
}

package envoy

import (
	"strings"
	"testing"
	"time"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/aggregate/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/credential_injector/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/upstream_codec/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/http/injected_credentials/generic/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/snapshot"
)

// validate fails on a field that Envoy does not have, or a value that its rules forbid.
func validate(t *testing.T, text []byte) {
	t.Helper()
	var parsed bootstrapv3.Bootstrap
	converted, err := yaml.YAMLToJSON(text)
	if err == nil {
		err = protojson.Unmarshal(converted, &parsed)
	}
	if err == nil {
		err = parsed.ValidateAll()
	}
	if err != nil {
		t.Errorf("%v, in\n%s", err, text)
	}
}

func TestBootstrap(t *testing.T) {
	secure := bootstrap.Server{Address: "xds.example:18000", TLS: true, Files: tlsfiles.Files{CA: "/xds.crt", Cert: "/own.crt", Key: "/own.key"}}
	for name, test := range map[string]struct {
		change     func(*Config)
		has, lacks []string
		problem    string
	}{
		"plain": {
			change: func(*Config) {},
			has:    []string{"cluster: kube-apiserver", "tcp_health_check: receive:", "type: STATIC"}, lacks: []string{"transport_socket", "admin:", seedCluster},
		},
		"the cluster's CA is for probes alone": {
			change: func(c *Config) { c.CAFile = "/ca.crt" },
			has:    []string{"path: /readyz?exclude=shutdown&exclude=etcd&", "%UPSTREAM_METADATA(apilb.sidecar:leave)%", "transport_socket_matches: - match: probe: true", "filename: /ca.crt"}, lacks: []string{"tcp_health_check", "outlier"},
		},
		"etcd has no readyz": {
			change: func(c *Config) { c.Cluster, c.CAFile = snapshot.Etcd, "/ca.crt" },
			has:    []string{"cluster: etcd", "tcp_health_check: {}"}, lacks: []string{"readyz"},
		},
		"seeds come second": {
			change: func(c *Config) { c.Seeds = []string{"cp1.example:6443"} },
			has:    []string{"cluster: apilb-advertised-or-seeds", "clusters: - kube-apiserver - " + seedCluster, "type: STRICT_DNS"},
		},
		"TLS to a name": {
			change: func(c *Config) { c.XDS[0] = secure },
			has:    []string{"exact: xds.example san_type: DNS", "sni: xds.example", "private_key: filename: /own.key", "trusted_ca: filename: /xds.crt"},
		},
		"TLS to an address": {
			change: func(c *Config) { c.XDS[0].TLS, c.XDS[0].Files.CA = true, "/xds.crt" },
			has:    []string{"exact: 127.0.0.1 san_type: IP_ADDRESS"}, lacks: []string{"sni:", "private_key"},
		},
		"TLS without a CA": {change: func(c *Config) { c.XDS[0].TLS = true }, problem: "given a CA"},
		"a token":          {change: func(c *Config) { c.XDS[0].TokenFile = "/token" }, problem: "client certificate"},
		"a token by way of SDS, and a kubelet's probes": {
			change: func(c *Config) { c.XDS[0], c.TokenSecret, c.Livez = secure, "/sds.json", "10.0.0.7:7446" },
			has:    []string{"path_config_source: path: /sds.json", "address: 10.0.0.7 port_value: 7446", "path: /livez"}, lacks: []string{"admin:"},
		},
		"a token in plaintext": {change: func(c *Config) { c.TokenSecret = "/sds.json" }, problem: "plaintext"},
		"text stays text": {
			change: func(c *Config) { c.CAFile = "/a}\nadmin: {" },
			has:    []string{"filename: |- /a} admin: {"},
		},
		"a path that is not UTF-8": {change: func(c *Config) { c.CAFile = "/\xff" }, problem: "not UTF-8"},
		"no interval":              {change: func(c *Config) { c.ProbeInterval = 0 }, problem: "would not be valid"},
	} {
		config := Config{XDS: []bootstrap.Server{{Address: "127.0.0.1:18000"}}, Cluster: snapshot.APIServers, Listen: "127.0.0.1:7445", ProbeInterval: time.Second, ProbeTimeout: time.Second}
		test.change(&config)
		out, err := Bootstrap(config)
		if (err != nil) != (test.problem != "") || err != nil && !strings.Contains(err.Error(), test.problem) {
			t.Errorf("%s: got %v, want %q", name, err, test.problem)
		}
		if err == nil {
			validate(t, out)
		}
		text := strings.Join(strings.Fields(string(out)), " ")
		for want, phrases := range map[bool][]string{true: test.has, false: test.lacks} {
			for _, phrase := range phrases {
				if strings.Contains(text, phrase) != want {
					t.Errorf("%s: has %q is %v in\n%s", name, phrase, !want, out)
				}
			}
		}
	}
}

// Package envoy generates the bootstrap of an Envoy sidecar that takes its
// endpoints from xds-server and passes TLS through. The template gives the
// reasons for its settings. It quotes all text from the user, which so
// stays text. Only the tests link Envoy's types, to validate the result.
//
// Envoy closes a host's tcp_proxy connections only when its active health check
// starts to fail, or outlier detection ejects it (postThreadLocalHealthFailure, in
// cluster_manager_impl.cc). A change in EDS closes nothing. So xds-server marks
// an endpoint that is to be left, and the mark makes Envoy's own probe fail. Envoy
// looks at no other host before it closes, so xds-server marks one only while
// another is healthy.
package envoy

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"text/template"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/snapshot"
)

const (
	xdsCluster  = "apilb-xds"
	seedCluster = "apilb-seeds"
	// failedInterval is the least time between the probes of a server that fails them, each of which costs it a TLS handshake.
	failedInterval = 2 * time.Second
)

//go:embed bootstrap.yaml.tmpl
var source string

var layout = template.Must(template.New("bootstrap").Funcs(template.FuncMap{
	"quote":    quote,
	"json":     asJSON,
	"duration": func(d time.Duration) (string, error) { return asJSON(durationpb.New(d)) },
	"isIP":     address.IsIP,
	"host":     address.HostOf,
	"port": func(hostPort string) (string, error) {
		_, port, _ := net.SplitHostPort(hostPort)
		if _, err := strconv.Atoi(port); err != nil {
			// It is a variable of a pod. Envoy takes a number in quotes too.
			return quote(port)
		}
		return port, nil
	},
}).Parse(source))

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
	// TokenSecret is the path of a file that holds what TokenSecret returns, or empty to send no token.
	TokenSecret string
	// Livez is an address at which to answer a kubelet's probes, or empty.
	Livez string
}

// The defaults for a sidecar that has the cluster's CA.
const (
	ProbeInterval = 250 * time.Millisecond
	ProbeTimeout  = 600 * time.Millisecond
)

// values are what the template reads.
type values struct {
	Config
	Node                      proto.Message
	ControlPlane, SeedCluster fixed
	// ControlPlaneTLS is nil for plaintext.
	ControlPlaneTLS, ProbeTLS *tlsSocket
	ToAPIServers              bool
	ProbePath, LeaveMark      string
	FailedInterval            time.Duration
}

// fixed is a cluster whose addresses are in the bootstrap.
type fixed struct {
	Name      string
	Addresses []string
}

// HasNames reports whether the cluster needs DNS.
func (f fixed) HasNames() bool {
	return slices.ContainsFunc(f.Addresses, func(hostPort string) bool { return !address.IsIP(address.HostOf(hostPort)) })
}

// tlsSocket verifies that the server has one of the names.
type tlsSocket struct {
	tlsfiles.Files
	Protocol string
	Names    []string
}

// SNI returns the last name that is not an IP address, or "".
func (s tlsSocket) SNI() string {
	for _, name := range slices.Backward(s.Names) {
		if !address.IsIP(name) {
			return name
		}
	}
	return ""
}

// Bootstrap returns the YAML.
func Bootstrap(c Config) ([]byte, error) {
	text, err := JSON(c)
	if err != nil {
		return nil, err
	}
	return textfile.JSONToYAML(text)
}

// TokenSecret returns an SDS file that names a token's file. Envoy follows a token's rotation only by way of one.
func TokenSecret(tokenFile string) (string, error) {
	path, err := quote(tokenFile)
	return `{"resources": [{"@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret", ` +
		`"name": "xds-token", "generic_secret": {"secret": {"filename": ` + path + `}}}]}`, err
}

// JSON returns the bootstrap on one line, with all text in quotes.
func JSON(c Config) ([]byte, error) {
	if c.XDS[0].TokenFile != "" {
		return nil, errors.New("an Envoy sidecar cannot read a token from a file: give it a client certificate")
	}
	if c.TokenSecret != "" && !c.XDS[0].TLS {
		return nil, errors.New("a token must not be sent in plaintext: name xds-server's CA")
	}
	if c.XDS[0].TLS && c.XDS[0].Files.CA == "" {
		return nil, errors.New("an Envoy sidecar verifies no certificate unless it is given a CA: name xds-server's")
	}
	if min(c.ProbeInterval, c.ProbeTimeout) <= 0 {
		return nil, errors.New("the config would not be valid: a probe needs an interval and a timeout")
	}
	v := values{
		Config:       c,
		Node:         c.Identity.Node("", "apilb-sidecar"),
		ControlPlane: fixed{Name: xdsCluster},
		SeedCluster:  fixed{seedCluster, c.Seeds},
		ToAPIServers: c.Cluster == snapshot.APIServers,
		ProbeTLS:     &tlsSocket{tlsfiles.Files{CA: c.CAFile}, "http/1.1", []string{trust.SharedName}},
		// Envoy judges each server alone, so it must not ask about etcd, which may have stalled for all.
		// And a server that is shutting down should finish what it has.
		ProbePath:      readyz.Path(detector.Live, "shutdown"),
		LeaveMark:      xdsproto.SidecarMetadata + ":" + xdsproto.LeaveKey,
		FailedInterval: max(c.ProbeInterval, failedInterval),
	}
	var names []string
	for _, s := range c.XDS {
		v.ControlPlane.Addresses, names = append(v.ControlPlane.Addresses, s.Address), append(names, s.Name())
	}
	if c.XDS[0].TLS {
		v.ControlPlaneTLS = &tlsSocket{c.XDS[0].Files, "h2", slices.Compact(names)}
	}
	var filled bytes.Buffer
	if err := layout.Execute(&filled, v); err != nil {
		return nil, err
	}
	// The way through JSON drops the comments and blank lines, and sorts the keys.
	return yaml.YAMLToJSONStrict(filled.Bytes())
}

func quote(text string) (string, error) {
	if !utf8.ValidString(text) {
		return "", fmt.Errorf("%q is not UTF-8, which Envoy needs: rename it", text)
	}
	quoted, err := json.Marshal(text)
	return string(textfile.EscapeJSON(quoted)), err
}

func asJSON(m proto.Message) (string, error) {
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(m)
	return string(textfile.EscapeJSON(text)), err
}

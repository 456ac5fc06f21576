// Package xdsnode is how a client describes itself and its load in xDS. Both
// ends of the stream use it.
package xdsnode

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
	xdsv1 "github.com/apilb/apilb/proto/apilb/xds/v1"
)

// The keys in a node's metadata.
const (
	IDKey       = "apilb.id"
	NodeKey     = "apilb.node"
	AffinityKey = "apilb.affinity"
)

// The user agents of clients that see connections and not requests.
const (
	KindEnvoy = "envoy"
	KindProxy = "apilb-proxy"
)

// StreamsMetric names the load metric whose value is the number of a client's
// requests in progress that are long-lived.
const StreamsMetric = "apilb.streams"

// maxText bounds what is kept of each text that a peer chose.
const maxText = 256

// Identity is what a client says about itself.
type Identity struct {
	balancer.Client
	// Kind is the user agent, such as "clientlb".
	Kind string
	// Affinity is the client's own choice, if it made one.
	Affinity balancer.Affinity
}

// Node returns the xDS node for the identity. A fleet may share one bootstrap
// file and so one nodeID, which is why the affinity key travels apart from it.
func (id Identity) Node(nodeID, cluster string) *xdsv1.Node {
	fields := map[string]*structpb.Value{}
	for key, value := range map[string]string{IDKey: id.ID, NodeKey: id.Client.Node, AffinityKey: string(id.Affinity)} {
		if value != "" {
			fields[key] = structpb.NewStringValue(xdsproto.Text(value))
		}
	}
	node := &xdsv1.Node{
		Id:            xdsproto.Text(cmp.Or(nodeID, id.ID)),
		Cluster:       cluster,
		UserAgentName: id.Kind,
		Metadata:      &structpb.Struct{Fields: fields},
	}
	if id.Zone != "" {
		node.Locality = &xdsv1.Locality{Zone: xdsproto.Text(id.Zone)}
	}
	return node
}

// Node is an xDS node, of Envoy's package or of ours.
type Node[Locality interface{ GetZone() string }] interface {
	GetId() string
	GetUserAgentName() string
	GetMetadata() *structpb.Struct
	GetLocality() Locality
}

// Parse returns the identity of any xDS client. An unknown affinity counts as none given.
func Parse[Locality interface{ GetZone() string }](node Node[Locality]) Identity {
	field := func(key string) string { return node.GetMetadata().GetFields()[key].GetStringValue() }
	affinity, _ := balancer.ParseAffinity(field(AffinityKey))
	return Identity{
		Client: balancer.Client{
			ID:   Clip(cmp.Or(field(IDKey), node.GetId())),
			Node: Clip(field(NodeKey)),
			Zone: Clip(node.GetLocality().GetZone()),
		},
		Kind:     Clip(node.GetUserAgentName()),
		Affinity: affinity,
	}
}

// Sidecar reports whether the client passes TLS through.
func (id Identity) Sidecar() bool { return id.Kind == KindEnvoy || id.Kind == KindProxy }

// Effective returns the affinity that applies to the client under a default.
func (id Identity) Effective(fallback balancer.Affinity) balancer.Affinity {
	affinity := cmp.Or(id.Affinity, fallback, balancer.AffinityClient)
	if affinity == balancer.AffinityResource && id.Sidecar() {
		return balancer.AffinityClient
	}
	return affinity
}

// Clip returns a bounded copy of a peer's text.
func Clip(text string) string {
	return strings.Clone(xdsproto.Text(text[:min(len(text), maxText)]))
}

// Locate fills in what a client did not say about itself.
func Locate(client balancer.Client, bootstrapZone string) balancer.Client {
	if client.ID == "" {
		host, _ := os.Hostname()
		client.ID = fmt.Sprintf("%s/%s", host, filepath.Base(os.Args[0]))
	}
	client.Node = cmp.Or(client.Node, os.Getenv("APILB_NODE"), os.Getenv("NODE_NAME"))
	client.Zone = cmp.Or(client.Zone, bootstrapZone, os.Getenv("APILB_ZONE"))
	return client
}

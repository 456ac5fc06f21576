package clientlb

import (
	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"github.com/apilb/apilb/pkg/balancer"
)

// Affinity is how a client chooses among healthy apiservers. The zero value
// means what the control plane says, or AffinityClient if there is none.
type Affinity = balancer.Affinity

const (
	// AffinityClient keeps the client on one server, chosen by its ID.
	AffinityClient = balancer.AffinityClient
	// AffinityNone chooses a server for each request.
	AffinityNone = balancer.AffinityNone
	// AffinityLocal prefers a server on the client's node, then one in its zone.
	AffinityLocal = balancer.AffinityLocal
	// AffinityResource keeps each API resource on one server.
	AffinityResource = balancer.AffinityResource
)

// Options configure a Balancer. With the zero value, and no bootstrap in the
// environment, the config's own server is the only one.
type Options struct {
	// Bootstrap is the path of a gRPC xDS bootstrap file. The default is the
	// APILB_XDS_BOOTSTRAP environment variable. GRPC_XDS_BOOTSTRAP is not read,
	// since it usually names a service mesh. A config that does not verify TLS
	// cannot trust advertised addresses: that is logged, and the bootstrap is not used.
	//
	// The variable applies to every config, so its servers are used only once the
	// config's own server has proved to be an apiserver, or to pass TLS through to
	// one. A file that is named here is used even past a gateway.
	Bootstrap string

	// Servers is a fixed list of apiserver URLs. It is used until the control
	// plane has spoken, and as a last resort after. If the list leaves out the
	// config's own server, that is only ever a last resort.
	Servers []string

	// ID is the affinity key. The default is the host name and the program's name.
	ID string

	// Affinity, if set, wins over the control plane's default.
	Affinity Affinity

	// Node is the Kubernetes node that the client runs on, for AffinityLocal.
	// The default is APILB_NODE, or else NODE_NAME.
	Node string

	// Zone is the client's topology zone, for AffinityLocal. The default is the
	// bootstrap's locality, or else APILB_ZONE.
	Zone string

	// AddressMap rewrites advertised addresses that this client cannot reach as
	// they are. Each key and value is a host, or a host and port.
	AddressMap map[string]string

	// StateFile, if set, is where the advertised endpoints are saved, so that a
	// restart finds them while the control plane is down. It needs a Bootstrap.
	// A damaged file is logged and ignored.
	StateFile string

	// AllowStaleReads sends reads with resourceVersion=0 as they are, so that
	// they may go back in time, and miss the client's own writes.
	AllowStaleReads bool

	// MinServerVersion, such as "1.34", keeps the client from every apiserver
	// of an older minor version, as Kubernetes' skew policy asks of a controller
	// manager or a scheduler. A patch version is ignored. While no other server
	// works, requests fail.
	MinServerVersion string

	// Logger gets one line for each failover. The default is the logger of the
	// context given to New, or else klog's.
	Logger logr.Logger

	// Registerer, if set, gets the balancer's metrics until Close. To register
	// several balancers, give each a label with prometheus.WrapRegistererWith.
	Registerer prometheus.Registerer
}

// AddFlags adds --xds-bootstrap, --apiserver-endpoints and --apiserver-affinity.
// The options' present values are the defaults.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.Bootstrap, "xds-bootstrap", o.Bootstrap,
		"Path of the xDS bootstrap file that says where to learn of apiservers. Defaults to $APILB_XDS_BOOTSTRAP.")
	flags.StringSliceVar(&o.Servers, "apiserver-endpoints", o.Servers,
		"Comma-separated apiserver URLs to balance over when no control plane has named any.")
	flags.Var(&o.Affinity, "apiserver-affinity",
		"How to choose among apiservers: one of "+balancer.AffinityChoices()+". Defaults to what the control plane says.")
}

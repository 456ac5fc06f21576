package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/front"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/program/logging"
	"github.com/apilb/apilb/internal/program/ratelog"
	"github.com/apilb/apilb/internal/server/authn"
	"github.com/apilb/apilb/internal/server/checks"
	"github.com/apilb/apilb/internal/server/controlplane"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/serving"
	"github.com/apilb/apilb/pkg/balancer"
)

type options struct {
	kubeconfig, context  string
	listen, advertise    string
	affinity             balancer.Affinity
	addressMap           map[string]string
	namespace, stateFile string
	checksFile           string
	writeBack            bool
	discovery            discoveryOptions
	etcd                 etcdOptions

	tls                          tlsfiles.Files
	tokenAudience                string
	alwaysAllow                  []string
	allowPlaintext               bool
	maxClients                   int
	probeAddress, metricsAddress string
	profiling                    bool
	shutdownDelay                time.Duration
	logging                      logging.Options
}

func (o *options) addFlags(flags *pflag.FlagSet) {
	o.affinity = balancer.AffinityClient
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", "Path of the kubeconfig. Defaults to $KUBECONFIG, then ~/.kube/config, then the pod's service account.")
	flags.StringVar(&o.context, "context", "", "The kubeconfig context to use.")
	address.ListenVar(flags, &o.listen, "listen", "127.0.0.1:18000", "Address for xDS, the status page, /metrics, /livez and /readyz.")
	flags.StringVar(&o.advertise, "advertise-address", "", "Host, or host and port, at which clients reach this replica. Replicas that set it tell clients of each other.")
	flags.Var(&o.affinity, "affinity", "Affinity of clients that set no affinity, unless the policy sets one: one of "+balancer.AffinityChoices()+".")
	address.MapVar(flags, &o.addressMap, "address-map", "Rewrites advertised addresses, for probes and for clients: ADVERTISED=REACHABLE, each a host or a host and port.")
	flags.StringVar(&o.namespace, "namespace", kube.Namespace, "Namespace of the policy ConfigMap and the Leases.")
	flags.StringVar(&o.stateFile, "state-file", "", "File in which to keep the last members, to start from when the kubeconfig's server is down. Defaults to one in the user's cache folder.")
	flags.BoolVar(&o.writeBack, "write-endpoints", false, "Keep the kubernetes Service's endpoints equal to the healthy apiservers. For --endpoint-reconciler-type=none.")
	flags.StringVar(&o.checksFile, "checks-file", "", "File of further reads and dry-run creates that each apiserver must serve. Read at the start.")
	o.discovery.addFlags(flags)
	o.etcd.addFlags(flags)

	flags.StringVar(&o.tls.Cert, "tls-cert-file", "", "Serving certificate. Reloaded when it changes.")
	flags.StringVar(&o.tls.Key, "tls-private-key-file", "", "Key of the serving certificate.")
	flags.StringVar(&o.tls.CA, "client-ca-file", "", "Accept clients with a certificate from these CAs. "+
		"Unless the kubeconfig's CA signed it, RBAC sees its name and groups with the prefix "+authn.ForeignPrefix+".")
	flags.StringVar(&o.tokenAudience, "token-audience", "", "Accept clients with a ServiceAccount token for this audience.")
	flags.StringSliceVar(&o.alwaysAllow, "always-allow-groups", []string{"system:masters"},
		"Groups that may see the clients, the history, the status page, /metrics and /debug/pprof without the cluster being asked.")
	flags.BoolVar(&o.allowPlaintext, "insecure-allow-plaintext", false, "Serve without TLS or credentials on an address other than loopback. Anyone who can connect then sees the clients and the history.")
	flags.IntVar(&o.maxClients, "max-clients", 20000, "The most xDS clients to serve. More are refused, and try another replica.")
	address.ListenVar(flags, &o.probeAddress, "health-probe-bind-address", "", "A further, plaintext, address for /livez and /readyz.")
	address.ListenVar(flags, &o.metricsAddress, "metrics-bind-address", "", "A further, plaintext, address for /metrics, which needs no credentials there. The metrics name no client.")
	flags.BoolVar(&o.profiling, "profiling", false, "Serve /debug/pprof on the --listen address.")
	flags.DurationVar(&o.shutdownDelay, "shutdown-delay-duration", 0, "How long to go on serving after SIGTERM, with /readyz failing.")
	o.logging.AddFlags(flags)
}

func (o *options) authenticates() bool { return o.tls.CA != "" || o.tokenAudience != "" }

// servingConfig checks the flags that say who can reach the server.
func (o *options) servingConfig(ctx context.Context) (serving.Config, error) {
	// The spare connections let clients past the limit be told so.
	config := serving.Config{Profiling: o.profiling, ShutdownDelay: o.shutdownDelay, MaxConnections: o.maxClients + 1000}
	for i, group := range o.alwaysAllow {
		if o.alwaysAllow[i] = strings.TrimSpace(group); o.alwaysAllow[i] == "" {
			return config, errors.New("--always-allow-groups has an empty name: remove the stray comma")
		}
	}
	var err error
	local, secure := address.IsLoopback(address.HostOf(o.listen)), o.tls.Cert != "" || o.tls.Key != ""
	switch {
	case o.listen == "":
		return config, errors.New("--listen needs an address, such as 127.0.0.1:18000")
	case o.maxClients < 1 || o.shutdownDelay < 0:
		return config, errors.New("--max-clients must be at least 1, and --shutdown-delay-duration must not be negative")
	case !secure && o.authenticates():
		return config, errors.New("--client-ca-file and --token-audience need TLS: set --tls-cert-file and --tls-private-key-file")
	case !secure && !local && !o.allowPlaintext:
		return config, fmt.Errorf("--listen %s is not loopback: set --tls-cert-file and --tls-private-key-file, "+
			"with --client-ca-file or --token-audience, or else --insecure-allow-plaintext", o.listen)
	case secure && !local && !o.authenticates():
		return config, fmt.Errorf("--listen %s is not loopback, so clients need credentials: set --client-ca-file or --token-audience", o.listen)
	case secure:
		if config.TLS, err = o.tls.Server(serving.Protocols(), ratelog.New(ctx, "Cannot reload the TLS files; the last good ones stay")); err != nil {
			return config, fmt.Errorf("--tls-cert-file, --tls-private-key-file or --client-ca-file: %w", err)
		}
	}
	return config, nil
}

func (o *options) controlPlaneConfig(log logr.Logger) (controlplane.Config, error) {
	config := controlplane.Config{
		Affinity: cmp.Or(o.affinity, balancer.AffinityClient), Namespace: o.namespace, StateFile: o.stateFile, AddressMap: o.addressMap,
		Listed: o.discovery.kind == discovery.KindStatic, WriteBack: o.writeBack, MaxClients: o.maxClients, Log: log,
	}
	var err error
	if problems := validation.IsDNS1123Label(o.namespace); len(problems) > 0 {
		return config, fmt.Errorf("--namespace: %s", problems[0])
	}
	if o.advertise != "" {
		_, port := address.Split(o.listen)
		if config.Advertise, err = address.WithPort(o.advertise, port); err != nil {
			return config, fmt.Errorf("--advertise-address: %w", err)
		}
		if ip := net.ParseIP(address.HostOf(config.Advertise)); ip.IsUnspecified() {
			return config, fmt.Errorf("--advertise-address: %s names no machine; give the address that clients reach", ip)
		}
	}
	if err := o.discovery.check(o.writeBack); err != nil {
		return config, err
	}
	config.Source = func(client kubernetes.Interface) discovery.Source {
		return discovery.WithNodes(o.discovery.source(client, o.namespace), client, o.discovery.nodeSelector)
	}
	if o.checksFile != "" {
		if config.Checks, err = checks.Read(o.checksFile); err != nil {
			return config, fmt.Errorf("--checks-file: %w", err)
		}
	}
	if config.Etcd, err = o.etcd.backend(); err != nil {
		return config, err
	}

	resolved, err := kubeconfig.Resolve(kubeconfig.Load(o.kubeconfig, &clientcmd.ConfigOverrides{CurrentContext: o.context}))
	if err != nil {
		return config, err
	}
	origin, err := resolved.Origin()
	if err != nil {
		return config, fmt.Errorf("the kubeconfig's server: %w", err)
	}
	config.Cluster, config.Alternates, config.Credentials = resolved.Config, resolved.Servers(), origin.Credentials
	if resolved.Disabled {
		return config, fmt.Errorf("the kubeconfig's cluster %q has apilb disabled: choose another with --kubeconfig or --context", resolved.ClusterName)
	}
	server := front.Server{Config: resolved.Config, Origin: origin, AddressMap: config.AddressMap}
	if source := config.Source; o.discovery.kind == discovery.KindEndpointSlice && len(resolved.AlternateServers) == 0 {
		config.Source = func(client kubernetes.Interface) discovery.Source { return unlessGateway(source(client), server) }
	}
	if config.StateFile == "" {
		if config.StateFile, err = statefile.DefaultPath("xds-server", o.listen+" "+origin.String()); err != nil {
			log.Error(err, "Not saving the members; set --state-file")
		}
	}
	if _, err := os.Stat(config.StateFile); err != nil {
		config.Recall = func(ctx context.Context) []discovery.Member { return recall(ctx, resolved, server) }
	}
	return config, nil
}

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/address"
	"github.com/apilb/apilb/internal/bootstrap"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/xdsnode"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	defaultXDSServer = "127.0.0.1:18000"
	// apiTimeout bounds a short command's requests, unless --request-timeout does.
	apiTimeout = 15 * time.Second
)

// clusterFlags say how to reach the cluster, as kubectl's do.
type clusterFlags struct {
	path       string
	overrides  clientcmd.ConfigOverrides
	addressMap map[string]string
}

func (f *clusterFlags) add(flags *pflag.FlagSet) {
	flags.StringVar(&f.path, "kubeconfig", "", "Path of the kubeconfig. Defaults to $KUBECONFIG, then ~/.kube/config, then the pod's service account.")
	flags.StringVar(&f.overrides.CurrentContext, "context", "", "The kubeconfig context to use.")
	flags.StringVarP(&f.overrides.ClusterInfo.Server, "server", "s", "", "Use this apiserver alone, in place of those in the kubeconfig.")
	flags.StringVar(&f.overrides.AuthInfo.Impersonate, "as", "", "User to impersonate.")
	flags.StringVar(&f.overrides.Timeout, "request-timeout", "", "How long to wait for one request to the cluster, such as 30s.")
	addAddressMap(flags, &f.addressMap)
}

func addAddressMap(flags *pflag.FlagSet, into *map[string]string) {
	flags.StringToStringVar(into, "address-map", nil, "Rewrites advertised addresses: ADVERTISED=REACHABLE, each a host or a host and port.")
}

func addNamespace(flags *pflag.FlagSet, into *string) {
	flags.StringVarP(into, "namespace", "n", kube.Namespace, "Namespace of the policy ConfigMap and the Leases.")
}

func (f *clusterFlags) clientConfig() clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = f.path
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &f.overrides)
}

func (f *clusterFlags) balance(ctx context.Context, options clientlb.Options) (*clientlb.Balancer, error) {
	if _, err := parseAddressMap(f.addressMap); err != nil {
		return nil, err
	}
	options.AddressMap = f.addressMap
	return clientlb.NewFromClientConfig(ctx, f.clientConfig(), options)
}

func parseAddressMap(entries map[string]string) (address.Map, error) {
	m, err := address.NewMap(entries)
	if err != nil {
		return nil, fmt.Errorf("--address-map: %w", err)
	}
	return m, nil
}

// connect returns a balanced client for a short command, and what closes it.
func (f *clusterFlags) connect(cmd *cobra.Command) (kubernetes.Interface, func(), error) {
	lb, err := f.balance(cmd.Context(), clientlb.Options{Logger: logr.New(&notices{out: cmd.ErrOrStderr()})})
	if err != nil {
		return nil, nil, err
	}
	config := lb.Config()
	config.Timeout = cmp.Or(config.Timeout, apiTimeout)
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, nil, errors.Join(err, lb.Close())
	}
	return client, func() { lb.Close() }, nil
}

// xdsFlags say how to reach xds-server.
type xdsFlags struct {
	servers   []string
	bootstrap string
	creds     bootstrap.Server
}

func (f *xdsFlags) add(flags *pflag.FlagSet) {
	flags.StringSliceVar(&f.servers, "xds-server", nil, "Host and port of an xds-server. May be repeated. Defaults to "+defaultXDSServer+".")
	flags.StringVar(&f.bootstrap, "xds-bootstrap", "", "An xDS bootstrap file, in place of the other --xds flags. Defaults to $"+bootstrap.Env+".")
	flags.StringVar(&f.creds.Files.CA, "xds-ca-file", "", "CA of xds-server's certificate. Turns on TLS.")
	flags.StringVar(&f.creds.Files.Cert, "xds-cert-file", "", "Client certificate for xds-server.")
	flags.StringVar(&f.creds.Files.Key, "xds-key-file", "", "Key of the client certificate.")
	flags.StringVar(&f.creds.TokenFile, "xds-token-file", "", "File with a ServiceAccount token for xds-server.")
	flags.StringVar(&f.creds.ServerName, "xds-server-name", "", "Name that every replica's certificate has. Defaults to the host of --xds-server.")
}

// given reports whether the user said where xds-server is.
func (f *xdsFlags) given() bool {
	return len(f.servers) > 0 || f.bootstrap != "" || os.Getenv(bootstrap.Env) != ""
}

// describe returns the flags as a bootstrap, whose files need not exist on this machine.
func (f *xdsFlags) describe() (bootstrap.Config, error) {
	creds := f.creds
	creds.TLS = creds != bootstrap.Server{}
	if len(f.servers) > 0 || creds.TLS {
		if f.bootstrap != "" {
			return bootstrap.Config{}, errors.New("--xds-bootstrap replaces the other --xds flags: give one or the others")
		}
	} else if path := cmp.Or(f.bootstrap, os.Getenv(bootstrap.Env)); path != "" {
		return bootstrap.Load(path)
	}
	if (creds.Files.Cert == "") != (creds.Files.Key == "") {
		return bootstrap.Config{}, errors.New("--xds-cert-file and --xds-key-file must be given together")
	}
	for _, path := range []*string{&creds.Files.CA, &creds.Files.Cert, &creds.Files.Key, &creds.TokenFile} {
		*path = absolute(*path)
	}
	servers := f.servers
	if len(servers) == 0 {
		servers = []string{defaultXDSServer}
	}
	var config bootstrap.Config
	for _, text := range servers {
		var err error
		if creds.Address, err = bootstrap.ParseAddress(text); err != nil {
			return config, fmt.Errorf("--xds-server: %w", err)
		}
		config.Servers = append(config.Servers, creds)
	}
	return config, nil
}

// config is describe for a command that will itself connect.
func (f *xdsFlags) config() (bootstrap.Config, error) {
	config, err := f.describe()
	if err == nil {
		if err = config.Servers[0].CheckFiles(); err != nil {
			err = fmt.Errorf("the credentials for xds-server: %w", err)
		}
	}
	return config, err
}

// absolute keeps a path right when it is written into a config that is read elsewhere.
func absolute(path string) string {
	if abs, err := filepath.Abs(path); err == nil && path != "" {
		return abs
	}
	return path
}

// sidecarFlags are those that Envoy and the proxy share.
type sidecarFlags struct {
	xds      xdsFlags
	listen   string
	identity xdsnode.Identity
	seeds    []string
	caFile   string
}

func (f *sidecarFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	f.xds.add(flags)
	flags.StringVar(&f.listen, "listen", "127.0.0.1:7445", "Address on which to accept clients.")
	flags.StringVar(&f.identity.ID, "id", "", "Affinity key, different for each sidecar. Defaults to the host name and the program's name.")
	flags.StringVar(&f.identity.Client.Node, "node", "", "This machine's Kubernetes node, for local affinity. Defaults to $APILB_NODE, then $NODE_NAME.")
	flags.StringVar(&f.identity.Zone, "zone", "", "This machine's zone, for local affinity. Defaults to $APILB_ZONE.")
	flags.Var(&f.identity.Affinity, "apiserver-affinity", "One of "+balancer.AffinityChoices+", where resource acts as client. Defaults to what the control plane says.")
	flags.StringSliceVar(&f.seeds, "apiserver-endpoints", nil, "Apiservers to use when no control plane has named any.")
	flags.StringVar(&f.caFile, "certificate-authority", "", "The cluster's CA. With it, the sidecar's own checks ask /readyz, and see a server that has lost etcd.")
	complete(cmd, "apiserver-affinity", balancer.AffinityChoices)
}

func (f *sidecarFlags) parseSeeds() ([]address.Server, error) {
	servers, err := address.ParseAlternates(address.Server{}, f.seeds)
	for _, s := range servers {
		if s.Scheme != "https" || s.Prefix != "" {
			err = fmt.Errorf("%s: a sidecar passes TLS through, so a server must be https, with no path", s)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("--apiserver-endpoints: %w", err)
	}
	return servers, nil
}

// parseOutput reads -o, whose first choice is the default.
func parseOutput(text string, choices ...string) (string, error) {
	for _, choice := range choices {
		if text == "" || strings.EqualFold(text, choice) {
			return choice, nil
		}
	}
	return "", fmt.Errorf("--output: unknown format %q: choose one of %s", text, strings.Join(choices, ", "))
}

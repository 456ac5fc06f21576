package cli

import (
	"cmp"
	"context"
	"os"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/cmdline"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/reach"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/balancer"
)

// apiTimeout bounds a short command's requests, unless --request-timeout does.
const apiTimeout = 15 * time.Second

// clusterFlags say how to reach the cluster, as kubectl's do.
type clusterFlags struct {
	path       string
	overrides  clientcmd.ConfigOverrides
	addressMap address.Map
	xds        cmdline.XDS
	// purpose, quiet and relayed are as in reach.Config.
	purpose        string
	quiet, relayed bool
	loaded         clientcmd.ClientConfig
	resolved       func() (kubeconfig.Resolved, error)
}

// addChoice adds only the flags that choose a cluster and its xds-servers.
func (f *clusterFlags) addChoice(flags *pflag.FlagSet) {
	flags.StringVar(&f.path, "kubeconfig", "", "Path of the kubeconfig. Defaults to $KUBECONFIG, then ~/.kube/config, then the pod's service account.")
	flags.StringVar(&f.overrides.CurrentContext, "context", "", "The kubeconfig context to use.")
	f.xds.AddFlags(flags)
}

func (f *clusterFlags) add(flags *pflag.FlagSet) {
	f.addChoice(flags)
	flags.StringVarP(&f.overrides.ClusterInfo.Server, "server", "s", "", "Use this apiserver alone, in place of those in the kubeconfig.")
	flags.StringVar(&f.overrides.AuthInfo.Impersonate, "as", "", "User to impersonate.")
	flags.StringVar(&f.overrides.Timeout, "request-timeout", "", "How long to wait for one request to the cluster, such as 30s.")
	cmdline.AddAddressMap(flags, &f.addressMap)
}

func addNamespace(flags *pflag.FlagSet, into *string) {
	flags.StringVarP(into, "namespace", "n", kube.Namespace, "Namespace of the policy ConfigMap and the Leases.")
}

// clientConfig reads the kubeconfig at most once, since it may be a pipe.
func (f *clusterFlags) clientConfig() clientcmd.ClientConfig {
	if f.loaded == nil {
		f.loaded = kubeconfig.Load(f.path, &f.overrides)
	}
	return f.loaded
}

// resolve makes the config of the chosen cluster, once.
func (f *clusterFlags) resolve() (kubeconfig.Resolved, error) {
	if f.resolved == nil {
		f.resolved = sync.OnceValues(func() (kubeconfig.Resolved, error) { return kubeconfig.Resolve(f.clientConfig()) })
	}
	return f.resolved()
}

// addBalancing adds the flags that say how to choose among apiservers. It comes after add.
func addBalancing(cmd *cobra.Command, options *clientlb.Options) {
	// Of two flags with one name, the first stays.
	library := pflag.NewFlagSet("", pflag.ContinueOnError)
	options.AddFlags(library)
	cmd.Flags().AddFlagSet(library)
	complete(cmd, "apiserver-affinity", balancer.AffinityChoices())
}

// followBootstrap takes the bootstrap from the cluster's kubeconfig extension, unless a
// flag says otherwise. A kubeconfig that was not asked for need not load.
func (f *clusterFlags) followBootstrap() error {
	if f.xds.Flagged() {
		return nil
	}
	resolved, err := f.resolve()
	if err != nil && (f.path != "" || f.overrides.CurrentContext != "" || os.Getenv("KUBECONFIG") != "") {
		return err
	}
	f.xds.Bootstrap = resolved.XDSBootstrap
	return nil
}

// xdsServers returns the xds-servers that the flags, the kubeconfig or the environment name, or else the default.
func (f *clusterFlags) xdsServers() (bootstrap.Config, error) {
	if err := f.followBootstrap(); err != nil {
		return bootstrap.Config{}, err
	}
	return f.xds.Config()
}

// balance is how every command reaches the cluster. Of the options it takes those that have flags, and the logger.
func (f *clusterFlags) balance(ctx context.Context, options clientlb.Options) (*reach.Cluster, error) {
	config := reach.Config{Servers: options.Servers, AddressMap: f.addressMap, Affinity: options.Affinity, Purpose: f.purpose, Quiet: f.quiet, Relayed: f.relayed, Log: options.Logger}
	var err error
	if config.Cluster, err = f.resolve(); err != nil {
		return nil, err
	}
	// --server means that server alone, unless a flag beside it says otherwise.
	f.xds.Bootstrap = cmp.Or(f.xds.Bootstrap, options.Bootstrap)
	if !config.Cluster.Alone() || f.xds.Flagged() {
		if config.XDS, err = f.xdsServers(); err != nil {
			return nil, err
		}
		switch {
		case !f.xds.Given():
			config.XDSSource = reach.Guessed
		case f.xds.Flagged():
			config.XDSSource = reach.Named
		default:
			config.XDSSource = reach.Environment
		}
	}
	return reach.Open(ctx, config)
}

// connect returns a balanced client for a short command, and what closes it.
func (f *clusterFlags) connect(cmd *cobra.Command) (kubernetes.Interface, func(), error) {
	client, lb, err := f.open(cmd)
	if err != nil {
		return nil, nil, err
	}
	return client, lb.Close, nil
}

// open is connect for a command that also goes to the apiservers directly, and must ask the cluster first.
func (f *clusterFlags) open(cmd *cobra.Command) (kubernetes.Interface, *reach.Cluster, error) {
	f.purpose, f.quiet = cmd.Name(), true
	lb, err := f.balance(cmd.Context(), clientlb.Options{Logger: logr.New(&notices{out: cmd.ErrOrStderr()})})
	if err != nil {
		return nil, nil, err
	}
	config := lb.Config()
	// client-go's own limit of five requests a second would be most of a short command's time.
	config.Timeout, config.QPS = cmp.Or(config.Timeout, apiTimeout), -1
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		lb.Close()
		return nil, nil, err
	}
	return client, lb, nil
}

package cli

import (
	"cmp"
	"context"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/cli/run"
	"github.com/apilb/apilb/internal/cli/run/lend"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/reach"
	"github.com/apilb/apilb/internal/xds/bootstrap"
)

// runOptions implements run.Clusters.
type runOptions struct {
	cluster  clusterFlags
	balancer clientlb.Options
}

func runCommand() *cobra.Command {
	var o runOptions
	cmd := &cobra.Command{
		Use:   "run -- COMMAND [ARGUMENT...]",
		Short: "Run a command with failover between apiservers",
		Long: "Run a command with a stand-in for your kubeconfig, whose contexts all go through the balancer. The stand-in is in $KUBECONFIG, " +
			"and replaces a file that the command is given with --kubeconfig. It holds none of your credentials. " +
			"What the command changes in it is saved to your own kubeconfig when the command ends.\n\n" +
			"A context that leads through a gateway stays on that gateway, unless a flag or the kubeconfig's apilb extension names other servers. " +
			"A question about one server, such as /readyz or /metrics, goes to the server that the context names.\n\n" +
			"In a pod, the command's in-cluster config goes through the balancer too.\n\n" +
			"Signals are passed on. The exit code is the command's, 128 plus the signal that ended it, or 127 if it could not be started.",
		Example: "  apilb run -- kubectl get pods\n  alias kubectl='apilb run -- kubectl'",
		Args:    cobra.MinimumNArgs(1),
		RunE:    func(cmd *cobra.Command, args []string) error { return o.run(cmd, args) },
	}
	cmd.Flags().SetInterspersed(false)
	o.cluster.add(cmd.Flags())
	addBalancing(cmd, &o.balancer)
	return cmd
}

func (o *runOptions) run(cmd *cobra.Command, line run.CommandLine) error {
	o.cluster.relayed = true
	o.cluster.purpose, o.balancer.Logger = line.Program(), logr.New(&notices{out: cmd.ErrOrStderr()})
	code, err := run.Run(cmd.Context(), line, run.Options{
		Flags: cmd.Flags(), Kubeconfig: o.cluster.path, Context: o.cluster.overrides.CurrentContext, Clusters: o, Stderr: cmd.ErrOrStderr(),
	})
	if code != 0 {
		return exitError{code, err}
	}
	return err
}

func (o *runOptions) Load(path string) clientcmd.ClientConfig {
	o.cluster.path = path
	return o.cluster.clientConfig()
}

func (o *runOptions) Resolve() (kubeconfig.Resolved, error) { return o.cluster.resolve() }

func (o *runOptions) OpenChosen(ctx context.Context) (*reach.Cluster, error) {
	return o.cluster.balance(ctx, o.balancer)
}

func (o *runOptions) OpenOther(ctx context.Context, contextName string, route lend.Route, inChosenCluster bool) (*reach.Cluster, error) {
	flags := &clusterFlags{path: o.cluster.path, overrides: o.cluster.overrides, addressMap: o.cluster.addressMap, xds: o.cluster.xds, purpose: o.cluster.purpose, relayed: true}
	flags.overrides.Context = clientcmdapi.Context{Cluster: route.Cluster, AuthInfo: route.User}
	flags.overrides.CurrentContext = cmp.Or(contextName, flags.overrides.CurrentContext)
	if inChosenCluster {
		return flags.balance(ctx, o.balancer)
	}

	// The servers that the flags and the environment name are the chosen cluster's.
	flags.overrides.ClusterInfo.Server = ""
	config := reach.Config{
		XDSSource: reach.Named, AddressMap: flags.addressMap, Affinity: o.balancer.Affinity, Purpose: flags.purpose, Relayed: true, Log: o.balancer.Logger,
	}
	var err error
	if config.Cluster, err = flags.resolve(); err == nil && config.Cluster.XDSBootstrap != "" {
		config.XDS, err = bootstrap.Load(config.Cluster.XDSBootstrap)
	}
	if err != nil {
		return nil, err
	}
	return reach.Open(ctx, config)
}

func (o *runOptions) OpenInCluster(ctx context.Context) (*reach.Cluster, error) {
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, err
	}
	return reach.Open(ctx, reach.Config{
		Cluster: kubeconfig.Resolved{Config: config}, AddressMap: o.cluster.addressMap, Affinity: o.balancer.Affinity, Purpose: o.cluster.purpose, Log: o.balancer.Logger,
	})
}

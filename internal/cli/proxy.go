package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/nodeproxy"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/program/logging"
	"github.com/apilb/apilb/internal/program/process"
)

type proxyOptions struct {
	sidecarFlags
	logging logging.Options
	config  nodeproxy.Config
}

func proxyCommand() *cobra.Command {
	var o proxyOptions
	cmd := &cobra.Command{
		Use:   "proxy",
		Short: "Lead a node's programs to healthy apiservers",
		Long: "Pass TLS connections through to healthy apiservers.\n\n" +
			"With --serving-dir, also read the requests of callers that ask for the TLS name " + servingca.Name + ", and give them the promises of clientlb. " +
			"apilb kubeconfig --sidecar-ca writes their kubeconfigs.\n\n" +
			"A socket from systemd takes the place of --listen, and keeps callers waiting while the proxy restarts.",
		Example: "  apilb proxy --xds-server 127.0.0.1:18000 --listen 127.0.0.1:7445 --id node-7 --state-file /var/lib/apilb/proxy.json",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	o.add(cmd)
	addAddressMap(cmd.Flags(), &o.config.AddressMap)
	cmd.Flags().StringVar(&o.config.StateFile, "state-file", "", "File in which to keep the endpoints, to start from after a reboot. Defaults to one in the user's cache folder.")
	address.ListenVar(cmd.Flags(), &o.config.MetricsAddress, "metrics-bind-address", "", "Address for /metrics, /livez and /readyz, in plaintext and with no credentials. Off by default.")
	cmd.Flags().DurationVar(&o.config.Rebalance, "rebalance-period", 0,
		"Time over which passed connections are closed, to return to the preferred server. That ends their exec sessions, and may cut a write. 0 leaves them where they are.")
	cmd.Flags().StringVar(&o.config.ServingDir, "serving-dir", "", "Folder in which the proxy keeps its own CA, as ca.crt. Turns on reading requests, and needs --certificate-authority.")
	cmd.Flags().StringArrayVar(&o.config.Identities, "identity", nil, "Kubeconfig of a caller that has a client certificate, which is then used for that caller alone. May be repeated.")
	o.config.NeverOlderFor = []string{"kube-controller-manager", "kube-scheduler"}
	address.ListVar(cmd.Flags(), &o.config.NeverOlderFor, "never-older-for",
		"Programs whose requests, when read, never go to an apiserver of an older minor version than their User-Agent gives.")
	o.logging.AddFlags(cmd.Flags())
	return cmd
}

func (o *proxyOptions) run(cmd *cobra.Command) error {
	config := o.config
	if config.ServingDir == "" && (len(config.Identities) > 0 || cmd.Flags().Changed("never-older-for")) {
		return errors.New("--identity and --never-older-for apply only to requests that the proxy reads: add --serving-dir")
	}
	var logErr, xdsErr, seedsErr error
	config.Log, logErr = o.logging.New(cmd.ErrOrStderr())
	config.XDS, xdsErr = o.xds.describe()
	config.Seeds, seedsErr = o.parseSeeds()
	if err := errors.Join(logErr, xdsErr, seedsErr); err != nil {
		return err
	}
	config.Listen, config.CAFile = o.listen, o.caFile
	config.Client, config.Affinity = o.identity.Client, o.identity.Affinity
	process.CollectEarly()
	return nodeproxy.Run(process.UntilSignal(cmd.Context()), config)
}

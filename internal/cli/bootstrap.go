package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/cli/envoy"
	"github.com/apilb/apilb/internal/cmdline"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

func bootstrapCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bootstrap",
		Short: "Print the config that points a client at xds-server",
		Args:  cobra.ArbitraryArgs,
		RunE: func(*cobra.Command, []string) error {
			return errors.New("say which config to print: client or envoy")
		},
	}
	cmd.AddCommand(bootstrapClientCommand(), bootstrapEnvoyCommand())
	return cmd
}

func bootstrapClientCommand() *cobra.Command {
	var xds cmdline.XDS
	var zone string
	cmd := &cobra.Command{
		Use:     "client",
		Short:   "Print the xDS bootstrap file for Go clients, as JSON",
		Example: "  apilb bootstrap client --xds-server 127.0.0.1:18000 > xds-bootstrap.json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			config, err := xds.Describe()
			if err != nil {
				return err
			}
			config.Zone = cmp.Or(zone, config.Zone)
			text, err := config.Marshal()
			if err == nil {
				_, err = cmd.OutOrStdout().Write(text)
			}
			return err
		},
	}
	xds.AddFlags(cmd.Flags())
	cmd.Flags().StringVar(&zone, "zone", "", "The clients' zone, for local affinity.")
	return cmd
}

func bootstrapEnvoyCommand() *cobra.Command {
	var sidecar cmdline.Sidecar
	var config envoy.Config
	cmd := &cobra.Command{
		Use:     "envoy",
		Short:   "Print the bootstrap for an Envoy sidecar, as YAML",
		Example: "  apilb bootstrap envoy --xds-server 127.0.0.1:18000 --listen 127.0.0.1:7445 --id node-7 > envoy.yaml",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if sidecar.CAFile == "" && !cmd.Flags().Changed("probe-interval") {
				// Each such probe leaves a line in the apiserver's log.
				config.ProbeInterval = time.Second
			}
			if err := fillEnvoyConfig(&config, &sidecar); err != nil {
				return err
			}
			text, err := envoy.Bootstrap(config)
			if err == nil {
				_, err = cmd.OutOrStdout().Write(text)
			}
			return err
		},
	}
	sidecar.AddFlags(cmd.Flags())
	complete(cmd, "apiserver-affinity", balancer.AffinityChoices())
	address.ListenVar(cmd.Flags(), &config.Admin, "admin-address", "", "Loopback address for Envoy's admin port, which is off by default.")
	cmd.Flags().DurationVar(&config.ProbeInterval, "probe-interval", envoy.ProbeInterval, "Time between the sidecar's probes of one server. Without --certificate-authority the default is 1s.")
	cmd.Flags().DurationVar(&config.ProbeTimeout, "probe-timeout", envoy.ProbeTimeout, "How long a server may be silent before its connections are closed. Allow three round trips.")
	cmd.Flags().StringVar(&config.Cluster, "cluster", snapshot.APIServers, "What to proxy to: kube-apiserver or etcd.")
	complete(cmd, "cluster", snapshot.APIServers+", "+snapshot.Etcd)
	return cmd
}

func fillEnvoyConfig(config *envoy.Config, sidecar *cmdline.Sidecar) error {
	xds, err := sidecar.XDS.Describe()
	if err != nil {
		return err
	}
	config.XDS, config.Identity, config.CAFile = xds.Servers, sidecar.Identity, cmdline.Absolute(sidecar.CAFile)
	config.Identity.Client = xdsnode.Locate(config.Identity.Client, xds.Zone)
	listen, err := netip.ParseAddrPort(sidecar.Listen)
	if err != nil {
		return fmt.Errorf("--listen: %q is not an IP address and a port, such as 127.0.0.1:7445", sidecar.Listen)
	}
	config.Listen = listen.String()
	if admin, err := netip.ParseAddrPort(config.Admin); config.Admin != "" && (err != nil || !address.IsLoopback(admin.Addr().String())) {
		return fmt.Errorf("--admin-address: %q is not a loopback address and a port, such as 127.0.0.1:9901; the admin port has no authentication", config.Admin)
	}
	if min(config.ProbeInterval, config.ProbeTimeout) < 100*time.Millisecond {
		return errors.New("--probe-interval and --probe-timeout must each be at least 100ms")
	}
	if config.Cluster != snapshot.APIServers && config.Cluster != snapshot.Etcd {
		return fmt.Errorf("--cluster: unknown cluster %q: choose %s or %s", config.Cluster, snapshot.APIServers, snapshot.Etcd)
	}
	seeds, err := sidecar.Seeds()
	for _, s := range seeds {
		config.Seeds = append(config.Seeds, s.HostPort)
	}
	return err
}

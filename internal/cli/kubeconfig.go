package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/cli/servingca"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/server/discovery"
)

type kubeconfigOptions struct {
	cluster   clusterFlags
	sidecar   string
	sidecarCA string
	dryRun    bool
}

func kubeconfigCommand() *cobra.Command {
	var o kubeconfigOptions
	cmd := &cobra.Command{
		Use:   "kubeconfig",
		Short: "Add the cluster's apiservers to a kubeconfig, or print one for a sidecar",
		Long: "Set the current cluster's alternateServers to its present apiservers, in the file that defines it. " +
			"They come from xds-server if one is named, and else from the kubernetes EndpointSlice.\n\n" +
			"With --sidecar, change nothing, and print a kubeconfig for the current context that points at the sidecar.",
		Example: "  apilb kubeconfig\n  apilb kubeconfig --sidecar 127.0.0.1:7445 > sidecar.conf",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	o.cluster.add(cmd.Flags())
	o.cluster.xds.add(cmd.Flags())
	address.DialVar(cmd.Flags(), &o.sidecar, "sidecar", "", "Host and port of a sidecar to point at.")
	cmd.Flags().StringVar(&o.sidecarCA, "sidecar-ca", "", "The ca.crt in apilb proxy's --serving-dir. With it, the proxy reads the requests, and keeps the promises of clientlb.")
	cmd.Flags().BoolVar(&o.dryRun, "dry-run", false, "Print the servers that would be listed, and change nothing.")
	return cmd
}

func (o *kubeconfigOptions) run(cmd *cobra.Command) error {
	if o.sidecarCA != "" && o.sidecar == "" {
		return errors.New("--sidecar-ca needs the proxy's address: add --sidecar")
	}
	resolved, err := o.cluster.resolve()
	if err != nil {
		return err
	}
	if resolved.Cluster == nil {
		return errors.New("there is no kubeconfig entry to work from: name a file with --kubeconfig, and leave out --server")
	}
	if o.sidecar != "" {
		return o.printForSidecar(cmd)
	}

	addressMap, err := parseAddressMap(o.cluster.addressMap)
	if err != nil {
		return err
	}
	found, err := o.find(cmd)
	if err != nil {
		return err
	}
	own, _ := address.ParseServer(resolved.Config.Host) // Resolve has checked it.
	var alternates []string
	for _, hostPort := range found {
		if hostPort = addressMap.Apply(hostPort); hostPort != own.HostPort {
			alternates = append(alternates, "https://"+hostPort)
		}
	}
	slices.Sort(alternates)
	path := resolved.Cluster.LocationOfOrigin
	if !o.dryRun {
		if err := textfile.Edit(path, func(text []byte) ([]byte, error) {
			return kubeconfig.SetAlternates(text, resolved.ClusterName, alternates)
		}); err != nil {
			return fmt.Errorf("kubeconfig %s is unchanged: %w", path, err)
		}
		cmd.PrintErrf("Cluster %q in %s has %d alternate servers.\n", resolved.ClusterName, path, len(alternates))
	}
	for _, server := range alternates {
		fmt.Fprintln(cmd.OutOrStdout(), server)
	}
	return nil
}

func (o *kubeconfigOptions) printForSidecar(cmd *cobra.Command) (err error) {
	sidecar := kubeconfig.Sidecar{HostPort: o.sidecar}
	if o.sidecarCA != "" {
		sidecar.Name = servingca.Name
		if sidecar.CA, err = servingca.ReadCA(o.sidecarCA); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("--sidecar-ca: %w; apilb proxy makes it as it first starts with --serving-dir", err)
		} else if err != nil {
			return fmt.Errorf("--sidecar-ca: %w", err)
		}
	}
	text, err := kubeconfig.ForSidecar(o.cluster.clientConfig(), sidecar)
	if err == nil {
		_, err = cmd.OutOrStdout().Write(text)
	}
	return err
}

func (o *kubeconfigOptions) find(cmd *cobra.Command) ([]string, error) {
	if err := o.cluster.xds.follow(&o.cluster); err != nil {
		return nil, err
	}
	var found []string
	if o.cluster.xds.given() {
		config, err := o.cluster.xds.config()
		if err != nil {
			return nil, err
		}
		view, err := fleet.Ask(cmd.Context(), config, 0)
		for _, s := range view.Status.GetServers() {
			found = append(found, s.GetAddress())
		}
		if err == nil && len(found) == 0 {
			err = errors.New("xds-server has not found the apiservers yet; see its log")
		}
		return found, err
	}
	client, disconnect, err := o.cluster.connect(cmd)
	if err != nil {
		return nil, err
	}
	defer disconnect()
	members, err := discovery.Published(cmd.Context(), client)
	if err != nil {
		return nil, fmt.Errorf("%w; name an xds-server to ask instead, with --xds-server", err)
	}
	return discovery.Addresses(members), nil
}

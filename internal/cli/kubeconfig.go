package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/front"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/reach"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/pkg/snapshot"
)

// grantCommands make what deploy/overlays/users does, for a user who has only this program.
const grantCommands = `  kubectl -n default create role apilb-user --verb=get --resource=endpointslices.discovery.k8s.io --resource-name=kubernetes
  kubectl -n default create rolebinding apilb-user --role=apilb-user --group=system:authenticated`

type kubeconfigOptions struct {
	cluster       clusterFlags
	sidecar       string
	sidecarCA     string
	byName        bool
	dryRun, prune bool
	pastGateway   bool
}

func kubeconfigCommand() *cobra.Command {
	var o kubeconfigOptions
	cmd := &cobra.Command{
		Use:   "kubeconfig",
		Short: "Add the cluster's apiservers to a kubeconfig, or print one for a sidecar",
		Long: "Set the current cluster's alternateServers to its present apiservers, in the file that defines it. " +
			"They come from xds-server if one is named, and else from the kubernetes EndpointSlice. " +
			"A server that may only be restarting stays.\n\n" +
			"With --sidecar, change nothing, and print a kubeconfig for the current context that points at the sidecar. " +
			"With --sidecar-ca too, it points at the address on which that proxy reads every caller, and needs no TLS name.",
		Example: "  apilb kubeconfig\n  apilb kubeconfig --sidecar 127.0.0.1:7445 > sidecar.conf",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	o.cluster.add(cmd.Flags())
	address.DialVar(cmd.Flags(), &o.sidecar, "sidecar", "", "Host and port of a sidecar to point at.")
	cmd.Flags().StringVar(&o.sidecarCA, "sidecar-ca", "", "The ca.crt in apilb proxy's --serving-dir. With it, the proxy reads the requests, and keeps the promises of clientlb.")
	cmd.Flags().BoolVar(&o.byName, "sidecar-by-name", false,
		"With --sidecar-ca, keep the address of --sidecar, and ask to be read by the TLS name "+servingca.Name+". Use it for a kubelet, if systemd holds that port.")
	cmd.Flags().BoolVar(&o.dryRun, "dry-run", false, "Print the servers that would be listed, and change nothing.")
	cmd.Flags().BoolVar(&o.prune, "prune", false, "Drop the servers that are not members now, though they may only be restarting.")
	cmd.Flags().BoolVar(&o.pastGateway, "past-gateway", false, "List the apiservers though the cluster's server is a gateway. Your credentials and requests will then go round it.")
	return cmd
}

func (o *kubeconfigOptions) run(cmd *cobra.Command) error {
	if o.sidecarCA != "" && o.sidecar == "" {
		return errors.New("--sidecar-ca needs the proxy's address: add --sidecar")
	}
	if o.byName && o.sidecarCA == "" {
		return errors.New("--sidecar-by-name applies only to a proxy that reads requests: add --sidecar-ca")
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

	if resolved.Disabled {
		return fmt.Errorf("cluster %q has apilb disabled: take that out of its extension in %s first", resolved.ClusterName, resolved.Cluster.LocationOfOrigin)
	}

	found, err := o.find(cmd)
	if err != nil {
		return err
	}
	if err := o.refuseGateway(cmd.Context(), resolved, found); err != nil {
		return err
	}
	own, _ := address.ParseServer(resolved.Config.Host) // Resolve has checked it.
	var alternates []string
	for _, hostPort := range found {
		hostPort = o.cluster.addressMap.Apply(hostPort)
		if hostPort != own.HostPort {
			alternates = append(alternates, "https://"+hostPort)
		}
	}
	alternates = o.reconcile(cmd, resolved.AlternateServers, alternates)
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

// refuseGateway keeps a command that was run in the wrong context from leading every later one past that context's gateway.
func (o *kubeconfigOptions) refuseGateway(ctx context.Context, resolved kubeconfig.Resolved, found []string) error {
	origin, err := resolved.Origin()
	if err != nil || o.pastGateway || o.dryRun {
		return err
	}
	var members []snapshot.Member
	for _, hostPort := range found {
		members = append(members, snapshot.Member{Address: hostPort})
	}
	if kind, _ := (front.Server{Config: resolved.Config, Origin: origin, AddressMap: o.cluster.addressMap}).Examine(ctx, members); kind == front.Gateway {
		return fmt.Errorf("%s is a gateway, and listing the apiservers would send your credentials past it: choose another --context, or add --past-gateway", origin)
	}
	return nil
}

// reconcile returns the servers to list, and says what becomes of those that were listed and were not found.
func (o *kubeconfigOptions) reconcile(cmd *cobra.Command, listed, found []string) []string {
	canonical := func(text string) string {
		server, _ := address.ParseServer(text) // Resolve has checked it.
		return server.String()
	}
	// xds-server itself tells a server that is lost from one that is gone.
	if !o.prune && !o.cluster.xds.Given() {
		for _, server := range reach.Absent(listed, found, canonical) {
			cmd.PrintErrf("Keeping %s, which is not a member now; --prune drops it.\n", canonical(server))
			found = append(found, canonical(server))
		}
	}
	for _, server := range listed {
		if !slices.Contains(found, canonical(server)) {
			cmd.PrintErrf("Dropping %s.\n", canonical(server))
		}
	}
	slices.Sort(found)
	return slices.Compact(found)
}

func (o *kubeconfigOptions) find(cmd *cobra.Command) ([]string, error) {
	config, err := o.cluster.xdsServers()
	if err != nil {
		return nil, err
	}
	if o.cluster.xds.Given() {
		var found []string
		view, err := fleet.Ask(cmd.Context(), config, 0)
		for _, s := range allServers(view.Status) {
			if s.GetLost() == nil || !o.prune {
				found = append(found, s.GetAddress())
			}
		}
		if err == nil && len(found) == 0 {
			err = errNoneFound
		}
		return found, err
	}
	client, disconnect, err := o.cluster.connect(cmd)
	if err != nil {
		return nil, err
	}
	defer disconnect()
	members, err := discovery.Published(cmd.Context(), client)
	if apierrors.IsForbidden(err) {
		return nil, fmt.Errorf("%w\nName an xds-server to ask instead, with --xds-server, or have an administrator run:\n%s", err, grantCommands)
	} else if err != nil {
		return nil, fmt.Errorf("%w; or name an xds-server to ask instead, with --xds-server", kube.Diagnose(err))
	}
	return discovery.Addresses(members), nil
}

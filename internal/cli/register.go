package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/program/logging"
	"github.com/apilb/apilb/internal/program/process"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/server/lease"
)

type registerOptions struct {
	cluster clusterFlags
	holder  lease.Holder
	logging logging.Options
}

func registerCommand() *cobra.Command {
	o := registerOptions{holder: lease.Holder{Role: lease.APIServer}}
	cmd := &cobra.Command{
		Use:   "register",
		Short: "Announce the apiserver on this machine with a Lease",
		Long: "Announce the apiserver on this machine to xds-server --discovery=lease. " +
			"The Lease is renewed while the server is ready, and withdrawn on SIGTERM.",
		Example: "  apilb register --advertise-address 10.0.0.1:6443 --node cp-1 --zone eu-1a",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags, member := cmd.Flags(), &o.holder.Member
	o.cluster.add(flags)
	addNamespace(flags, &o.holder.Namespace)
	flags.StringVar(&member.Address, "advertise-address", "", "The apiserver's IP address and port, as clients reach it. Defaults to the kubeconfig's server.")
	flags.StringVar(&member.Node, "node", "", "The apiserver's node. Defaults to $NODE_NAME, or else xds-server looks it up.")
	flags.StringVar(&member.Zone, "zone", "", "The apiserver's zone. Defaults to that of its node.")
	flags.Uint32Var(&member.Weight, "weight", policy.DefaultWeight, "The apiserver's weight, unless the policy sets one.")
	o.logging.AddFlags(flags)
	return cmd
}

func (o *registerOptions) run(cmd *cobra.Command) error {
	log, err := o.logging.New(cmd.ErrOrStderr())
	if err != nil {
		return err
	}
	member := &o.holder.Member
	if err := policy.CheckWeight(int(member.Weight)); err != nil {
		return fmt.Errorf("--weight: %w", err)
	}
	resolved, err := o.cluster.resolve()
	if err != nil {
		return err
	}
	server, err := address.ParseServer(cmp.Or(member.Address, resolved.Config.Host))
	if err == nil && !address.IsIP(address.HostOf(server.HostPort)) {
		err = fmt.Errorf("%s is a name, which may stand for several servers: give this one's IP address and port", server.HostPort)
	}
	if err != nil {
		return fmt.Errorf("--advertise-address: %w", err)
	}
	member.Address, member.Node = server.HostPort, cmp.Or(member.Node, os.Getenv("NODE_NAME"))
	origin, err := resolved.Origin()
	if err != nil {
		return err
	}
	direct, err := health.NewDirectFrom(origin, resolved.Config)
	if err != nil {
		return err
	}
	o.holder.Ready = func(ctx context.Context) error {
		if result, _ := direct.Ask(ctx, o.cluster.addressMap.Apply(member.Address), detector.Ready); result.Failure != "" {
			return errors.New(member.Address + ": " + result.Failure)
		}
		return nil
	}

	ctx := klog.NewContext(process.UntilSignal(cmd.Context()), log)
	o.cluster.purpose = cmd.Name()
	lb, err := o.cluster.balance(ctx, clientlb.Options{Logger: log})
	if err != nil {
		return err
	}
	defer lb.Close()
	if o.holder.Client, err = kubernetes.NewForConfig(lb.Config()); err != nil {
		return err
	}
	if err := o.holder.Run(ctx); err != nil {
		log.Error(err, "Cannot withdraw the Lease; it will expire")
	}
	return nil
}

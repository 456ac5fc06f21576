package cli

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/client/feed"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/proxy"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/program/logging"
	"github.com/apilb/apilb/internal/program/process"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/snapshot"
)

type proxyOptions struct {
	sidecarFlags
	addressMap map[string]string
	stateFile  string
	rebalance  time.Duration
	logging    logging.Options
}

func proxyCommand() *cobra.Command {
	var o proxyOptions
	cmd := &cobra.Command{
		Use:     "proxy",
		Short:   "Pass a node's TLS connections through to healthy apiservers",
		Example: "  apilb proxy --xds-server 127.0.0.1:18000 --listen 127.0.0.1:7445 --id node-7 --state-file /var/lib/apilb/proxy.json",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	o.add(cmd)
	addAddressMap(cmd.Flags(), &o.addressMap)
	cmd.Flags().StringVar(&o.stateFile, "state-file", "", "File in which to keep the endpoints, to start from after a reboot. Defaults to one in the user's cache folder.")
	cmd.Flags().DurationVar(&o.rebalance, "rebalance-period", 2*time.Minute, "Time over which connections return to the preferred server. 0 leaves them where they are.")
	o.logging.AddFlags(cmd.Flags())
	return cmd
}

func (o *proxyOptions) run(cmd *cobra.Command) error {
	log, err := o.logging.New(cmd.ErrOrStderr())
	if err != nil {
		return err
	}
	xds, xdsErr := o.xds.config()
	seeds, seedsErr := o.parseSeeds()
	addressMap, mapErr := parseAddressMap(o.addressMap)
	if err := errors.Join(xdsErr, seedsErr, mapErr); err != nil {
		return err
	}
	p := &proxy.Proxy{Rebalance: o.rebalance, Log: log}
	if o.caFile != "" {
		if p.TLS, err = (tlsfiles.Files{CA: o.caFile}).Client(trust.SharedName); err != nil {
			return fmt.Errorf("--certificate-authority: %w", err)
		}
	}
	process.CollectEarly()
	ctx := process.UntilSignal(cmd.Context())
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", o.listen)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	defer listener.Close()

	o.identity.Kind, o.identity.Client = xdsnode.KindProxy, xdsnode.Locate(o.identity.Client, xds.Zone)
	p.Pool = pool.New(pool.Config{Client: o.identity.Client, Affinity: o.identity.Affinity, Servers: seeds, AddressMap: addressMap, SkipRoutinePings: p.TLS == nil, Log: log})
	defer p.Pool.Close()
	// The proxy knows its cluster only by its first xds-server.
	owner := xds.Servers[0].Address
	if o.stateFile == "" {
		if o.stateFile, err = statefile.DefaultPath("proxy", o.listen+" "+owner); err != nil {
			log.Error(err, "Not saving the endpoints; set --state-file")
		}
	}
	f := feed.Start(ctx, p.Pool, feed.Config{
		Bootstrap: xds, Identity: o.identity, Cluster: snapshot.APIServers, Log: log, State: statefile.New(o.stateFile, owner, log),
	})
	defer f.Stop()
	f.Await(ctx, feed.StartTimeout)
	log.Info("Serving", "address", listener.Addr().String(), "stateFile", o.stateFile)
	p.Serve(ctx, listener)
	return nil
}

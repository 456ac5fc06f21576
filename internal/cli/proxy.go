package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/client/feed"
	"github.com/apilb/apilb/internal/client/observe"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/proxy"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/nodeproxy/identity"
	"github.com/apilb/apilb/internal/nodeproxy/reader"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/program/logging"
	"github.com/apilb/apilb/internal/program/process"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/snapshot"
)

type proxyOptions struct {
	sidecarFlags
	addressMap     map[string]string
	stateFile      string
	metricsAddress string
	rebalance      time.Duration
	logging        logging.Options

	servingDir                string
	identities, neverOlderFor []string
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
	addAddressMap(cmd.Flags(), &o.addressMap)
	cmd.Flags().StringVar(&o.stateFile, "state-file", "", "File in which to keep the endpoints, to start from after a reboot. Defaults to one in the user's cache folder.")
	address.ListenVar(cmd.Flags(), &o.metricsAddress, "metrics-bind-address", "", "Address for /metrics, /livez and /readyz, in plaintext and with no credentials. Off by default.")
	cmd.Flags().DurationVar(&o.rebalance, "rebalance-period", 2*time.Minute, "Time over which connections return to the preferred server. 0 leaves them where they are.")
	cmd.Flags().StringVar(&o.servingDir, "serving-dir", "", "Folder in which the proxy keeps its own CA, as ca.crt. Turns on reading requests, and needs --certificate-authority.")
	cmd.Flags().StringArrayVar(&o.identities, "identity", nil, "Kubeconfig of a caller that has a client certificate, which is then used for that caller alone. May be repeated.")
	o.neverOlderFor = []string{"kube-controller-manager", "kube-scheduler"}
	address.ListVar(cmd.Flags(), &o.neverOlderFor, "never-older-for",
		"Programs whose requests, when read, never go to an apiserver of an older minor version than their User-Agent gives.")
	o.logging.AddFlags(cmd.Flags())
	return cmd
}

func (o *proxyOptions) run(cmd *cobra.Command) error {
	log, err := o.logging.New(cmd.ErrOrStderr())
	if err != nil {
		return err
	}
	xds, xdsErr := o.xds.describe()
	seeds, seedsErr := o.parseSeeds()
	addressMap, mapErr := parseAddressMap(o.addressMap)
	if err := errors.Join(xdsErr, seedsErr, mapErr); err != nil {
		return err
	}
	// The apiservers are dialled directly, so the control plane beside them is too.
	for i := range xds.Servers {
		xds.Servers[i].NoProxy = true
	}
	p := &proxy.Proxy{Rebalance: o.rebalance, Log: log}
	if o.caFile != "" {
		if p.TLS, err = (tlsfiles.Files{CA: o.caFile}).Client(trust.SharedName); err != nil {
			return fmt.Errorf("--certificate-authority: %w", err)
		}
		p.Credentials = trust.FollowCA(o.caFile)
	}
	authority, err := o.authority(cmd)
	if err != nil {
		return err
	}
	process.CollectEarly()
	ctx := process.UntilSignal(cmd.Context())
	listener, err := listenForClients(ctx, o.listen)
	if err != nil {
		return err
	}
	defer listener.Close()

	o.identity.Kind, o.identity.Client = xdsnode.KindProxy, xdsnode.Locate(o.identity.Client, xds.Zone)
	observed := observe.New()
	p.Pool = pool.New(pool.Config{
		Client: o.identity.Client, Affinity: o.identity.Affinity, Servers: seeds, AddressMap: addressMap,
		SkipRoutinePings: p.TLS == nil, Log: log, OnFailover: observed.Failover,
	})
	defer p.Pool.Close()
	if authority != nil {
		r := reader.Start(reader.Config{
			Pool: p.Pool, TLS: p.TLS.Clone(), Credentials: p.Credentials, Authority: authority,
			Identities: identity.Follow(o.identities, log), NeverOlderFor: o.neverOlderFor, Log: log,
		})
		defer r.Close()
		p.Own, p.OwnName = r.Take, servingca.Name
	}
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
	// A kubelet whose certificate this is needs the proxy to get it. The feed logs what is missing, and tries again.
	if err := xds.Servers[0].CheckFiles(); err != nil && p.Pool.Len() == 0 {
		return fmt.Errorf("the credentials for xds-server: %w; mend that, or give --apiserver-endpoints to start without them", err)
	}
	if o.metricsAddress != "" {
		port, err := listenOn(ctx, "--metrics-bind-address", o.metricsAddress)
		if err != nil {
			return err
		}
		defer serveProxyMetrics(ctx, port, p.Pool, ProxyMetrics(p, observed, f)).Close()
	}
	f.Await(ctx, feed.StartTimeout)
	log.Info("Serving", "address", listener.Addr().String(), "stateFile", o.stateFile)
	p.Serve(ctx, listener)
	return nil
}

// authority returns nil if requests are not to be read.
func (o *proxyOptions) authority(cmd *cobra.Command) (*servingca.Authority, error) {
	switch {
	case o.servingDir == "" && (len(o.identities) > 0 || cmd.Flags().Changed("never-older-for")):
		return nil, errors.New("--identity and --never-older-for apply only to requests that the proxy reads: add --serving-dir")
	case o.servingDir == "":
		return nil, nil
	case o.caFile == "":
		return nil, errors.New("with --serving-dir the proxy must verify the apiservers for its callers: give it the cluster's CA, with --certificate-authority")
	}
	authority, err := servingca.Open(o.servingDir)
	if err != nil {
		return nil, fmt.Errorf("--serving-dir: %w", err)
	}
	return authority, nil
}

// Package nodeproxy is apilb proxy without its command line. It passes TLS through
// to healthy apiservers, and reads the requests of the callers that ask for that.
package nodeproxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/go-logr/logr"

	"github.com/apilb/apilb/internal/client"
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
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/balancer"
)

// Config has a field for each flag of apilb proxy. Errors name the flags.
type Config struct {
	Listen, MetricsAddress string
	// PodListen, if set, is a second address, which only passes TLS through.
	PodListen string
	PodLimits proxy.Limits
	// XDS must have a server.
	XDS        bootstrap.Config
	Client     balancer.Client
	Affinity   balancer.Affinity
	Seeds      []address.Server
	AddressMap address.Map
	CAFile     string
	StateFile  string
	Rebalance  time.Duration
	// ServingDir turns on reading requests. The next five apply only then.
	ServingDir                 string
	ReadingListen, TrustBundle string
	ServiceAccountDir          string
	Identities, NeverOlderFor  []string
	MaxCallers                 int
	Log                        logr.Logger
}

// Run serves until ctx ends, and returns when its connections are closed.
func Run(ctx context.Context, config Config) (err error) {
	p := &proxy.Proxy{Rebalance: config.Rebalance, Log: config.Log}
	if config.CAFile != "" {
		if p.TLS, err = (tlsfiles.Files{CA: config.CAFile}).Client(trust.SharedName); err != nil {
			return fmt.Errorf("--certificate-authority: %w", err)
		}
		p.Credentials = trust.FollowCA(config.CAFile)
	}
	authority, err := config.authority()
	if err != nil {
		return err
	}
	own, err := listenForClients(ctx, config.Listen)
	if err != nil {
		return err
	}
	listener := own.shared
	defer listener.Close()
	ports := []proxy.Port{{Listener: listener}}
	if config.PodListen != "" {
		pods, err := listenForPods(ctx, config.PodListen)
		if err != nil {
			return err
		}
		defer pods.Close()
		ports = append(ports, proxy.Port{Listener: pods, PassOnly: true, Limits: config.PodLimits})
	}
	reading, err := config.readingPort(ctx, authority, own)
	if err != nil {
		return err
	}
	if reading != nil {
		defer reading.Close()
		ports = append(ports, proxy.Port{Listener: reading, OwnOnly: true})
	}
	stopBundle, err := config.keepBundle(ctx, authority)
	if err != nil {
		return err
	}
	defer stopBundle()

	// The apiservers are dialled directly, so the control plane beside them is too.
	config.XDS.Servers = slices.Clone(config.XDS.Servers)
	for i := range config.XDS.Servers {
		config.XDS.Servers[i].NoProxy = true
	}
	observed := observe.New()
	c := client.New(client.Config{XDS: config.XDS, Kind: xdsnode.KindProxy, Pool: pool.Config{
		Client: config.Client, Affinity: config.Affinity, Servers: config.Seeds, AddressMap: config.AddressMap,
		SkipRoutinePings: p.TLS == nil, Log: config.Log, OnFailover: observed.Failover,
	}})
	defer c.Close()
	p.Pool = c.Pool
	if authority != nil {
		r := reader.Start(reader.Config{
			Pool: c.Pool, TLS: p.TLS.Clone(), Credentials: p.Credentials, Authority: authority,
			Identities: identity.Follow(config.Identities, config.Log), NeverOlderFor: config.NeverOlderFor, MaxCallers: config.MaxCallers,
			Counters: &observed.Counters, Log: config.Log,
		})
		defer r.Close()
		p.Own, p.OwnName = r.Take, servingca.Name
	}
	// The proxy knows its cluster only by its first xds-server.
	first := config.XDS.Servers[0]
	if config.StateFile == "" {
		if config.StateFile, err = statefile.DefaultPath("proxy", config.Listen+" "+first.Address); err != nil {
			config.Log.Error(err, "Not saving the endpoints; set --state-file")
		}
	}
	c.Follow(ctx, statefile.New(config.StateFile, first.Address, config.Log))
	// A kubelet whose certificate this is needs the proxy to get it. The feed logs what is missing, and tries again.
	if err := first.CheckFiles(); err != nil && c.Pool.Len() == 0 {
		return fmt.Errorf("the credentials for xds-server: %w; mend that, or give --apiserver-endpoints to start without them", err)
	}
	if config.MetricsAddress != "" {
		port, err := listenOn(ctx, "--metrics-bind-address", config.MetricsAddress)
		if err != nil {
			return err
		}
		defer serveMetrics(ctx, port, c.Pool, Metrics(p, observed, c.Feed)).Close()
	}
	c.Feed.Await(ctx, feed.StartTimeout)
	config.Log.Info("Serving", "address", listener.Addr().String(), "stateFile", config.StateFile)
	p.Serve(ctx, ports...)
	return nil
}

// authority returns nil if requests are not to be read.
func (c Config) authority() (*servingca.Authority, error) {
	switch {
	case c.ServingDir == "":
		return nil, nil
	case c.CAFile == "":
		return nil, errors.New("with --serving-dir the proxy must verify the apiservers for its callers: give it the cluster's CA, with --certificate-authority")
	}
	authority, err := servingca.Open(c.ServingDir)
	if err != nil {
		return nil, fmt.Errorf("--serving-dir: %w", err)
	}
	return authority, nil
}

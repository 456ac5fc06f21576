// Package clientlb makes several kube-apiservers behave like one that never
// goes down, for any client-go client: a *rest.Config goes in, and a balanced
// one comes out.
//
// While one apiserver that the client can reach is healthy, reads do not fail
// or stall, writes are applied at most once and in order, those that meet a silent
// server are finished elsewhere, watches move without a relist, cached reads never
// go back in time, and no move takes back an answer. The control plane is never on
// the request path. Importing the package registers no flags or metrics.
package clientlb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/client"
	"github.com/apilb/apilb/internal/client/feed"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/transport"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/front"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// Balancer balances the clients made from its Config. It is safe for concurrent use.
type Balancer struct {
	config  *rest.Config
	client  *client.Client
	metrics *metrics
	close   func()
}

// New returns a balancer for the cluster that config points at. It does not
// change config. It fails only for bad options, or a file that they name and it
// cannot read. If the control plane does not answer within half a second, the
// balancer starts with the servers it has.
//
// The balancer runs until Close. The end of ctx does not stop it, so that a
// program can still release its leases while it shuts down.
func New(ctx context.Context, config *rest.Config, options Options) (*Balancer, error) {
	b, err := start(ctx, kubeconfig.Resolved{Config: config}, options)
	if err != nil {
		return nil, fmt.Errorf("clientlb: %w", err)
	}
	return b, nil
}

// NewFromClientConfig is New for a kubeconfig, and also reads the "apilb"
// extension of the chosen cluster. Options win over the extension, and the
// extension over the environment. If an override such as --server names another
// server than the cluster's, only the options apply. If the extension says
// "disabled: true", the cluster's own server is the only one, whatever the options say.
//
// Its clients follow a new CA or client certificate in the kubeconfig itself.
// Those of New follow only the files that the config names.
func NewFromClientConfig(ctx context.Context, clientConfig clientcmd.ClientConfig, options Options) (*Balancer, error) {
	resolved, err := kubeconfig.Resolve(clientConfig)
	if err != nil {
		return nil, fmt.Errorf("clientlb: %w", err)
	}
	if len(options.Servers) == 0 {
		options.Servers = resolved.Servers()
	}
	options.Bootstrap = cmp.Or(options.Bootstrap, resolved.XDSBootstrap)
	if resolved.Disabled {
		options.Servers, options.Bootstrap = nil, ""
	}
	b, err := start(ctx, resolved, options)
	if err != nil {
		return nil, fmt.Errorf("clientlb: %w", err)
	}
	return b, nil
}

func start(ctx context.Context, cluster kubeconfig.Resolved, options Options) (*Balancer, error) {
	if cluster.Config == nil {
		return nil, errors.New("the *rest.Config is nil")
	}
	origin, err := cluster.Origin()
	if err != nil {
		return nil, fmt.Errorf("the config's host: %w", err)
	}
	asked := options.Bootstrap != ""
	if !asked && !cluster.Alone() {
		options.Bootstrap = os.Getenv(bootstrap.Env)
	}
	var xds bootstrap.Config
	if options.Bootstrap != "" {
		if xds, err = bootstrap.Load(options.Bootstrap); err != nil {
			return nil, err
		}
	}
	poolConfig, err := options.poolConfig(origin.Server)
	if err != nil {
		return nil, err
	}
	var minVersion *version.Version
	if options.MinServerVersion != "" {
		if minVersion, err = version.ParseMajorMinor(options.MinServerVersion); err != nil {
			return nil, fmt.Errorf("option MinServerVersion: %w; give one such as 1.34", err)
		}
	}
	if poolConfig.Log.IsZero() {
		poolConfig.Log = klog.FromContext(ctx).WithName("apilb")
	}

	b := &Balancer{metrics: newMetrics()}
	poolConfig.OnFailover = b.metrics.Failover
	var admit func(context.Context, []snapshot.Member) bool
	if !asked {
		admit = unlessGateway(front.Server{Config: cluster.Config, Origin: origin, AddressMap: poolConfig.AddressMap, XDS: xds}, poolConfig.Log)
	}
	b.client = client.New(client.Config{
		Origin: origin, Pool: poolConfig, XDS: xds, Admit: admit, Kind: "clientlb",
		Transport: transport.Options{AllowStaleReads: options.AllowStaleReads, MinVersion: minVersion, Counters: &b.metrics.Counters},
	})
	b.config = b.client.Transport.Config(cluster.Config)
	b.client.Follow(context.WithoutCancel(ctx), statefile.New(options.StateFile, origin.String(), poolConfig.Log))
	b.client.Feed.Await(ctx, feed.StartTimeout)
	b.close = sync.OnceFunc(func() {
		b.metrics.unregister()
		b.client.Close()
	})
	if err := b.metrics.register(b, options.Registerer); err != nil {
		b.close()
		return nil, err
	}
	return b, nil
}

// unlessGateway admits the servers of the environment's bootstrap. That applies to every
// config that the user has, and so does not ask to go past the gateway of one.
func unlessGateway(server front.Server, log logr.Logger) func(context.Context, []snapshot.Member) bool {
	kind, said := front.Unknown, false
	return func(ctx context.Context, members []snapshot.Member) bool {
		if kind == front.Unknown {
			kind, _ = server.Examine(ctx, members)
		}
		if kind != front.APIServer && !said && ctx.Err() == nil {
			said = true
			log.Info("Not using the servers of $"+bootstrap.Env+" while the config's server may be a gateway; "+
				"to use them anyway, give the file as --xds-bootstrap or in the kubeconfig's extension", "server", server.Origin.String())
		}
		return kind == front.APIServer
	}
}

func (o Options) poolConfig(primary address.Server) (pool.Config, error) {
	config := pool.Config{Log: o.Logger, Client: balancer.Client{ID: o.ID, Node: o.Node, Zone: o.Zone}}
	var err error
	if config.Affinity, err = balancer.ParseAffinity(string(o.Affinity)); err != nil {
		return config, fmt.Errorf("option Affinity: %w", err)
	}
	if config.AddressMap, err = address.NewMap(o.AddressMap); err != nil {
		return config, fmt.Errorf("option AddressMap: %w", err)
	}
	servers := slices.DeleteFunc(slices.Clone(o.Servers), func(s string) bool { return strings.TrimSpace(s) == "" })
	if config.Servers, err = address.ParseAlternates(primary, servers); err != nil {
		return config, fmt.Errorf("option Servers (--apiserver-endpoints): %w", err)
	}
	return config, nil
}

// Config returns a new copy of the balanced config, for any client-go
// constructor. Its Host is unchanged, and must stay so: requests for other
// hosts are not balanced. To add a transport wrapper, use its Wrap method.
func (b *Balancer) Config() *rest.Config { return rest.CopyConfig(b.config) }

// Close stops the balancer's goroutines and waits for them. It may be called
// again, and always returns nil. Clients go on working after it, with the last
// endpoints and no health checks.
func (b *Balancer) Close() error {
	b.close()
	return nil
}

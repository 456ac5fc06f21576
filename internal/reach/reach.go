// Package reach connects apilb's own programs to a cluster while any one of its
// apiservers works, with a kubeconfig that names only one.
//
// It follows an xds-server if there is one. Otherwise requests go to the
// kubeconfig's servers, with the members that were learned last time in reserve.
package reach

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/client"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/xdsclient"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// The first request waits for xds-server's word: briefly if there are other servers to fall back on, and longer if not.
const briefWait, longWait = 250 * time.Millisecond, 2 * time.Second

// Config says what is known of a cluster.
type Config struct {
	Cluster kubeconfig.Resolved
	// XDS may have no servers. Guessed means that the user did not name them, so they may be another cluster's.
	XDS     bootstrap.Config
	Guessed bool
	// Servers, if set, replace the kubeconfig's alternates, and no others are remembered.
	Servers    []string
	AddressMap address.Map
	Affinity   balancer.Affinity
	// Purpose tells this process from the machine's others, in apilb status. It has no effect on
	// the choice of server, so that one command finds what the last has left in a server's caches.
	Purpose string
	// Quiet is for a caller that shows its requests' errors. Otherwise the first of each outage is
	// logged, since kubectl leaves out the cause that a gateway gives it.
	Quiet bool
	Log   logr.Logger
}

// Cluster is a way to the apiservers, until Close.
type Cluster struct {
	config     Config
	origin     trust.Origin
	configured []address.Server
	memory     memory
	client     *client.Client
	balanced   *rest.Config

	// ready is closed once requests may go, and used once one has been answered.
	ready, used chan struct{}
	markUsed    func()
	failing     atomic.Bool
	stop        context.CancelFunc
	running     sync.WaitGroup
}

// Open returns at once, so that asking xds-server overlaps with what the caller does before its first request.
func Open(ctx context.Context, config Config) (*Cluster, error) {
	origin, err := config.Cluster.Origin()
	if err != nil {
		return nil, fmt.Errorf("the kubeconfig's server: %w", err)
	}
	c := &Cluster{config: config, origin: origin, ready: make(chan struct{}), used: make(chan struct{})}
	c.markUsed = sync.OnceFunc(func() { close(c.used) })
	servers := address.Items(config.Servers)
	if len(servers) == 0 {
		servers = config.Cluster.Servers()
		if origin.Verified() && !config.Cluster.Overridden {
			c.memory = memoryOf(origin)
		}
	}
	if c.configured, err = address.ParseAlternates(origin.Server, servers); err != nil {
		return nil, fmt.Errorf("--apiserver-endpoints: %w", err)
	}
	if config.Guessed && c.memory.path == "" {
		c.config.XDS.Servers = nil
	}
	c.client = client.New(client.Config{
		Origin: origin, XDS: c.config.XDS, Kind: "clientlb", IDSuffix: fmt.Sprintf("/%s[%d]", config.Purpose, os.Getpid()),
		Pool: pool.Config{Affinity: config.Affinity, Servers: c.configured, AddressMap: config.AddressMap, Log: config.Log},
	})
	c.balanced = c.client.Transport.Config(config.Cluster.Config)
	c.balanced.Wrap(func(next http.RoundTripper) http.RoundTripper { return gate{c, next} })

	ctx, c.stop = context.WithCancel(context.WithoutCancel(ctx))
	c.running.Go(func() { c.run(ctx) })
	return c, nil
}

// Config returns a new copy of the balanced config.
func (c *Cluster) Config() *rest.Config { return rest.CopyConfig(c.balanced) }

// Close waits until what has been learned is saved.
func (c *Cluster) Close() {
	c.stop()
	c.running.Wait()
	c.client.Close()
}

func (c *Cluster) run(ctx context.Context) {
	known := c.memory.members()
	// Nobody has said that the user wants these in place of the kubeconfig's load balancer.
	c.client.Pool.Reserve(known)
	wait := longWait
	if len(known) > 1 || len(c.configured) > 1 {
		wait = briefWait
	}
	open := sync.OnceFunc(func() { close(c.ready) })
	defer time.AfterFunc(wait, open).Stop()

	if !c.config.Guessed || c.isOurs(ctx, Ask(ctx, c.config.XDS)) {
		c.client.Follow(ctx, c.memory.store())
	}
	// After one replica has failed, another may yet answer.
	c.client.Feed.AwaitStatus(ctx, wait, func(status xdsclient.Status) bool {
		return status.Connected || status.Err != nil && (wait == briefWait || len(c.config.XDS.Servers) == 1)
	})
	open()
	c.learn(ctx)
}

func memberAt(hostPort string) snapshot.Member {
	return snapshot.Member{Address: hostPort, Endpoint: balancer.Endpoint{Name: hostPort}}
}

// gate holds requests back until the cluster is ready, and notes how they end.
type gate struct {
	cluster *Cluster
	next    http.RoundTripper
}

func (g gate) RoundTrip(req *http.Request) (*http.Response, error) {
	select {
	case <-g.cluster.ready:
	case <-req.Context().Done():
	}
	resp, err := g.next.RoundTrip(req)
	if err == nil {
		g.cluster.markUsed()
		g.cluster.failing.Store(false)
	} else if req.Context().Err() == nil && !g.cluster.config.Quiet && !g.cluster.failing.Swap(true) {
		g.cluster.config.Log.Error(kube.Diagnose(err), "A request failed")
	}
	return resp, err
}

// WrappedRoundTripper lets client-go find the TLS config and the dialer.
func (g gate) WrappedRoundTripper() http.RoundTripper { return g.next }

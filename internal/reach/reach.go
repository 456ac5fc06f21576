// Package reach connects apilb's own programs to a cluster while any one of its
// apiservers works, with a kubeconfig that names only one.
//
// It follows an xds-server if there is one. Otherwise requests go to the
// kubeconfig's servers, with the members that were learned last time in reserve.
// Unless the user named that xds-server for this cluster, it goes past the kubeconfig's
// server only on the evidence of package front.
package reach

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	clientgotransport "k8s.io/client-go/transport"

	"github.com/apilb/apilb/internal/client"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/xdsclient"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/front"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// The first request waits for xds-server's word: briefly if there are other servers to fall back on, and longer if not.
const briefWait, longWait = 250 * time.Millisecond, 2 * time.Second

// Source is how the xds-servers came to be known.
type Source uint8

const (
	// Guessed ones are at the default address, and may be another cluster's.
	Guessed Source = iota
	// Environment names them for every context, so it does not ask to go past one's gateway.
	Environment
	// Named ones come from a flag, or from the cluster's kubeconfig extension.
	Named
)

// Config says what is known of a cluster.
type Config struct {
	Cluster kubeconfig.Resolved
	// XDS may have no servers.
	XDS       bootstrap.Config
	XDSSource Source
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
	// Relayed means that the requests are another program's. Its questions about one server go to the kubeconfig's own.
	Relayed bool
	Log     logr.Logger
}

// Cluster is a way to the apiservers, until Close.
type Cluster struct {
	config     Config
	origin     trust.Origin
	configured []address.Server
	memory     memory
	evidence   *evidence
	client     *client.Client
	balanced   *rest.Config

	// ready is closed once requests may go, and used once one has been answered.
	ready, used chan struct{}
	markUsed    func()
	failing     atomic.Bool
	// withheld is why known members are not used, if they are not.
	withheld atomic.Pointer[error]
	stop     context.CancelFunc
	running  sync.WaitGroup
}

// Open returns at once, so that asking xds-server overlaps with what the caller does before its first request.
func Open(ctx context.Context, config Config) (*Cluster, error) {
	origin, err := config.Cluster.Origin()
	if err != nil {
		return nil, fmt.Errorf("the kubeconfig's server: %w", err)
	}
	if config.Cluster.Disabled {
		config.Servers, config.XDS = nil, bootstrap.Config{}
	}
	c := &Cluster{config: config, origin: origin, ready: make(chan struct{}), used: make(chan struct{})}
	c.markUsed = sync.OnceFunc(func() { close(c.used) })
	servers := address.Items(config.Servers)
	if len(servers) == 0 {
		servers = config.Cluster.Servers()
		if origin.Verified() && !config.Cluster.Alone() {
			c.memory = memoryOf(origin)
		}
	}
	if c.configured, err = address.ParseAlternates(origin.Server, servers); err != nil {
		return nil, fmt.Errorf("--apiserver-endpoints: %w", err)
	}
	if config.XDSSource == Guessed && c.memory.path == "" {
		c.config.XDS.Servers = nil
	}
	c.evidence = evidenceOf(config.Cluster, front.Server{Config: config.Cluster.Config, Origin: origin, AddressMap: config.AddressMap, XDS: c.config.XDS})
	c.client = client.New(client.Config{
		Origin: origin, XDS: c.config.XDS, Admit: c.admit, Kind: "clientlb", IDSuffix: fmt.Sprintf("/%s[%d]", config.Purpose, os.Getpid()),
		Pool: pool.Config{Affinity: config.Affinity, Servers: c.configured, AddressMap: config.AddressMap, Log: config.Log},
	})
	c.balanced = rest.CopyConfig(config.Cluster.Config)
	c.balanced.WrapTransport = clientgotransport.Wrappers(func(next http.RoundTripper) http.RoundTripper {
		return gate{c, c.client.Transport.Wrap(next), origin.Route(next)}
	}, c.balanced.WrapTransport)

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

// Permit returns why this user's credentials must not go to the members directly, or nil if they may.
func (c *Cluster) Permit(ctx context.Context, members []snapshot.Member) error {
	switch {
	case c.config.Cluster.Disabled:
		return fmt.Errorf("the kubeconfig's cluster %q has apilb disabled", c.config.Cluster.ClusterName)
	case c.config.XDSSource == Named && len(c.config.XDS.Servers) > 0:
		return nil
	default:
		return c.evidence.check(ctx, members)
	}
}

// admit is Permit for the pool's members.
func (c *Cluster) admit(ctx context.Context, members []snapshot.Member) bool {
	err := c.Permit(ctx, members)
	c.withheld.Store(&err)
	return err == nil
}

// reserve puts the members behind the kubeconfig's servers. Nobody has said that the user wants them in place of its load balancer.
func (c *Cluster) reserve(ctx context.Context, members []snapshot.Member) []snapshot.Member {
	if len(members) == 0 || !c.admit(ctx, members) {
		members = nil
	}
	c.client.Pool.Reserve(members)
	return members
}

func (c *Cluster) run(ctx context.Context) {
	open := sync.OnceFunc(func() { close(c.ready) })
	if len(c.configured) > 1 {
		// The user's own list needs no evidence, which may be slow to come from a server that hangs.
		defer time.AfterFunc(briefWait, open).Stop()
	}
	known := c.reserve(ctx, c.memory.learned())
	wait := longWait
	if len(known) > 1 || len(c.configured) > 1 {
		wait = briefWait
	}
	defer time.AfterFunc(wait, open).Stop()

	if c.config.XDSSource != Guessed || c.isOurs(ctx, Ask(ctx, c.config.XDS)) {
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
	// own leads to the kubeconfig's server, past the balancer.
	own *trust.Route
}

func (g gate) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	c := g.cluster
	message := "A request failed"
	if c.isForOwnServer(req) {
		message = "Only " + c.origin.HostPort + " can answer " + req.URL.EscapedPath()
		resp, err = g.own.RoundTrip(trust.Target{Server: c.origin.Server}, func() (*http.Request, error) { return req, nil })
	} else {
		select {
		case <-c.ready:
		case <-req.Context().Done():
		}
		resp, err = g.next.RoundTrip(req)
	}
	if err == nil {
		c.markUsed()
		c.failing.Store(false)
	} else if req.Context().Err() == nil && !c.config.Quiet && !c.failing.Swap(true) {
		c.config.Log.Error(c.diagnose(req, err), message)
	}
	return resp, err
}

func (c *Cluster) diagnose(req *http.Request, err error) error {
	withheld := c.withheld.Load()
	switch {
	case c.isForOwnServer(req):
		return err
	case withheld == nil || *withheld == nil || !trust.IsDialError(err):
		return kube.Diagnose(err)
	case errors.Is(*withheld, errGateway):
		return fmt.Errorf("%w; no apiserver is tried, since %w", err, *withheld)
	default:
		return fmt.Errorf("%w; no other apiserver is tried, since %w; if it is no gateway, name them with --apiserver-endpoints or --xds-server", err, *withheld)
	}
}

// WrappedRoundTripper lets client-go find the TLS config and the dialer.
func (g gate) WrappedRoundTripper() http.RoundTripper { return g.next }

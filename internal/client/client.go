// Package client puts together what every client of the apiservers has: a pool,
// a transport that balances over it, and a feed that keeps it current.
package client

import (
	"context"

	"github.com/apilb/apilb/internal/client/feed"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/transport"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/snapshot"
)

// Config describes a client.
type Config struct {
	// Origin is the config's own server. It is zero for the node proxy, which has a transport for each caller.
	Origin trust.Origin
	// Pool needs no Primary, and its Client only what the environment does not say. Its Log is the whole client's.
	Pool      pool.Config
	Transport transport.Options
	// XDS may have no servers.
	XDS bootstrap.Config
	// Admit is as in feed.Config.
	Admit func(context.Context, []snapshot.Member) bool
	// Kind and IDSuffix describe the client in apilb status. They have no effect on the choice of server.
	Kind, IDSuffix string
}

// Client runs until Close.
type Client struct {
	Pool *pool.Pool
	// Transport is nil if there is no origin.
	Transport *transport.Balancer
	// Feed is nil until Follow has started one.
	Feed *feed.Feed

	config Config
}

// New returns a client of the configured servers.
func New(config Config) *Client {
	config.Pool.Primary, config.Pool.Client = config.Origin.Server, xdsnode.Locate(config.Pool.Client, config.XDS.Zone)
	config.Transport.Log = config.Pool.Log
	c := &Client{Pool: pool.New(config.Pool), config: config}
	if config.Origin.HostPort != "" {
		c.Transport = transport.New(c.Pool, config.Origin, config.Transport)
	}
	return c
}

// Follow starts the feed, if there is a control plane and the client could verify the servers that it names.
// The feed runs until ctx ends, or Close. The state may be nil.
func (c *Client) Follow(ctx context.Context, state *statefile.Store) {
	config := c.config
	if len(config.XDS.Servers) == 0 {
		return
	}
	if c.Transport != nil && !config.Origin.Verified() {
		config.Pool.Log.Error(trust.ErrUnverifiable, "Not using the control plane")
		return
	}
	identity := xdsnode.Identity{Client: config.Pool.Client, Kind: config.Kind, Affinity: config.Pool.Affinity}
	identity.ID += config.IDSuffix
	c.Feed = feed.Start(ctx, c.Pool, feed.Config{Bootstrap: config.XDS, Identity: identity, Cluster: snapshot.APIServers, State: state, Admit: config.Admit, Log: config.Pool.Log})
}

// Close stops the client's goroutines and waits for them. Requests go on working, with the last endpoints.
func (c *Client) Close() {
	c.Feed.Stop()
	c.Pool.Close()
	if c.Transport != nil {
		c.Transport.CloseIdleConnections()
	}
}

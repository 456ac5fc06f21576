// Package xdsclient follows one cluster over ADS (state of the world), reports
// load over LRS, and moves between xds-server replicas.
package xdsclient

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/snapshot"
)

// stable is how long a stream must last to reset the wait before the next.
const stable = 5 * time.Second

// newBackoff returns the waits between streams that fail. On average they grow from 100 ms to 10 s.
func newBackoff() wait.Backoff {
	return wait.Backoff{Duration: 50 * time.Millisecond, Factor: 1.5, Cap: 5 * time.Second, Jitter: 2, Steps: math.MaxInt}
}

// Config describes a client. Its functions are never called concurrently with themselves.
type Config struct {
	Bootstrap bootstrap.Config
	Identity  xdsnode.Identity
	// Cluster names the resources to follow.
	Cluster string
	// Replicas are addresses that were learned earlier.
	Replicas []string
	// OnUpdate gets each accepted update, and the replicas then known.
	OnUpdate func(s snapshot.Snapshot, replicas []string)
	// Load, if set, is reported to the control plane.
	Load func() []Load
	// News, if set, is reported with the load: the address of the client's own server, and its failovers since the last call.
	News func() (home string, failovers []pool.Failover)
	// HomeHost, if set, returns the host of the client's own server. A replica
	// there would die with it, so the client prefers another.
	HomeHost func() string
	Log      logr.Logger
}

// Status describes the stream.
type Status struct {
	// Server is the replica in use or being tried.
	Server string
	// Connected is true once the present stream has brought endpoints.
	Connected bool
	// Since is when Connected last changed.
	Since time.Time
	// Version is that of the endpoints last accepted.
	Version string
	// Err is why the last stream ended or the last update was rejected.
	Err error
}

// Client is a subscription. Only Status and Await may be called while it runs.
type Client struct {
	config   Config
	replicas replicas
	current  snapshot.Snapshot
	outbox   outbox

	mu     sync.Mutex
	status Status
	// changed is closed, and replaced, at each change of status.
	changed chan struct{}
}

// New returns a client that has not started.
func New(config Config) *Client {
	return &Client{
		config:   config,
		replicas: replicas{config: config, learned: config.Replicas, failed: map[string]time.Time{}},
		current:  snapshot.Snapshot{Name: config.Cluster},
		status:   Status{Since: time.Now()},
		changed:  make(chan struct{}),
	}
}

// Status returns the stream's state.
func (c *Client) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.status
}

// Await waits until done accepts the status, or ctx ends.
func (c *Client) Await(ctx context.Context, done func(Status) bool) {
	for {
		c.mu.Lock()
		status, changed := c.status, c.changed
		c.mu.Unlock()
		if done(status) {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

func (c *Client) setStatus(change func(*Status)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	was := c.status.Connected
	change(&c.status)
	if c.status.Connected != was {
		c.status.Since = time.Now()
	}
	close(c.changed)
	c.changed = make(chan struct{})
}

// Run keeps a stream open until ctx ends.
func (c *Client) Run(ctx context.Context) {
	backoff, reported := newBackoff(), false
	for ctx.Err() == nil {
		server := c.replicas.best()
		c.setStatus(func(s *Status) { s.Server = server.Address })
		start := time.Now()
		err := c.follow(ctx, server)
		if ctx.Err() != nil || errors.Is(err, errBetterReplica) {
			continue
		}
		if c.Status().Connected {
			reported = false
			if time.Since(start) > stable {
				backoff = newBackoff()
			}
		}
		c.setStatus(func(s *Status) { s.Connected, s.Err = false, err })
		if !reported {
			reported = true
			c.config.Log.Info("No control plane; carrying on with the endpoints known", "xdsServer", server.Address, "cause", err.Error())
		}
		c.replicas.fail(server)
		select {
		case <-time.After(backoff.Step()):
		case <-ctx.Done():
		}
	}
	c.setStatus(func(s *Status) { s.Connected = false })
}

// Package etcdmember finds the members of an etcd cluster and connects to them,
// directly or by port-forward. etcdlb and xds-server both use it.
package etcdmember

import (
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
)

// idleLife is how long an unused channel to an address that is not a member's is kept.
const idleLife = 10 * time.Second

// Config says where to look.
type Config struct {
	Endpoints []string
	// Pods, if not nil, are dialled by port-forward.
	Pods *Pods
	// Hints, if set, returns more addresses to try.
	Hints func() []string
	// Kubernetes is needed for port-forward.
	Kubernetes *rest.Config
	// TLS returns the config for a member that goes by the given name.
	TLS func(name string) (*tls.Config, error)
}

// Member is one member of the cluster.
type Member struct {
	ID   uint64
	Name string
	// Address is where this client reaches it, or empty if it knows no way.
	Address string
	// Advertised is where it tells all clients to reach it, or empty.
	Advertised string
	ClientURLs []string
	Learner    bool
}

// Cluster is safe for concurrent use.
type Cluster struct {
	config    Config
	seeds     []Endpoint
	plaintext bool
	// forwarded means that members are reached only by port-forward.
	forwarded bool
	core      coreclient.CoreV1Interface
	// id is the cluster's, from the first survey on.
	id atomic.Uint64

	// refreshing makes refreshes take turns, and guards proved, moved and answered.
	// A turn can take seconds, so the wait for one must be able to end.
	refreshing *semaphore.Weighted
	// proved holds the endpoint at which each member has answered as itself.
	proved map[uint64]Endpoint
	// moved holds the members that have changed their client URL since they were proved.
	moved    map[uint64]bool
	answered string

	mu      sync.Mutex
	conns   map[string]*Conn
	members []Member
	closed  bool
}

// NewCluster checks the config. It does no I/O.
func NewCluster(config Config) (*Cluster, error) {
	c := &Cluster{
		config: config, forwarded: config.Pods != nil, refreshing: semaphore.NewWeighted(1),
		proved: map[uint64]Endpoint{}, moved: map[uint64]bool{}, conns: map[string]*Conn{},
	}
	for i, text := range config.Endpoints {
		e, err := ParseEndpoint(text)
		if err != nil {
			return nil, fmt.Errorf("endpoint %d: %w", i+1, err)
		}
		if i > 0 && e.Plaintext != c.plaintext {
			return nil, errors.New("the endpoints mix plaintext and TLS: use one or the other")
		}
		c.seeds, c.plaintext, c.forwarded = append(c.seeds, e), e.Plaintext, c.forwarded || e.Name != ""
	}
	if !c.forwarded {
		return c, nil
	}
	if config.Kubernetes == nil {
		return nil, errors.New("port-forward needs a Kubernetes client config")
	}
	var err error
	c.core, err = coreclient.NewForConfig(config.Kubernetes)
	return c, err
}

// Conn returns the channel to an address, which may not be connected yet.
func (c *Cluster) Conn(address string) (*Conn, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, errors.New("the etcd client is closed")
	}
	conn := c.conns[address]
	if conn == nil {
		e, err := ParseEndpoint(address)
		if err == nil && e.Name != "" && (e.Service || c.config.Kubernetes == nil) {
			err = fmt.Errorf("%s: one member must be named as a pod, and needs a Kubernetes client config", e)
		}
		if err == nil {
			conn, err = c.newConn(e)
		}
		if err != nil {
			return nil, err
		}
		c.conns[address] = conn
	}
	conn.used.Store(time.Now().UnixNano())
	return conn, nil
}

// Members returns the members as of the last refresh that worked.
func (c *Cluster) Members() []Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.members
}

func (c *Cluster) setMembers(members []Member) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members = members
	for address, conn := range c.conns {
		isMember := slices.ContainsFunc(members, func(m Member) bool { return m.Address == address })
		if !isMember && conn.calls.Load() == 0 && time.Since(time.Unix(0, conn.used.Load())) > idleLife {
			conn.Close()
			delete(c.conns, address)
		}
	}
}

// Close closes every channel.
func (c *Cluster) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	for _, conn := range c.conns {
		conn.Close()
	}
	clear(c.conns)
}

package etcdlb

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/client/feed"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/etcd/etcdmember"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

const (
	// The member list is read every refreshEvery, or every recheckEvery while a control plane is following it.
	refreshEvery, recheckEvery = time.Second, 30 * time.Second
	// startTimeout is how long New waits for a control plane.
	startTimeout = 3 * time.Second
	// askTimeout is how long the members have to say which of them leads.
	askTimeout = time.Second
)

// router sends each call to a member, through the same pool that clientlb uses.
type router struct {
	cluster *etcdmember.Cluster
	pool    *pool.Pool
	feed    *feed.Feed
	budget  hedgeBudget
	log     logr.Logger
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

func newRouter(ctx context.Context, options Options) (*router, error) {
	config, xds, err := options.clusterConfig()
	if err != nil {
		return nil, err
	}
	r := &router{log: options.logger(ctx)}
	config.Hints = r.endpoints
	if r.cluster, err = etcdmember.NewCluster(config); err != nil {
		return nil, err
	}
	r.ctx, r.stop = context.WithCancel(context.WithoutCancel(ctx))
	client := xdsnode.Locate(balancer.Client{ID: options.ID}, xds.Zone)
	r.pool = pool.New(pool.Config{Client: client, Affinity: balancer.AffinityClient, Log: r.log})
	if options.Bootstrap != "" {
		r.feed = feed.Start(r.ctx, r.pool, feed.Config{
			Bootstrap: xds, Cluster: snapshot.Etcd, Log: r.log, Identity: xdsnode.Identity{Client: client, Kind: "etcdlb"},
		})
		r.feed.Await(ctx, startTimeout)
	}
	if err := r.refresh(ctx); err != nil {
		if options.Bootstrap != "" && r.pool.Len() == 0 {
			err = errors.Join(err, errors.New("xds-server named no etcd member; check that it is up and has --etcd-servers"), r.feed.Status().Err)
		}
		r.close()
		return nil, err
	}
	return r, nil
}

// refresh reads the member list. While there is a control plane, the pool has its word instead.
func (r *router) refresh(ctx context.Context) error {
	voters, err := r.cluster.Refresh(ctx)
	if err != nil || r.feed.Status().Connected {
		return err
	}
	if len(voters) == 0 {
		return errors.New("no voting member is within reach")
	}
	var next snapshot.Snapshot
	for _, m := range voters {
		next.Members = append(next.Members, snapshot.Member{Address: m.Address, Endpoint: balancer.Endpoint{Name: m.Address}})
	}
	r.pool.Update(next)
	return nil
}

// listing is when the member list was last read, and the pool's endpoints then.
type listing struct {
	at        time.Time
	endpoints []string
}

// due reports whether to read the list again. With a control plane it is needed
// only for the members' names and tunnels, and to close unused channels.
func (l listing) due(connected bool, endpoints []string) bool {
	return !connected || !slices.Equal(endpoints, l.endpoints) || time.Since(l.at) >= recheckEvery
}

func (r *router) follow(client *clientv3.Client) {
	r.running.Go(func() {
		var last listing
		wait.JitterUntilWithContext(r.ctx, func(ctx context.Context) {
			if endpoints := r.endpoints(); last.due(r.feed.Status().Connected, endpoints) {
				if err := r.refresh(ctx); err != nil {
					r.log.V(2).Info("Cannot read the member list; the last one stays", "cause", err.Error())
				} else {
					last = listing{time.Now(), endpoints}
				}
			}
			if endpoints := r.endpoints(); !slices.Equal(endpoints, client.Endpoints()) {
				client.SetEndpoints(endpoints...)
			}
		}, refreshEvery, 0.2, true)
	})
}

func (r *router) close() {
	r.stop()
	r.running.Wait()
	r.feed.Stop()
	r.cluster.Close()
	r.pool.Close()
}

func (r *router) endpoints() []string {
	var addresses []string
	for _, s := range r.pool.Status() {
		if !s.Withdrawn {
			addresses = append(addresses, s.Target.HostPort)
		}
	}
	return addresses
}

// named returns the address of a member given by name or endpoint.
func (r *router) named(ctx context.Context, member string) (string, error) {
	var names []string
	for range 2 {
		names = nil
		for _, m := range r.cluster.Members() {
			names = append(names, m.Name)
			if m.Address != "" && (m.Name == member || slices.Contains(m.ClientURLs, member)) {
				return m.Address, nil
			}
		}
		if e, err := etcdmember.ParseEndpoint(member); err == nil {
			return e.String(), nil
		}
		// It may have joined a moment ago.
		_ = r.refresh(ctx)
	}
	return "", fmt.Errorf("etcdlb: no member within reach is named %q; the members are %s", member, strings.Join(names, ", "))
}

// leader asks all the members at once, and returns the one that leads. A
// deposed leader may not know it yet, so the claim needs the newest term that a
// majority has reported, or else that anyone has.
func (r *router) leader(ctx context.Context) (string, error) {
	type answer struct {
		address string
		term    uint64
		leads   bool
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	addresses := r.endpoints()
	answers := make(chan answer, len(addresses))
	for _, address := range addresses {
		go func() {
			var a answer
			if conn, err := r.cluster.Conn(address); err == nil {
				if s, err := conn.Status(ctx); err == nil {
					a = answer{address, s.RaftTerm, s.Leader == s.GetHeader().GetMemberId()}
				}
			}
			answers <- a
		}()
	}
	var best answer
	answered := 0
	for range addresses {
		a := <-answers
		if a.term > best.term || a.term == best.term && a.leads {
			best = a
		}
		if a.address != "" {
			answered++
		}
		if best.leads && answered > len(addresses)/2 {
			break
		}
	}
	if !best.leads {
		return "", errors.New("no member within reach is the leader")
	}
	return best.address, nil
}

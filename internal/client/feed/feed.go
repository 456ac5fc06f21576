// Package feed keeps a pool's endpoints current: from the saved state at the
// start, and from the control plane after.
package feed

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/xdsclient"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// StartTimeout is the longest that a client waits for the control plane as it starts.
const StartTimeout = 500 * time.Millisecond

// healthExpiry is how long bad health from the control plane outlasts its stream.
// After that nobody would clear it, and the client goes by its own checks.
const healthExpiry = 30 * time.Second

// Config describes a feed.
type Config struct {
	Bootstrap bootstrap.Config
	Identity  xdsnode.Identity
	// Cluster names the xDS resources.
	Cluster string
	// State may be nil.
	State *statefile.Store
	// Admit, if set, keeps all members from the pool until it has returned true. It is
	// asked at each update and every ten seconds until then, and may take a few seconds.
	Admit func(context.Context, []snapshot.Member) bool
	Log   logr.Logger
}

// Feed is running until Stop. A nil *Feed is one that has stopped, and nobody waits for it.
type Feed struct {
	pool    *pool.Pool
	client  *xdsclient.Client
	stop    context.CancelFunc
	running sync.WaitGroup

	// admitting guards admit, which is nil once it has agreed, and what waits for it.
	admitting sync.Mutex
	admit     func(context.Context, []snapshot.Member) bool
	waiting   snapshot.Snapshot

	mu   sync.Mutex
	last snapshot.Snapshot
}

// Start loads the saved state into the pool, and follows the control plane in the background.
func Start(ctx context.Context, p *pool.Pool, config Config) *Feed {
	f := &Feed{pool: p, admit: config.Admit}
	ctx, f.stop = context.WithCancel(ctx)
	saved := config.State.Load()
	if f.admit == nil {
		f.update(saved.Snapshot)
	} else {
		f.waiting = saved.Snapshot
	}
	f.client = xdsclient.New(xdsclient.Config{
		Bootstrap: config.Bootstrap, Identity: config.Identity, Cluster: config.Cluster, Log: config.Log,
		Replicas: saved.Replicas, Load: f.load, News: f.news, HomeHost: f.homeHost,
		OnUpdate: func(s snapshot.Snapshot, replicas []string) {
			f.offer(ctx, s)
			config.State.Save(statefile.State{Snapshot: s, Replicas: replicas})
		},
	})
	f.running.Go(func() {
		f.offer(ctx, snapshot.Snapshot{})
		f.client.Run(ctx)
	})
	f.running.Go(func() { config.State.Run(ctx) })
	f.running.Go(func() {
		_ = wait.PollUntilContextCancel(ctx, healthExpiry/3, false, func(ctx context.Context) (bool, error) {
			f.offer(ctx, snapshot.Snapshot{})
			f.expireHealth()
			return false, nil
		})
	})
	return f
}

// Await waits until there are advertised endpoints, a replica has failed, or the time is up.
func (f *Feed) Await(ctx context.Context, limit time.Duration) {
	f.AwaitStatus(ctx, limit, func(status xdsclient.Status) bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		return len(f.last.Members) > 0 || status.Connected || status.Err != nil
	})
}

// AwaitStatus waits until done accepts the stream's status, or the time is up.
func (f *Feed) AwaitStatus(ctx context.Context, limit time.Duration, done func(xdsclient.Status) bool) {
	if f == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	f.client.Await(ctx, done)
}

// Stop ends the feed and waits for it.
func (f *Feed) Stop() {
	if f != nil {
		f.stop()
		f.running.Wait()
	}
}

// Status describes the stream.
func (f *Feed) Status() xdsclient.Status {
	if f == nil {
		return xdsclient.Status{}
	}
	return f.client.Status()
}

// offer gives the pool a snapshot, once that is admitted. One with no members stands for the one that waits.
func (f *Feed) offer(ctx context.Context, s snapshot.Snapshot) {
	f.admitting.Lock()
	defer f.admitting.Unlock()
	if len(s.Members) > 0 {
		f.waiting = s
	}
	if len(f.waiting.Members) > 0 && (f.admit == nil || f.admit(ctx, f.waiting.Members)) {
		f.update(f.waiting)
		f.admit, f.waiting = nil, snapshot.Snapshot{}
	}
}

func (f *Feed) update(s snapshot.Snapshot) {
	if len(s.Members) == 0 {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pool.Update(s)
	f.last = s
}

func (f *Feed) expireHealth() {
	f.mu.Lock()
	defer f.mu.Unlock()
	bad := func(m snapshot.Member) bool { return m.Health == balancer.Degraded || m.Health == balancer.Unhealthy }
	if status := f.Status(); status.Connected || time.Since(status.Since) <= healthExpiry || !slices.ContainsFunc(f.last.Members, bad) {
		return
	}
	f.last.Members = slices.Clone(f.last.Members)
	for i, m := range f.last.Members {
		if bad(m) {
			f.last.Members[i].Health, f.last.Members[i].Reason = balancer.Healthy, ""
		}
	}
	f.pool.Update(f.last)
}

func (f *Feed) homeHost() string {
	if home := f.pool.Home(); home != nil {
		return address.HostOf(home.Target().HostPort)
	}
	return ""
}

func (f *Feed) load() []xdsclient.Load {
	var loads []xdsclient.Load
	for _, s := range f.pool.Status() {
		//nolint:gosec // Counts are never negative.
		loads = append(loads, xdsclient.Load{
			Address: cmp.Or(s.Advertised, s.Target.HostPort),
			Issued:  uint64(s.Issued), InFlight: uint64(s.InFlight), Streams: uint64(s.Streams),
		})
	}
	return loads
}

func (f *Feed) news() (home string, failovers []pool.Failover) {
	if s := f.pool.Home(); s != nil {
		home = s.Address()
	}
	return home, f.pool.TakeFailovers()
}

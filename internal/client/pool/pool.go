// Package pool is one client's view of the servers. It merges what the control
// plane says with what only this client can see, keeps a picker for the result,
// and tells work in progress when to leave its server. It knows no protocol, and
// holds only what is true for every caller that shares it.
package pool

import (
	"cmp"
	"container/list"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// Config describes a pool.
type Config struct {
	// Client is who is choosing.
	Client balancer.Client
	// Affinity, if set, wins over the control plane's.
	Affinity balancer.Affinity
	// Primary is the config's own server, if there is one. It is on standby
	// unless Servers is empty or lists it.
	Primary address.Server
	// Servers are used until the control plane speaks, and are on standby after.
	Servers []address.Server
	// AddressMap rewrites advertised addresses.
	AddressMap address.Map
	// SkipRoutinePings is for pings that are costly. They are then sent only when something is in doubt.
	SkipRoutinePings bool
	// Log gets one line for each failover.
	Log logr.Logger
	// OnFailover, if set, is called for each failover. It must not block.
	OnFailover func(server, cause string)
}

// Pool is safe for concurrent use.
type Pool struct {
	config  Config
	epoch   time.Time
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	view    atomic.Pointer[view]

	// recentPinger is a recent user's, for servers that have none. acceptedPinger has credentials that a server has lately taken.
	recentPinger, acceptedPinger keptPinger

	orders chan order
	// parked means that the pool's goroutine must be woken to see new traffic.
	parked    atomic.Bool
	wake      chan struct{}
	failovers chan departure

	recentMu sync.Mutex
	recent   []Failover

	// These belong to the pool's goroutine.
	detector *detector.Detector
	events   []detector.Event
	stepped  detector.Time
	snapshot snapshot.Snapshot
	reserve  []snapshot.Member
	servers  map[string]*Server // by address, with those that have been withdrawn
	// changed means that the view is out of date.
	changed bool
}

// view is immutable.
type view struct {
	picker   *balancer.Picker
	affinity balancer.Affinity
	// servers are in the order of the picker's indexes. ranked are in the
	// client's order of preference, followed by those that have been withdrawn.
	servers, ranked []*Server
}

// New returns a pool of the configured servers. The caller must close it.
func New(config Config) *Pool {
	p := &Pool{
		config: config, epoch: time.Now().Add(-time.Hour), servers: map[string]*Server{},
		orders: make(chan order), wake: make(chan struct{}, 1), failovers: make(chan departure, maxFailovers),
		detector: detector.New(rand.Uint64()), //nolint:gosec // Spreads load; guards nothing.
	}
	p.ctx, p.stop = context.WithCancel(context.Background())
	p.running.Go(p.run)
	p.running.Go(p.logFailovers)
	p.Update(snapshot.Snapshot{})
	return p
}

// Close stops the pool's goroutines and waits for them. Picks go on working,
// from the last endpoints and without local verdicts.
func (p *Pool) Close() {
	p.stop()
	p.running.Wait()
}

// now is a monotonic clock whose zero is long ago.
func (p *Pool) now() detector.Time { return time.Since(p.epoch) }

// Update takes the control plane's word. An empty list of members leaves the last one in force.
func (p *Pool) Update(next snapshot.Snapshot) {
	p.do(func() {
		if len(next.Members) == 0 {
			next.Members = p.snapshot.Members
		}
		p.snapshot = next
		p.relist()
	})
}

// Reserve replaces the members that stand in for the configured servers until the control plane
// speaks. They rank as draining ones do: below those servers, but near enough to get a late read's hedge.
func (p *Pool) Reserve(members []snapshot.Member) {
	p.do(func() {
		p.reserve = members
		p.relist()
	})
}

// relist adds the servers that are newly listed, and withdraws those that no longer are.
func (p *Pool) relist() {
	p.changed = true
	listings := p.listings()
	for hostPort, s := range p.servers {
		if listings[hostPort] == nil {
			s.withdrawn = cmp.Or(s.withdrawn, p.now())
			s.record.Listed, s.record.Sound, s.record.Spare = false, false, false
		}
	}
	for hostPort, l := range listings {
		s := p.servers[hostPort]
		if s == nil {
			s = &Server{pool: p, users: map[User]*list.Element{}}
			s.pinging, s.endPings = context.WithCancel(p.ctx)
			s.standing.Store(&standing{})
			p.servers[hostPort] = s
		}
		s.listing, s.withdrawn = *l, 0
		s.record.Listed, s.record.Sound, s.record.Spare = true, l.member.Health <= balancer.Draining, l.member.Health == balancer.Healthy
	}
}

// listing is what the user and the control plane say of a server.
type listing struct {
	target trust.Target
	member snapshot.Member
}

func (p *Pool) listings() map[string]*listing {
	listings := map[string]*listing{}
	configure := func(server address.Server, inUse bool) {
		l := &listing{target: trust.Target{Server: server, Source: trust.Alternate}}
		if server == p.config.Primary {
			l.target.Source = trust.Primary
		}
		l.member.Name = server.HostPort
		if !inUse || len(p.snapshot.Members) > 0 {
			l.member.Health, l.member.Reason = balancer.Standby, "not advertised"
		}
		listings[server.HostPort] = l
	}
	if p.config.Primary.HostPort != "" {
		configure(p.config.Primary, len(p.config.Servers) == 0)
	}
	for _, server := range p.config.Servers {
		configure(server, true)
	}
	members, reserved := p.snapshot.Members, len(p.snapshot.Members) == 0
	if reserved {
		members = p.reserve
	}
	for _, m := range members {
		if reserved {
			m.Health, m.Reason = balancer.Draining, "it only stands in for the kubeconfig's server"
		}
		hostPort := p.config.AddressMap.Apply(m.Address)
		if l := listings[hostPort]; l == nil {
			server := address.Server{Scheme: "https", HostPort: hostPort}
			listings[hostPort] = &listing{member: m, target: trust.Target{Server: server, Source: trust.Advertised}}
		} else if !reserved {
			l.member, l.target.Source = m, max(l.target.Source, trust.Alternate)
		}
	}
	return listings
}

// publish swaps in a new picker, and tells every user what to do.
func (p *Pool) publish() {
	next := &view{affinity: cmp.Or(p.config.Affinity, p.snapshot.Affinity, balancer.AffinityClient)}
	var endpoints []balancer.Endpoint
	var withdrawn []*Server
	best, standings := balancer.Dead, make(map[*Server]*standing, len(p.servers))
	for _, hostPort := range slices.Sorted(maps.Keys(p.servers)) {
		s := p.servers[hostPort]
		now := &standing{listing: s.listing, withdrawn: s.withdrawn != 0, verdict: s.record.Verdict()}
		now.health, standings[s] = rank(now.member.Health, now.verdict), now
		if now.withdrawn {
			withdrawn = append(withdrawn, s)
			continue
		}
		e := now.member.Endpoint
		e.Health, e.Load = now.health, &s.Load
		best, endpoints, next.servers = min(best, e.Health), append(endpoints, e), append(next.servers, s)
	}
	next.picker = balancer.NewPicker(endpoints, next.affinity, p.config.Client)
	for _, i := range next.picker.Order() {
		next.ranked = append(next.ranked, next.servers[i])
	}
	next.ranked = append(next.ranked, withdrawn...)

	var before []*standing
	for _, s := range next.ranked {
		now := standings[s]
		now.action = now.choose(best)
		if now.health >= balancer.Unhealthy && s.Health() < balancer.Unhealthy {
			s.epoch.Add(1)
		}
		before = append(before, s.standing.Swap(now))
	}
	p.view.Store(next)
	p.changed = false
	for i, s := range next.ranked {
		p.announce(s, before[i])
	}
}

// Choice describes one pick.
type Choice struct {
	// Resource and Stream are as in balancer.Request.
	Resource string
	Stream   uint64
	// Skip reports servers to pass over. It may be nil.
	Skip func(*Server) bool
}

// Pick returns the best server that is not skipped, however bad it looks, or
// nil if there is none.
func (p *Pool) Pick(c Choice) *Server {
	v := p.view.Load()
	index, found := v.picker.Pick(balancer.Request{
		Resource: c.Resource,
		Stream:   c.Stream,
		Skip:     func(i int) bool { return c.Skip != nil && c.Skip(v.servers[i]) },
	})
	if !found {
		return nil
	}
	return v.servers[index]
}

// Len returns the number of servers that a pick may return.
func (p *Pool) Len() int { return len(p.view.Load().servers) }

// Servers returns them in the client's order of preference, and then those that have been withdrawn.
func (p *Pool) Servers() []*Server { return slices.Clone(p.view.Load().ranked) }

// Listed is Servers without those that have been withdrawn. The result must not be changed.
func (p *Pool) Listed() []*Server {
	v := p.view.Load()
	return v.ranked[:len(v.servers)]
}

// Home returns the client's preferred server, or nil if the pool is empty.
func (p *Pool) Home() *Server {
	v := p.view.Load()
	if len(v.servers) == 0 {
		return nil
	}
	return v.ranked[0]
}

// Affinity returns the mode in force.
func (p *Pool) Affinity() balancer.Affinity { return p.view.Load().affinity }

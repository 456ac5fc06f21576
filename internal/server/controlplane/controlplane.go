// Package controlplane is one xds-server replica: it joins discovery, health,
// weights and policy into snapshots, and describes itself. It needs no leader
// and no other replica.
package controlplane

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/client"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/files/statefile"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/checks"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/server/history"
	"github.com/apilb/apilb/internal/server/lease"
	"github.com/apilb/apilb/internal/server/roster"
	"github.com/apilb/apilb/internal/server/survey"
	"github.com/apilb/apilb/internal/server/writeback"
	"github.com/apilb/apilb/internal/server/xdsserver"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

// Config describes a replica.
type Config struct {
	// Cluster and Alternates reach the cluster until its members are known.
	Cluster    *rest.Config
	Alternates []string
	// Credentials, if set, follow the CA and certificate of Cluster through a rotation.
	Credentials *trust.Credentials
	// Source makes the source of apiservers from the replica's own, balanced, client.
	Source func(kubernetes.Interface) discovery.Source
	// Recall, if set, finds members to read Source through. Its context ends once Source has spoken.
	Recall func(context.Context) []discovery.Member
	// Listed means that Source is the operator's own list, so a server that leaves it is not lost.
	Listed     bool
	AddressMap address.Map
	// Affinity is the default, unless the policy sets one.
	Affinity balancer.Affinity
	// Namespace holds the policy and the Leases.
	Namespace string
	// Advertise, if set, is the "host:port" at which clients can reach this replica.
	Advertise string
	// StateFile, if set, keeps the members. The history is kept beside it.
	StateFile string
	// ServingTLS, if set, is from tlsfiles. Its certificate's expiry is a metric.
	ServingTLS *tls.Config
	// WriteBack keeps the kubernetes Service's endpoints equal to the healthy members.
	WriteBack bool
	// Checks are the operator's own.
	Checks []checks.Custom
	// Etcd, if set, is published as a second cluster.
	Etcd       *Backend
	MaxClients int
	Log        logr.Logger
}

// Backend is a kind of server other than the apiservers.
type Backend struct {
	Source discovery.Source
	Checks []health.Check
}

// ControlPlane is a replica. It implements the status service.
type ControlPlane struct {
	apilbv1grpc.UnimplementedStatusServiceServer
	// XDS is the service to register.
	XDS *xdsserver.Server
	// Client reaches the cluster through the replica's own endpoints, so it
	// outlives the apiserver in the kubeconfig.
	Client kubernetes.Interface

	config           Config
	instance         string
	pool             *pool.Pool
	state            *statefile.Store
	apiservers, etcd *pipeline
	surveyor         *survey.Surveyor
	checks           *checks.Set
	dynamic          dynamic.Interface
	reports          reports
	writer           *writeback.Writer
	history          history.History
	historyFile      history.File
	// past is empty unless this replica's last run ended lately.
	past      history.Past
	events    *history.Events
	failovers *prometheus.CounterVec

	mu          sync.Mutex
	policy      policy.Policy
	policyErr   error
	published   snapshot.Snapshot
	policyKnown bool
	replicas    []string
}

// New checks the config. The caller must call Run.
func New(config Config) (*ControlPlane, error) {
	origin, err := trust.OriginOf(config.Cluster)
	if err != nil {
		return nil, fmt.Errorf("the kubeconfig's server: %w", err)
	}
	origin.Credentials = cmp.Or(config.Credentials, origin.Credentials)
	alternates, err := address.ParseAlternates(origin.Server, config.Alternates)
	if err != nil {
		return nil, fmt.Errorf("the kubeconfig's alternateServers: %w", err)
	}
	direct, err := health.NewDirectFrom(origin, config.Cluster)
	if err != nil {
		return nil, fmt.Errorf("the kubeconfig: %w", err)
	}
	functional, err := checks.New(direct, config.Namespace, config.Checks)
	if err != nil {
		return nil, fmt.Errorf("the kubeconfig: %w", err)
	}
	c := &ControlPlane{
		checks:   functional,
		config:   config,
		instance: rand.Text(),
		XDS:      xdsserver.New(config.MaxClients, config.Log),
		state:    statefile.New(config.StateFile, origin.String(), config.Log),
		surveyor: survey.NewSurveyor(direct),
	}
	own := client.New(client.Config{Origin: origin, Pool: pool.Config{
		Client: balancer.Client{ID: config.Advertise}, Affinity: balancer.AffinityClient, Servers: alternates, Log: config.Log,
	}})
	c.pool = own.Pool
	balanced := own.Transport.Config(config.Cluster)
	balanced.QPS, balanced.Burst = 200, 400 // A fleet that reconnects brings as many tokens to review.
	balanced.UserAgent = cmp.Or(balanced.UserAgent, rest.DefaultKubernetesUserAgent())
	httpClient, err := rest.HTTPClientFor(balanced)
	if err == nil {
		c.Client, err = kubernetes.NewForConfigAndClient(balanced, httpClient)
	}
	if err == nil {
		c.dynamic, err = dynamic.NewForConfigAndClient(balanced, httpClient)
	}
	if err != nil {
		c.pool.Close()
		return nil, fmt.Errorf("the kubeconfig: %w", err)
	}
	c.events, c.failovers, c.XDS.OnFailover = history.NewEvents(c.Client, config.Namespace), newFailoverCounter(), c.noteFailover
	if config.StateFile != "" {
		c.historyFile = history.File{Path: config.StateFile + ".history", Owner: origin.String()}
	}
	if config.WriteBack {
		c.writer = writeback.New(c.Client, config.Namespace)
	}
	c.apiservers = c.newPipeline(snapshot.APIServers, Backend{config.Source(c.Client), direct.Checks(config.Log)}, c.currentPolicy)
	c.apiservers.recall, c.apiservers.addressMap, c.apiservers.onPublish = config.Recall, config.AddressMap, c.onPublish
	if !config.Listed {
		c.apiservers.roster = roster.NewKeeper()
	}
	if config.Etcd != nil {
		// The policy speaks of apiservers, which often share their hosts with etcd.
		c.etcd = c.newPipeline(snapshot.Etcd, *config.Etcd, func() (policy.Policy, bool) {
			return policy.Policy{Affinity: balancer.AffinityClient}, true
		})
	}
	return c, nil
}

func (c *ControlPlane) newPipeline(name string, backend Backend, rules func() (policy.Policy, bool)) *pipeline {
	return &pipeline{
		name: name, source: backend.Source, prober: health.NewProber(backend.Checks), policy: rules,
		plane: c, log: c.config.Log.WithValues("cluster", name),
	}
}

// Run works until ctx ends, and returns when all of it has stopped.
func (c *ControlPlane) Run(ctx context.Context) {
	defer c.pool.Close()
	ctx = klog.NewContext(ctx, c.config.Log)
	c.restore(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { c.apiservers.run(ctx) })
	running.Go(func() { c.state.Run(ctx) })
	running.Go(func() { c.surveyor.Run(ctx) })
	running.Go(func() { policy.Watch(ctx, c.Client, c.config.Namespace, c.setPolicy) })
	running.Go(func() { c.checks.Follow(ctx, c.dynamic, c.apiservers.prober.SetFunctional) })
	running.Go(func() { c.recordFindings(ctx) })
	running.Go(func() { c.keepHistory(ctx) })
	running.Go(func() { c.events.Run(ctx) })
	running.Go(func() { c.logWarnings(ctx) })
	if keeper := c.apiservers.roster; keeper != nil {
		running.Go(func() { keeper.Share(ctx, c.Client, c.config.Namespace) })
	}
	if c.etcd != nil {
		running.Go(func() { c.etcd.run(ctx) })
	}
	if c.writer != nil {
		running.Go(func() { c.writer.Run(ctx) })
	}
	if c.config.Advertise != "" {
		running.Go(func() { lease.Source(c.Client, c.config.Namespace, lease.Replica)(ctx, c.setReplicas) })
		running.Go(func() { c.advertise(ctx) })
	}
}

// restore starts from the saved members and policy, so that the replica can
// serve, and find the cluster, while the kubeconfig's server is down.
func (c *ControlPlane) restore(ctx context.Context) {
	c.noteStart(ctx, time.Now())
	saved := c.state.Load()
	if expected, err := roster.Parse(saved.Roster); err != nil {
		c.config.Log.Error(err, "Ignoring the saved list of expected apiservers")
	} else if c.apiservers.roster != nil {
		c.apiservers.roster.Restore(expected)
	}
	var members []discovery.Member
	for _, m := range saved.Snapshot.Members {
		if hostPort, err := address.HostPort(m.Name); err == nil {
			members = append(members, discovery.Member{Address: hostPort, Node: m.Node, Zone: m.Zone})
		}
	}
	c.mu.Lock()
	c.policy, _ = policy.Parse(saved.Policy) // With none saved, there is none.
	c.mu.Unlock()
	c.pool.Update(saved.Snapshot)
	c.apiservers.setMembers(ctx, members, false)
}

func (c *ControlPlane) onPublish(s snapshot.Snapshot) {
	c.pool.Update(s)
	var working []string
	for _, m := range s.Members {
		if m.Health != balancer.Unhealthy {
			working = append(working, m.Address)
		}
	}
	c.surveyor.Set(working)
	if c.writer != nil {
		c.writer.Set(s)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.published = s
	c.saveLocked()
}

func (c *ControlPlane) setPolicy(p policy.Policy, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.notePolicyLocked(p, err)
	c.policyErr, c.policyKnown = err, true
	if err == nil {
		c.policy = p
		c.saveLocked()
	}
}

func (c *ControlPlane) save() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.saveLocked()
}

func (c *ControlPlane) saveLocked() {
	text, _ := c.policy.Marshal() // It was parsed, so it can be written.
	state := statefile.State{Snapshot: c.published, Policy: text}
	if c.apiservers.roster != nil {
		state.Roster = c.apiservers.roster.Roster().Marshal()
	}
	c.state.Save(state)
}

func (c *ControlPlane) currentPolicy() (policy.Policy, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.policy
	p.Affinity = cmp.Or(p.Affinity, c.config.Affinity)
	return p, c.policyKnown
}

func (c *ControlPlane) setReplicas(members []discovery.Member) {
	s := snapshot.Snapshot{Name: snapshot.Replicas}
	var addresses []string
	for _, m := range members[:min(len(members), snapshot.MaxMembers)] {
		s.Members = append(s.Members, snapshot.Member{Address: m.Address, Endpoint: balancer.Endpoint{Name: m.Address}})
		addresses = append(addresses, m.Address)
	}
	if _, err := c.XDS.Publish(s); err != nil {
		c.config.Log.Error(err, "Cannot publish the replicas")
	}
	slices.Sort(addresses)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.replicas = addresses
}

func (c *ControlPlane) advertise(ctx context.Context) {
	err := lease.Holder{
		Client: c.Client, Namespace: c.config.Namespace, Role: lease.Replica, Member: discovery.Member{Address: c.config.Advertise},
		Ready: func(context.Context) error {
			if !c.XDS.Ready() {
				return errors.New("no apiservers to serve yet")
			}
			return nil
		},
	}.Run(ctx)
	if err != nil {
		c.config.Log.Error(err, "Cannot withdraw this replica's Lease; it will expire")
	}
}

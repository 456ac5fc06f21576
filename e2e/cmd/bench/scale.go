package main

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	adsv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	cachev3 "github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	serverv3 "github.com/envoyproxy/go-control-plane/pkg/server/v3"
	"github.com/go-logr/logr"
	"google.golang.org/grpc"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/internal/program/process"
	"github.com/apilb/apilb/internal/server/serving"
	"github.com/apilb/apilb/internal/server/xdsserver"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
	"github.com/apilb/apilb/pkg/snapshot/build"
)

// scale compares our xDS server with go-control-plane's snapshot cache. Each
// runs in a process of its own, with the same resources and the same clients.
func scale(b *bench) {
	type result struct{ push, memory, cpu, reconnect float64 }
	results := map[int]map[string]result{}
	for _, size := range []int{1000, 10000} {
		results[size] = map[string]result{}
		for _, name := range []string{stock, apilb} {
			cluster.Run(b.Context(), func(t cluster.T) {
				self, err := os.Executable()
				cluster.Must(t, err)
				address := cluster.Address(cluster.IP(6))
				server := cluster.Spawn(t, name, self, "-role", name, address)
				server.AwaitPort(t, address)
				idle, crowd := server.Memory(t), startCrowd(t, address, size)
				crowd.await(t)
				var r result
				var times []time.Duration
				cpu := server.CPU(t)
				for range 7 {
					cluster.Sleep(t, time.Duration(size)*60*time.Microsecond)
					times = append(times, crowd.after(t, func() { server.Signal(syscall.SIGHUP) }))
				}
				r.push, r.memory, r.cpu = median(times).Seconds(), (server.Memory(t)-idle)/1e6, (server.CPU(t)-cpu).Seconds()/7
				if name == apilb {
					r.reconnect = crowd.after(t, func() { server.Kill(); server.Start(t) }).Seconds()
				}
				results[size][name] = r
			})
		}
	}
	for _, size := range []int{1000, 10000} {
		ours, theirs := results[size][apilb], results[size][stock]
		var push, memory limits
		if size == 10000 {
			push, memory = limits{apilb: theirs.push / 2}, limits{apilb: theirs.memory / 2}
		}
		b.add(fmt.Sprint(size, " clients: until the last has an update, s"), map[string]float64{stock: theirs.push, apilb: ours.push}, push)
		b.add(fmt.Sprint(size, " clients: server CPU for an update, s"), map[string]float64{stock: theirs.cpu, apilb: ours.cpu}, nil)
		b.add(fmt.Sprint(size, " clients: resident above idle, MB"), map[string]float64{stock: theirs.memory, apilb: ours.memory}, memory)
	}
	small, large := results[1000][apilb], results[10000][apilb]
	b.solo("time at 10,000 ÷ at 1,000", large.push/small.push, 10)
	b.solo("memory at 10,000 ÷ at 1,000", large.memory/small.memory, 10)
	b.note("until all 10,000 have endpoints again after a restart, s", large.reconnect)
}

// oneGroup gives all nodes one snapshot, which is the stock cache at its best.
type oneGroup struct{}

func (oneGroup) ID(*corev3.Node) string { return "all" }

// scaleServer serves three endpoints, and changes a weight at each SIGHUP.
func scaleServer(t cluster.T, role, address string) {
	changes := make(chan os.Signal, 1)
	signal.Notify(changes, syscall.SIGHUP)
	listener, err := (&net.ListenConfig{}).Listen(t.Context(), "tcp", address)
	cluster.Must(t, err)
	var publish func(snapshot.Snapshot) error
	var serve func()
	if role == apilb {
		process.CollectEarly()
		xds := xdsserver.New(20000, logr.Discard())
		publish = func(s snapshot.Snapshot) error { _, err := xds.Publish(s); return err }
		serve = func() {
			serving.Run(t.Context(), serving.Config{
				Listener: listener, MaxConnections: 20000, Register: xds.Register, Ready: xds.Ready,
				Page: http.NotFoundHandler(), Metrics: http.NotFoundHandler(), Profiling: true,
			})
		}
	} else {
		cache, g := cachev3.NewSnapshotCache(true, oneGroup{}, nil), grpc.NewServer()
		adsv3.RegisterAggregatedDiscoveryServiceServer(g, serverv3.NewServer(t.Context(), cache, nil))
		publish = func(s snapshot.Snapshot) error {
			next := &cachev3.Snapshot{}
			next.Resources[types.Cluster] = cachev3.NewResources("1", []types.Resource{build.Cluster(s)})
			next.Resources[types.Endpoint] = cachev3.NewResources(fmt.Sprint(s.Members[0].Weight), []types.Resource{build.LoadAssignment(s)})
			return cache.SetSnapshot(t.Context(), "all", next)
		}
		serve = func() { _ = g.Serve(listener) }
	}
	s := snapshot.Snapshot{Name: snapshot.APIServers, Affinity: balancer.AffinityClient}
	for n := range 3 {
		name := fmt.Sprintf("192.0.2.%d:6443", 11+n)
		s.Members = append(s.Members, snapshot.Member{Address: name, Endpoint: balancer.Endpoint{Name: name, Weight: 10000, Node: fmt.Sprint("cp-", n), Zone: "zone-a"}})
	}
	cluster.Must(t, publish(s))
	go serve()
	for {
		select {
		case <-changes:
			s.Members = slices.Clone(s.Members)
			s.Members[0].Weight++
			cluster.Must(t, publish(s))
		case <-t.Context().Done():
			return
		}
	}
}

package main

import (
	"context"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/etcdlb"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// etcdHang freezes each follower in turn, so that every client's own member is hit unless it leads.
func etcdHang(b *bench) {
	c := b.cluster()
	e := cluster.StartEtcd(b, 3, testpki.NewCA("etcd"))
	pods := c.Kubelet(b).EtcdPods(b, e.Members...)
	type contender struct {
		name, way string
		client    *clientv3.Client
	}
	theirs, err := clientv3.New(clientv3.Config{Endpoints: e.URLs(), TLS: e.TLS, Logger: zap.NewNop()})
	cluster.Must(b, err)
	contenders := []contender{{stock, "directly", theirs}}
	for way, options := range map[string]etcdlb.Options{"directly": {Endpoints: e.URLs()}, "by port-forward": {Endpoints: pods, Kubernetes: c.Config(c.Servers[0].Address)}} {
		for options.ID = range strings.FieldsSeq("a b c d e f") {
			options.TLS = e.TLS
			ours, err := etcdlb.New(b.Context(), options)
			cluster.Must(b, err)
			contenders = append(contenders, contender{apilb, way, ours})
		}
	}
	var mu sync.Mutex
	var reading sync.WaitGroup
	failed, slow := map[[2]string]float64{}, map[[2]string]float64{}
	_, followers := e.Roles(b)
	for _, follower := range followers {
		resume := follower.Hang()
		for range 50 {
			for _, who := range contenders {
				reading.Go(func() {
					ctx, cancel := context.WithTimeout(b.Context(), 3*time.Second)
					defer cancel()
					start := time.Now()
					_, err := who.client.Get(ctx, "key")
					mu.Lock()
					defer mu.Unlock()
					key := [2]string{who.name, who.way}
					slow[key] = max(slow[key], time.Since(start).Seconds())
					if err != nil {
						failed[key]++
					}
				})
			}
			cluster.Sleep(b, 100*time.Millisecond)
		}
		reading.Wait()
		resume()
		follower.AwaitReady(b)
	}
	for _, who := range contenders {
		who.client.Close()
	}
	for _, way := range []string{"directly", "by port-forward"} {
		ours, reference := [2]string{apilb, way}, [2]string{stock, "directly"}
		b.add("failed reads in 100, "+way, map[string]float64{stock: failed[reference], apilb: failed[ours] / 6}, limits{apilb: 0})
		b.add("slowest read, s, "+way, map[string]float64{stock: slow[reference], apilb: slow[ours]}, limits{apilb: 1})
	}
}

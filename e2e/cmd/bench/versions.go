package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

// midUpgrade has one server of the version under test beside two of the one before, and no fault. From 1.38 a consistent GET
// waits for its resource's cache to catch up with etcd, so etcd is kept busy with another resource than the ones that are read.
func midUpgrade(b *bench) {
	const lasts, clients = 45 * time.Second, 3
	c := b.cluster()
	newer := c.Servers[0]
	for _, s := range c.Servers[1:] {
		s.RestartAs(b, cluster.Program(b, programs.PreviousAPIServer))
	}
	replicas, namespace := c.Replicas(b), c.Namespace(b)
	began := time.Now()
	ctx, cancel := context.WithTimeout(b.Context(), lasts)
	defer cancel()
	var running sync.WaitGroup

	secrets := c.Servers[1].Admin.CoreV1().Secrets(namespace)
	cluster.Value(secrets.Create(ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "busy"}}, metav1.CreateOptions{}))(b)
	running.Go(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			_, _ = secrets.Patch(ctx, "busy", types.MergePatchType, fmt.Appendf(nil, `{"stringData":{"at":"%d"}}`, time.Now().UnixNano()), metav1.PatchOptions{})
		}, 20*time.Millisecond)
	})

	var balancers []*clientlb.Balancer
	took, logs := make([][]float64, 2*clients), make([]verdictLog, clients)
	for n := range clients {
		lb := cluster.Balance(b, c.Config(newer.Address), clientlb.Options{Bootstrap: replicas[n].Bootstrap, ID: c.IDFor(n, true, newer)})
		cluster.Eventually(b, "it prefers the newer server", func() error { return cluster.Expect(lb.Status().ControlPlane.Connected, "not yet") })
		balancers = append(balancers, lb)
		running.Go(func() { logs[n].followStatus(ctx, lb) })
		running.Go(func() { took[n] = timeGets(ctx, b, lb.Config()) })
		running.Go(func() { took[clients+n] = timeGets(ctx, b, c.Config(newer.Address)) })
	}
	running.Wait()

	ours, theirs := slices.Sorted(slices.Values(slices.Concat(took[:clients]...))), slices.Sorted(slices.Values(slices.Concat(took[clients:]...)))
	var sent, moves float64
	for n, lb := range balancers {
		moves += float64(logs[n].read().Failovers)
		for _, s := range lb.Status().Servers {
			sent += float64(s.Requests)
		}
	}
	b.add("GET p50, ms", map[string]float64{plain: theirs[len(theirs)/2], balanced: ours[len(ours)/2]}, nil)
	b.add("GET p90, ms", map[string]float64{plain: theirs[len(theirs)*9/10], balanced: ours[len(ours)*9/10]}, nil)
	b.solo("requests for each GET", sent/float64(len(ours)), 1.1)
	b.solo("clients' moves", moves, 0)
	// The worst replica's figures are shown.
	for _, x := range replicas {
		servers := cluster.Value(x.Status(b))(b).GetServers()
		b.solo("servers that an xds-server marked", float64(len(xdsVerdicts(b, c, x, began).Marked)), 0)
		b.note("the probe's read on the newer server, ms", servers[0].GetLatency().AsDuration().Seconds()*1000)
		b.note("the probe's read on an older one, ms", servers[1].GetLatency().AsDuration().Seconds()*1000)
		b.solo("an older server's weight ÷ the newer's", float64(servers[1].GetWeight())/float64(servers[0].GetWeight()), 1.1)
	}
}

// timeGets makes consistent GETs, and returns their milliseconds.
func timeGets(ctx context.Context, t cluster.T, config *rest.Config) (took []float64) {
	services := kubernetes.NewForConfigOrDie(config).CoreV1().Services("default")
	wait.JitterUntilWithContext(ctx, func(context.Context) {
		began := time.Now()
		if _, err := services.Get(t.Context(), "kubernetes", metav1.GetOptions{}); err != nil {
			t.Errorf("a GET failed: %v", err)
		}
		took = append(took, time.Since(began).Seconds()*1000)
	}, 100*time.Millisecond, 4, true)
	return took
}

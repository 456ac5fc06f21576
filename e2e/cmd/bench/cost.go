package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/peers"
)

func costScenarios() []scenario {
	return []scenario{{"overhead", "cost", overhead}, {"big-list", "memory", bigList}, {"proxy-connections", "memory", proxyConnections}}
}

// overhead sends every contender to one server, and has them take turns in a
// random order, so that all see the same noise.
func overhead(b *bench) {
	c := b.cluster()
	first, x := c.Servers[0], c.XDS(b)
	one, id := &cluster.Cluster{Servers: c.Servers[:1], CAFile: c.CAFile}, c.IDFor(0, true, first)
	configs := map[string]*rest.Config{
		plain: c.Config(first.Address), tuned: c.Config(peers.HAProxyTuned(b, one)), nginx: c.Config(peers.Nginx(b, one)),
		envoySidecar: c.Config(cluster.Envoy(b, "--xds-server", x.Address, "--id", id).Address),
		proxy:        c.Config(cluster.Proxy(b, "--xds-server", x.Address, "--id", id).Address),
		balanced:     cluster.Balance(b, c.Config(first.Address), clientlb.Options{Bootstrap: x.Bootstrap, ID: id}).Config(),
		reading:      c.ReadingProxy(b, "--xds-server", x.Address, "--id", id).Config(),
		control:      c.Config(first.Address),
	}
	namespace := c.Namespace(b)
	small, err := first.Admin.CoreV1().ConfigMaps(namespace).Create(b.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "small"}}, metav1.CreateOptions{})
	cluster.Must(b, err)
	cluster.Sleep(b, 500*time.Millisecond)
	var names []string
	clients := map[string]coreclient.ConfigMapInterface{}
	for name, config := range configs {
		names, clients[name] = append(names, name), coreclient.NewForConfigOrDie(config).ConfigMaps(namespace)
	}
	measure := func(rounds int, request func(coreclient.ConfigMapInterface) error) (ratios map[string]float64, direct time.Duration) {
		times := map[string][]time.Duration{}
		for range rounds {
			rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
			for _, name := range names {
				for range 10 {
					start := time.Now()
					err := request(clients[name])
					times[name] = append(times[name], time.Since(start))
					cluster.Must(b, err)
				}
			}
		}
		ratios, direct = map[string]float64{}, median(times[plain])
		for name := range times {
			ratios[name] = median(times[name]).Seconds() / direct.Seconds()
		}
		return ratios, direct
	}
	reads, directRead := measure(600, func(client coreclient.ConfigMapInterface) error {
		_, err := client.Get(b.Context(), "small", metav1.GetOptions{ResourceVersion: "0"})
		return err
	})
	writes, directWrite := measure(100, func(client coreclient.ConfigMapInterface) (err error) {
		small.Data = map[string]string{"last": small.ResourceVersion}
		small, err = client.Update(b.Context(), small, metav1.UpdateOptions{})
		return err
	})
	b.add("cached GET p50 ÷ direct", reads, limits{balanced: 1.05, proxy: 1.08, reading: 1.4})
	b.add("update p50 ÷ direct", writes, limits{balanced: 1.05})
	b.note("direct cached GET p50, ms", 1000*directRead.Seconds())
	b.note("direct update p50, ms", 1000*directWrite.Seconds())
}

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}

func heap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// bigList streams the list and throws it away, so all that is allocated is the transport's.
func bigList(b *bench) {
	c := cluster.Start(b, 2)
	namespace := c.Namespace(b)
	for i := range 100 {
		_, err := c.Servers[0].Admin.CoreV1().ConfigMaps(namespace).Create(b.Context(),
			&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("big-", i)}, Data: map[string]string{"x": strings.Repeat("x", 1_000_000)}}, metav1.CreateOptions{})
		cluster.Must(b, err)
	}
	config := cluster.Balance(b, c.Config(c.Servers[0].Address), clientlb.Options{Servers: c.URLs()}).Config()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	body, err := coreclient.NewForConfigOrDie(config).RESTClient().Get().Namespace(namespace).Resource("configmaps").Stream(b.Context())
	cluster.Must(b, err)
	defer body.Close()
	size, err := io.Copy(io.Discard, body)
	cluster.Must(b, err)
	runtime.ReadMemStats(&after)
	b.note("size, MB", float64(size)/1e6)
	b.solo("allocated while reading it, MB", float64(after.TotalAlloc-before.TotalAlloc)/1e6, 10)
}

func proxyConnections(b *bench) {
	c := b.cluster()
	p := cluster.Proxy(b, "--xds-server", c.XDS(b).Address)
	b.note("resident when idle, MB", p.Memory(b)/1e6)
	dialer := &tls.Dialer{Config: c.CA.Config(nil)}
	dialer.Config.ServerName = cluster.SharedName
	var conns []net.Conn
	for range 2000 {
		ctx, cancel := context.WithTimeout(b.Context(), 10*time.Second)
		conn, err := dialer.DialContext(ctx, "tcp", p.Address)
		cancel()
		cluster.Must(b, err)
		b.Cleanup(func() { conn.Close() })
		conns = append(conns, conn)
	}
	for _, conn := range conns {
		_, err := io.WriteString(conn, "GET /version HTTP/1.1\r\nHost: kubernetes\r\n\r\n")
		cluster.Must(b, err)
		_, err = conn.Read(make([]byte, 4096))
		cluster.Must(b, err)
	}
	b.solo("resident with 2,000 connections, MB", p.Memory(b)/1e6, 60)
	b.solo("the same, without the program's own file, MB", p.PrivateMemory(b)/1e6, 60)
}

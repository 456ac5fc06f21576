package main

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/peers"
)

func readingScenarios() []scenario {
	return []scenario{
		{"proxy-load", "cost", proxyLoad},
		{"proxy-tokens", "memory", proxyTokens},
		{"proxy-watches", "memory", proxyWatches},
		{"proxy-big-list", "memory", proxyBigList},
		{"reading-all-slow", "reading", func(b *bench) {
			standIns(b, viaReadingProxy, func(w http.ResponseWriter) {
				time.Sleep(300 * time.Millisecond)
				w.WriteHeader(http.StatusGone)
			})
		}},
	}
}

// viaReadingProxy gives each client a proxy of its own.
func viaReadingProxy(b *bench, c *cluster.Cluster, s spec) *rest.Config {
	flags := []string{"--id", s.id, "--xds-server", cluster.Address(cluster.IP(9))}
	if s.x != nil {
		flags[3] = s.x.Address
	}
	if s.stateFile != "" {
		flags = append(flags, "--state-file", s.stateFile)
	}
	if len(s.servers) > 0 {
		flags = append(flags, "--apiserver-endpoints", strings.Join(s.servers, ","))
	}
	for from, to := range s.addressMap {
		flags = append(flags, "--address-map", from+"="+to)
	}
	return c.ReadingProxy(b, flags...).Config()
}

// nodeProxy is a process whose memory is measured, and the way through it.
type nodeProxy struct {
	*cluster.Process
	config *rest.Config
}

// nodeProxies starts one of each, and has it serve a request.
func nodeProxies(b *bench, c *cluster.Cluster) map[string]nodeProxy {
	x := c.XDS(b)
	passing := func(s *cluster.Sidecar) nodeProxy { return nodeProxy{s.Process, c.Config(s.Address)} }
	r := c.ReadingProxy(b, "--xds-server", x.Address)
	all := map[string]nodeProxy{
		tuned: passing(peers.StartHAProxyTuned(b, c)), nginx: passing(peers.StartNginx(b, c)),
		proxy: passing(cluster.Proxy(b, "--xds-server", x.Address)), reading: {r.Process, r.Config()},
	}
	for _, p := range all {
		_, err := coreclient.NewForConfigOrDie(p.config).Namespaces().List(b.Context(), metav1.ListOptions{})
		cluster.Must(b, err)
	}
	cluster.Sleep(b, 2*time.Second)
	return all
}

func megabytes(b *bench, all map[string]nodeProxy, of func(*cluster.Process, cluster.T) float64) map[string]float64 {
	values := map[string]float64{}
	for name, p := range all {
		values[name] = of(p.Process, b) / 1e6
	}
	return values
}

// proxyWatches has ten clients keep a hundred watches each through every proxy, and sends them all some events.
func proxyWatches(b *bench) {
	c := b.cluster()
	all, namespace := nodeProxies(b, c), c.Namespace(b)
	measure := func(when string, limit float64) {
		b.add("resident "+when+", MB", megabytes(b, all, (*cluster.Process).Memory), limits{proxy: limit, reading: limit})
		b.add("not from files, "+when+", MB", megabytes(b, all, (*cluster.Process).PrivateMemory), nil)
	}
	measure("when idle", 25)
	watches := map[watch.Interface]string{}
	for name, p := range all {
		for range 10 {
			configMaps := coreclient.NewForConfigOrDie(p.config).ConfigMaps(namespace)
			for range 100 {
				w, err := configMaps.Watch(b.Context(), metav1.ListOptions{})
				cluster.Must(b, err)
				defer w.Stop()
				watches[w] = name
			}
		}
	}
	measure("with 1,000 watches", 60)
	for range 5 {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "event-"}, Data: map[string]string{"x": strings.Repeat("x", 4000)}}
		_, err := c.Servers[0].Admin.CoreV1().ConfigMaps(namespace).Create(b.Context(), object, metav1.CreateOptions{})
		cluster.Must(b, err)
		for w, name := range watches {
			// So many events can make a server miss one of HAProxy's checks, which then cuts its connections.
			e := <-w.ResultChan()
			cluster.Must(b, cluster.Expect(e.Type == watch.Added || name == tuned, "a watch through %s got %+v", name, e))
		}
	}
	measure("after five events for each", 60)
}

// proxyBigList streams a list through each proxy in turn, with no compression, and throws it away.
func proxyBigList(b *bench) {
	c := cluster.StartUnlinked(b, 1)
	namespace := c.Namespace(b)
	for i := range 200 {
		_, err := c.Servers[0].Admin.CoreV1().ConfigMaps(namespace).Create(b.Context(),
			&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("big-", i)}, Data: map[string]string{"x": strings.Repeat("x", 1_000_000)}}, metav1.CreateOptions{})
		cluster.Must(b, err)
	}
	size, growth, took := map[string]float64{}, map[string]float64{}, map[string]float64{}
	for name, p := range nodeProxies(b, c) {
		p.config.DisableCompression = true
		before, start, done := p.Memory(b), time.Now(), make(chan struct{})
		var sampling sync.WaitGroup
		var most float64
		sampling.Go(func() {
			for {
				select {
				case <-time.After(10 * time.Millisecond):
					most = max(most, p.Memory(b))
				case <-done:
					return
				}
			}
		})
		var n int64
		body, err := coreclient.NewForConfigOrDie(p.config).RESTClient().Get().Namespace(namespace).Resource("configmaps").Stream(b.Context())
		if err == nil {
			n, err = io.Copy(io.Discard, body)
			body.Close()
		}
		close(done)
		sampling.Wait()
		cluster.Must(b, err)
		size[name], growth[name], took[name] = float64(n)/1e6, (most-before)/1e6, time.Since(start).Seconds()
	}
	b.add("size, MB", size, nil)
	b.add("time, s", took, nil)
	b.add("most growth in resident memory, MB", growth, limits{proxy: 10, reading: 10})
}

package main

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/peers"
)

// inParallel calls f with each number below n, so many at once.
func inParallel(b *bench, n, atOnce int, f func(i int) error) {
	var next atomic.Int64
	group, ctx := errgroup.WithContext(b.Context())
	for range atOnce {
		group.Go(func() (err error) {
			for i := int(next.Add(1) - 1); i < n && err == nil && ctx.Err() == nil; i = int(next.Add(1) - 1) {
				err = f(i)
			}
			return err
		})
	}
	cluster.Must(b, group.Wait())
}

// proxyLoad has the proxies take turns at cached GETs on one server, as fast as they are answered.
func proxyLoad(b *bench) {
	const rounds, perRound = 4, 2500
	c := b.cluster()
	first, x := c.Servers[0], c.XDS(b)
	flags := []string{"--xds-server", x.Address, "--id", c.IDFor(0, true, first)}
	haproxy, passing, r := peers.StartHAProxyTuned(b, &cluster.Cluster{Servers: c.Servers[:1], CAFile: c.CAFile}), cluster.Proxy(b, flags...), c.ReadingProxy(b, flags...)
	all := map[string]nodeProxy{
		plain: {nil, c.Config(first.Address)}, tuned: {haproxy.Process, c.Config(haproxy.Address)},
		proxy: {passing.Process, c.Config(passing.Address)}, reading: {r.Process, r.Config()},
	}
	namespace := c.Namespace(b)
	cluster.Value(first.Admin.CoreV1().ConfigMaps(namespace).Create(b.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "small"}}, metav1.CreateOptions{}))(b)
	cluster.Sleep(b, 500*time.Millisecond)
	clients := map[string]coreclient.ConfigMapInterface{}
	for name, p := range all {
		clients[name] = coreclient.NewForConfigOrDie(p.config).ConfigMaps(namespace)
	}
	used := func(p nodeProxy) time.Duration {
		if p.Process == nil {
			return 0
		}
		return p.CPU(b)
	}
	for _, atOnce := range []int{1, 16} {
		took, rate, cost := map[string]time.Duration{}, map[string]float64{}, map[string]float64{}
		for range rounds {
			for name, p := range all {
				start, before := time.Now(), used(p)
				inParallel(b, perRound, atOnce, func(int) error {
					_, err := clients[name].Get(b.Context(), "small", metav1.GetOptions{ResourceVersion: "0"})
					return err
				})
				took[name] += time.Since(start)
				rate[name] = rounds * perRound / took[name].Seconds()
				cost[name] += float64((used(p) - before).Microseconds()) / (rounds * perRound)
			}
		}
		b.add(fmt.Sprintf("the proxy's processor time for each GET, %d at once, µs", atOnce), cost, nil)
		b.rate(fmt.Sprintf("GETs a second, %d at once", atOnce), rate)
	}
}

// proxyTokens sends the reading proxy wrong tokens, and then more good ones than it has places for.
func proxyTokens(b *bench) {
	const wrong, good, atOnce = 5000, 1000, 20
	c := b.cluster()
	r, admin, namespace := c.ReadingProxy(b, "--xds-server", c.XDS(b).Address), c.Servers[0].Admin.CoreV1(), c.Namespace(b)
	client := cluster.Value(rest.HTTPClientFor(rest.AnonymousClientConfig(r.Config())))(b)
	status := func(ctx context.Context, token string) (int, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.Config().Host+"/api", nil)
		if err != nil {
			return 0, err
		}
		req.Header.Set("Authorization", "Bearer "+token)
		resp, err := client.Do(req)
		if err != nil {
			return 0, err
		}
		return resp.StatusCode, resp.Body.Close()
	}
	cluster.Value(admin.ServiceAccounts(namespace).Create(b.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "caller"}}, metav1.CreateOptions{}))(b)
	tokens := make([]string, good)
	inParallel(b, good, atOnce, func(i int) error {
		made, err := admin.ServiceAccounts(namespace).CreateToken(b.Context(), "caller", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
		if err == nil {
			tokens[i] = made.Status.Token
		}
		return err
	})
	cluster.Value(status(b.Context(), tokens[0]))(b)

	var failed, refused atomic.Int64
	before, cpu := r.Memory(b), r.CPU(b)
	inParallel(b, 3*wrong, atOnce, func(i int) error {
		if i%150 == 0 {
			if code, _ := status(b.Context(), tokens[i/150]); code != http.StatusOK {
				failed.Add(1)
			}
		}
		code, err := status(b.Context(), fmt.Sprint("wrong-", i/3))
		return cluster.Expect(code == http.StatusUnauthorized, "a wrong token got %d, %v", code, err)
	})
	b.solo("growth in resident memory after 5,000 wrong tokens, MB", (r.Memory(b)-before)/1e6, 30)
	b.solo("good tokens that failed meanwhile, of 100", float64(failed.Load()), 0)
	b.note("processor time for each wrong request, µs", float64((r.CPU(b)-cpu).Microseconds())/(3*wrong))

	inParallel(b, good, atOnce, func(i int) error {
		code, err := status(b.Context(), tokens[i])
		if code == http.StatusTooManyRequests {
			refused.Add(1)
			return nil
		}
		return cluster.Expect(code == http.StatusOK, "a good token got %d, %v", code, err)
	})
	b.note("resident after 1,000 good tokens, MB", r.Memory(b)/1e6)
	b.note("of those, refused", float64(refused.Load()))
}

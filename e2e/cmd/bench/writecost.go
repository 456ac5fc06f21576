package main

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
)

// writeCost times writes to one server, through balancers that know of three, since a body is withheld only if it could go elsewhere.
func writeCost(b *bench) {
	c := b.cluster()
	x, id := c.XDS(b), c.IDFor(0, true, c.Servers[0])
	measure := func(where string, rounds int, addressMap map[string]string, targets limits) {
		first, flags := c.Servers[0].Address, []string{"--xds-server", x.Address, "--id", id}
		if addressMap != nil {
			var pairs []string
			for from, to := range addressMap {
				pairs = append(pairs, from+"="+to)
			}
			first, flags = addressMap[first], append(flags, "--address-map", strings.Join(pairs, ","))
		}
		timeWrites(b, where, rounds, c.Namespace(b), targets, map[string]*rest.Config{
			plain: c.Config(first), control: c.Config(first), reading: c.ReadingProxy(b, flags...).Config(),
			balanced: cluster.Balance(b, c.Config(first), clientlb.Options{Bootstrap: x.Bootstrap, ID: id, AddressMap: addressMap}).Config(),
		})
	}
	measure("on loopback", 200, nil, limits{balanced: 1.1})
	links := map[string]string{}
	for _, s := range c.Servers {
		link := cluster.NewLink(b, cluster.Address(cluster.IP(6)), s.Address)
		link.Delay(30 * time.Millisecond)
		links[s.Address] = link.Address
	}
	measure("on a link of 30 ms", 8, links, nil)
}

// timeWrites has the contenders take turns in a random order, so that all see the same noise.
func timeWrites(b *bench, where string, rounds int, namespace string, targets limits, configs map[string]*rest.Config) {
	names, clients := slices.Collect(maps.Keys(configs)), map[string]coreclient.ConfigMapInterface{}
	for name, config := range configs {
		clients[name] = coreclient.NewForConfigOrDie(config).ConfigMaps(namespace)
	}
	creates, patches := map[string][]time.Duration{}, map[string][]time.Duration{}
	for range rounds {
		rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
		for _, name := range names {
			for n := range 5 {
				start := time.Now()
				made, err := clients[name].Create(b.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "cost-"}}, metav1.CreateOptions{})
				created := time.Now()
				cluster.Must(b, err)
				_, err = clients[name].Patch(b.Context(), made.Name, types.MergePatchType, fmt.Appendf(nil, `{"data":{"n":"%d"}}`, n), metav1.PatchOptions{})
				cluster.Must(b, err)
				creates[name], patches[name] = append(creates[name], created.Sub(start)), append(patches[name], time.Since(created))
			}
		}
	}
	report := func(what string, times map[string][]time.Duration) {
		ratios := map[string]float64{}
		for name := range times {
			ratios[name] = median(times[name]).Seconds() / median(times[plain]).Seconds()
		}
		b.add(what+" p50 ÷ direct, "+where, ratios, targets)
	}
	report("create", creates)
	report("patch", patches)
	b.note("direct create p50 "+where+", ms", 1000*median(creates[plain]).Seconds())
	b.note("direct patch p50 "+where+", ms", 1000*median(patches[plain]).Seconds())
}

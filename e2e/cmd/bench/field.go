package main

import (
	"maps"
	"slices"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/peers"
	"github.com/apilb/apilb/e2e/traffic"
)

// The contenders.
const (
	plain        = "client-go"
	control      = "client-go again"
	guide        = "HAProxy, guide"
	tuned        = "HAProxy, tuned"
	nginx        = "nginx"
	envoyStatic  = "Envoy, static"
	envoySidecar = "Envoy sidecar"
	proxy        = "apilb proxy"
	reading      = "apilb proxy, reading"
	naive        = "naive"
	alone        = "clientlb, no xDS"
	balanced     = "clientlb"
	stock        = "stock"
	apilb        = "apilb"
)

var contenderOrder = []string{plain, control, guide, tuned, nginx, envoyStatic, envoySidecar, proxy, reading, naive, alone, balanced, stock, apilb}

// lineUp is the contenders that go through a fault together. All of them at
// once would saturate two cores, and the figures would measure only that.
type lineUp struct {
	group, prefix string
	names         []string
	// silence is how long a black hole or a hang lasts. Some peers take 45 s to notice.
	silence time.Duration
}

var lineUps = []lineUp{
	{"peers", "", []string{plain, guide, tuned, nginx, envoyStatic, balanced}, time.Minute},
	{"sidecars", "sidecar-", []string{tuned, envoySidecar, proxy, reading, alone}, 15 * time.Second},
}

// field is a line-up on one cluster.
type field struct {
	*bench
	lineUp
	c       *cluster.Cluster
	x       *cluster.XDS
	run     *traffic.Run
	configs map[string]func(n int) *rest.Config
	history traffic.History
	// from and to bound the fault.
	from, to time.Time
}

func newField(b *bench, l lineUp) *field {
	c := b.cluster()
	return &field{bench: b, lineUp: l, c: c, x: c.XDS(b), run: traffic.Start(b, c), configs: map[string]func(int) *rest.Config{}}
}

// contender starts a balancer, and returns the config of its nth client. Those that go by ID
// get the same number of clients on each server, as the peers do, so none escapes a fault by luck.
func (f *field) contender(name string) func(n int) *rest.Config {
	c := f.c
	// Each prefers the next server when its own fails, so that a scenario knows where clients go.
	id := func(n int, advertised bool) string { return c.IDFor(n, advertised, c.Servers[n%3], c.Servers[(n+1)%3]) }
	through := func(addresses ...string) func(int) *rest.Config {
		return func(n int) *rest.Config { return c.Config(addresses[n%len(addresses)]) }
	}
	sidecars := func(start func(cluster.T, ...string) *cluster.Sidecar) func(int) *rest.Config {
		var addresses []string
		for n := range 3 {
			addresses = append(addresses, start(f, "--xds-server", f.x.Address, "--id", id(n, true), "--certificate-authority", c.CAFile).Address)
		}
		return through(addresses...)
	}
	options := clientlb.Options{Servers: c.URLs(), AllowStaleReads: name == naive}
	switch name {
	case plain:
		return through(c.Servers[0].Address)
	case guide:
		return through(peers.HAProxyGuide(f, c))
	case tuned:
		return through(peers.HAProxyTuned(f, c))
	case nginx:
		return through(peers.Nginx(f, c))
	case envoyStatic:
		return through(peers.EnvoyStatic(f, c))
	case envoySidecar:
		return sidecars(cluster.Envoy)
	case proxy:
		return sidecars(cluster.Proxy)
	case reading:
		var proxies []*cluster.Reading
		for n := range 3 {
			proxies = append(proxies, c.ReadingProxy(f, "--xds-server", f.x.Address, "--id", id(n, true)))
		}
		return func(n int) *rest.Config { return proxies[n%len(proxies)].Config() }
	case balanced:
		options = clientlb.Options{Bootstrap: f.x.Bootstrap}
	}
	return func(n int) *rest.Config {
		options.ID = id(n, name == balanced)
		return cluster.Balance(f, c.Config(c.Servers[0].Address), options).Config()
	}
}

// start adds clients for each contender, and lets them settle.
func (f *field) start(clients int, mix traffic.Mix) {
	for _, name := range f.names {
		if f.configs[name] == nil {
			f.configs[name] = f.contender(name)
		}
	}
	for n := range clients {
		for _, name := range f.names {
			f.run.Add(name, f.configs[name](n), mix)
		}
	}
	f.run.Await()
	cluster.Sleep(f, 3*time.Second)
}

// suffer runs a fault on the first server, which is the one that plain client-go uses.
func (f *field) suffer(fault cluster.Fault, lasts time.Duration) {
	// Without this, every run would start its fault at the same point between two stamps.
	cluster.Sleep(f, time.Duration(time.Now().UnixNano()%int64(time.Second)))
	f.from = time.Now()
	heal := fault.Inject(f, f.c.Servers[0])
	cluster.Sleep(f, lasts)
	f.to = time.Now()
	heal()
	f.history = f.run.Finish()
}

type measurement func(traffic.Summary) float64

func failedReads(s traffic.Summary) float64  { return float64(s.FailedReads) }
func failedWrites(s traffic.Summary) float64 { return float64(s.FailedWrites) }
func slowest(s traffic.Summary) float64      { return s.Slowest.Seconds() }
func age(s traffic.Summary) float64          { return s.Age.Seconds() }

func (f *field) values(of measurement) map[string]float64 {
	values := map[string]float64{}
	for _, name := range f.names {
		values[name] = of(f.history.Between(name, f.from, f.to))
	}
	return values
}

// score adds a figure, with those of the targets whose contender takes part. The reading proxy has clientlb's, unless it has its own.
func (f *field) score(name string, values map[string]float64, targets limits) {
	if _, own := targets[reading]; !own {
		if limit, set := targets[balanced]; set {
			targets[reading] = limit
		}
	}
	maps.DeleteFunc(targets, func(contender string, _ float64) bool { return !slices.Contains(f.names, contender) })
	f.add(name, values, targets)
}

// count adds a figure whose target for clientlb is absolute.
func (f *field) count(name string, of measurement, limit float64) {
	f.score(name, f.values(of), limits{balanced: limit})
}

// time adds a figure whose target for clientlb grows if the tuned HAProxy was
// slower in this run than on the reference machine. It does not shrink, since a
// lucky HAProxy would take it below the time between two stamps.
func (f *field) time(name string, of measurement, target, reference float64, others limits) {
	values := f.values(of)
	targets := limits{balanced: max(target, values[tuned]*target/reference)}
	maps.Copy(targets, others)
	f.score(name, values, targets)
}

// promises adds what must hold in every fault.
func (f *field) promises() {
	f.count("relists", func(s traffic.Summary) float64 { return float64(s.Relists) }, 0)
	f.count("writes applied twice", func(s traffic.Summary) float64 { return float64(s.Twice) }, 0)
	f.keeps()
}

// keeps checks the record of the line-up's clientlb.
func (f *field) keeps() {
	for _, name := range f.names {
		if name == balanced || name == alone || name == reading {
			f.history.Keeps(f, name)
		}
	}
}

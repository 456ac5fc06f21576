package main

import (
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
	naive        = "naive"
	alone        = "clientlb, no xDS"
	balanced     = "clientlb"
	stock        = "stock"
	apilb        = "apilb"
)

var contenderOrder = []string{plain, control, guide, tuned, nginx, envoyStatic, envoySidecar, proxy, naive, alone, balanced, stock, apilb}

// field is all the contenders, on one cluster.
type field struct {
	*bench
	c       *cluster.Cluster
	x       *cluster.XDS
	run     *traffic.Run
	names   []string
	configs map[string]func(n int) *rest.Config
	history traffic.History
	// from and to bound the fault.
	from, to time.Time
}

// newField starts the balancers. Those that go by ID get the same number of
// clients on each server, as the peers do, so none escapes a fault by luck.
func newField(b *bench) *field {
	c := b.cluster()
	f := &field{bench: b, c: c, x: c.XDS(b), run: traffic.Start(b, c), configs: map[string]func(int) *rest.Config{}}
	for name, address := range map[string]string{
		plain: c.Servers[0].Address, guide: peers.HAProxyGuide(b, c), tuned: peers.HAProxyTuned(b, c),
		nginx: peers.Nginx(b, c), envoyStatic: peers.EnvoyStatic(b, c),
	} {
		f.configs[name] = func(int) *rest.Config { return c.Config(address) }
	}
	// Each prefers the next server when its own fails, so that a scenario knows where clients go.
	id := func(n int, advertised bool) string { return c.IDFor(n, advertised, c.Servers[n%3], c.Servers[(n+1)%3]) }
	for name, start := range map[string]func(cluster.T, ...string) *cluster.Sidecar{envoySidecar: cluster.Envoy, proxy: cluster.Proxy} {
		var sidecars []*cluster.Sidecar
		for n := range 3 {
			sidecars = append(sidecars, start(b, "--xds-server", f.x.Address, "--id", id(n, true), "--certificate-authority", c.CAFile))
		}
		f.configs[name] = func(n int) *rest.Config { return c.Config(sidecars[n%3].Address) }
	}
	for name, options := range map[string]clientlb.Options{
		balanced: {Bootstrap: f.x.Bootstrap}, alone: {Servers: c.URLs()}, naive: {Servers: c.URLs(), AllowStaleReads: true},
	} {
		f.configs[name] = func(n int) *rest.Config {
			options.ID = id(n, name == balanced)
			return cluster.Balance(b, c.Config(c.Servers[0].Address), options).Config()
		}
	}
	f.names = []string{plain, guide, tuned, nginx, envoyStatic, envoySidecar, proxy, alone, balanced}
	return f
}

// start adds clients for each contender, and lets them settle.
func (f *field) start(clients int, mix traffic.Mix) {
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

// count adds a figure whose target for clientlb is absolute.
func (f *field) count(name string, of measurement, limit float64) {
	f.add(name, f.values(of), limits{balanced: limit})
}

// time adds a figure whose target for clientlb grows if the tuned HAProxy was
// slower in this run than on the reference machine. It does not shrink, since a
// lucky HAProxy would take it below the time between two stamps.
func (f *field) time(name string, of measurement, target, reference float64) limits {
	values := f.values(of)
	targets := limits{balanced: max(target, values[tuned]*target/reference)}
	f.add(name, values, targets)
	return targets
}

// promises adds what must hold in every fault.
func (f *field) promises() {
	f.count("relists", func(s traffic.Summary) float64 { return float64(s.Relists) }, 0)
	f.count("writes applied twice", func(s traffic.Summary) float64 { return float64(s.Twice) }, 0)
	f.history.Keeps(f, balanced, alone)
}

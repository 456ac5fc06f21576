package main

import (
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

const busy, watching = "busy", "watching"

func soloScenarios() []scenario {
	return []scenario{
		{"machine-lost", "solo", machineLost},
		{"client-cut-off", "solo", clientCutOff},
		{"no-control-plane", "solo", noControlPlane},
		{"two-die", "solo", twoDie},
		{"all-down", "solo", allDown},
		{"all-slow", "solo", allSlow},
		{"all-429", "solo", all429},
		{"flap", "solo", flap},
		{"replaced", "solo", replaced},
	}
}

// onFirst starts three busy clients and three that only watch, all on the first server.
func onFirst(b *bench, c *cluster.Cluster, config *rest.Config, options clientlb.Options) *traffic.Run {
	run := traffic.Start(b, c)
	for n := range 6 {
		options.ID = c.IDFor(n, true, c.Servers[0])
		if lb := cluster.Balance(b, config, options); n%2 == 0 {
			run.Add(busy, lb.Config(), traffic.Steady)
		} else {
			run.Add(watching, lb.Config(), traffic.WatchOnly)
		}
	}
	run.Await()
	cluster.Sleep(b, 2*time.Second)
	return run
}

func (b *bench) conclude(run *traffic.Run, maxAge float64) {
	h := run.Finish()
	b.solo(readsFailed, failedReads(h.Judge(busy)), 0)
	if worst := max(age(h.Judge(busy)), age(h.Judge(watching))); maxAge > 0 {
		b.solo(informerAge, worst, maxAge)
	} else {
		b.note(informerAge, worst)
	}
	h.Keeps(b, busy, watching)
}

// machineLost gives the clients only the xds-server that dies with their apiserver.
func machineLost(b *bench) {
	c := b.cluster()
	x := c.LaunchXDS(b, c.Servers[0].IP, c.Namespace(b))
	x.AwaitHealthy(b, c.Servers...)
	run := onFirst(b, c, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap})
	heal := cluster.BlackHole.Inject(b, c.Servers[0])
	cluster.Sleep(b, 4*time.Second)
	heal()
	b.conclude(run, 2)
}

func clientCutOff(b *bench) {
	c := b.cluster()
	config := c.Config(c.Servers[0].Address)
	config.Dial = (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(cluster.IP(5))}}).DialContext
	run := onFirst(b, c, config, clientlb.Options{Bootstrap: c.XDS(b).Bootstrap})
	cluster.Partition(b, cluster.IP(5), c.Servers[0].IP)
	cluster.Sleep(b, 9*time.Second)
	b.conclude(run, 8)
}

func noControlPlane(b *bench) {
	c := b.cluster()
	x := c.XDS(b)
	run := onFirst(b, c, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap})
	x.Kill()
	heal := cluster.Hang.Inject(b, c.Servers[0])
	cluster.Sleep(b, 9*time.Second)
	heal()
	b.conclude(run, 8)
}

func twoDie(b *bench) {
	c := b.cluster()
	run := onFirst(b, c, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: c.XDS(b).Bootstrap})
	c.Servers[0].Kill()
	c.Servers[1].Kill()
	cluster.Sleep(b, 3*time.Second)
	b.conclude(run, 0)
}

func allDown(b *bench) {
	c := b.cluster()
	outlastAll(b, c, onFirst(b, c, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: c.XDS(b).Bootstrap}))
}

// outlastAll kills all the servers, and starts one again.
func outlastAll(b *bench, c *cluster.Cluster, run *traffic.Run) {
	for _, s := range c.Servers {
		s.Kill()
	}
	down := time.Now()
	cluster.Sleep(b, 4*time.Second)
	starting := time.Now()
	c.Servers[0].Start(b)
	c.Servers[0].AwaitReady(b)
	ready := time.Now()
	cluster.Sleep(b, 2*time.Second)
	h := run.Finish()
	b.solo("slowest error, s", slowest(h.Between(busy, down, starting)), 1.5)
	var recovery time.Duration
	for _, record := range h.Records {
		first := slices.IndexFunc(record.Ops, func(op traffic.Op) bool { return op.Err == "" && op.End.After(ready) })
		for i, op := range record.Ops {
			if i == first || op.Err != "" {
				recovery = max(recovery, op.End.Sub(ready))
			}
		}
	}
	b.solo("working again after ready, s", recovery.Seconds(), 1)
}

func allSlow(b *bench) {
	c := b.cluster()
	lb := cluster.Balance(b, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: c.XDS(b).Bootstrap})
	run := traffic.Start(b, c)
	run.Add(busy, lb.Config(), traffic.Steady)
	run.Await()
	sent := func() (total int64) {
		for _, s := range lb.Status().Servers {
			total += s.Requests + s.Pings
		}
		return total
	}
	for _, s := range c.Servers {
		defer s.EtcdLink.Delay(300 * time.Millisecond)()
	}
	from, before := time.Now(), sent()
	cluster.Sleep(b, 20*time.Second)
	to, after := time.Now(), sent()
	// Plain client-go sends each of these once.
	s := run.Finish().Between(busy, from, to)
	b.solo("requests ÷ plain client-go's", float64(after-before)/float64(s.Reads+s.Writes), 1.1)
}

// all429 uses stand-ins, since an apiserver cannot be made to refuse everything. They count pings too.
func all429(b *bench) {
	c := b.cluster()
	var asked counter
	var received atomic.Int64
	var urls []string
	for range 3 {
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if received.Add(1); r.URL.Path != "/readyz" {
				w.Header().Set("Retry-After", "1")
				w.WriteHeader(http.StatusTooManyRequests)
			}
		}))
		server.EnableHTTP2, server.TLS = true, c.CA.Config(c.CA.Issue("stand-in", cluster.SharedName))
		server.StartTLS()
		b.Cleanup(server.Close)
		urls = append(urls, server.URL)
	}
	config := cluster.Balance(b, c.Config(urls[0][len("https://"):]), clientlb.Options{Servers: urls}).Config()
	config.Wrap(asked.wrap)
	traffic.Start(b, c).Add(balanced, config, traffic.Steady)
	cluster.Sleep(b, 10*time.Second)
	b.solo("requests ÷ plain client-go's", float64(received.Load())/float64(asked.Load()), 1.1)
}

// counter counts what client-go hands to the balancer, with its own retries. Alone, it would send just those.
type counter struct{ atomic.Int64 }

type counted struct {
	http.RoundTripper
	count *counter
}

func (c *counter) wrap(next http.RoundTripper) http.RoundTripper { return counted{next, c} }

func (c counted) RoundTrip(req *http.Request) (*http.Response, error) {
	c.count.Add(1)
	return c.RoundTripper.RoundTrip(req)
}

func flap(b *bench) {
	c := b.cluster()
	run := onFirst(b, c, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: c.XDS(b).Bootstrap})
	var half time.Time
	for i := range 4 {
		if i == 2 {
			half = time.Now()
		}
		resume := c.Servers[0].Hang()
		cluster.Sleep(b, 2*time.Second)
		resume()
		cluster.Sleep(b, 2*time.Second)
	}
	b.solo("requests to it after its second fall", float64(run.Peek().Between(busy, half, time.Now()).Served[c.Servers[0].Name]), 0)
	b.conclude(run, 0)
}

func replaced(b *bench) {
	c := b.cluster()
	config, old := c.Config(c.Servers[0].Address), c.Servers
	x := c.XDS(b)
	options := clientlb.Options{Bootstrap: x.Bootstrap, StateFile: cluster.Dir(b) + "/state.json"}
	run := onFirst(b, c, config, options)
	for _, s := range old {
		c.Join(b)
		x.AwaitHealthy(b, c.Servers...)
		c.Retire(b, s)
	}
	// The client restarts with the address of a server that is gone, and with no control plane.
	x.Kill()
	run.Add(busy, cluster.Balance(b, config, options).Config(), traffic.Steady)
	run.Await()
	b.conclude(run, 0)
}

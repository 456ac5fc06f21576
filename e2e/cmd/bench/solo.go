package main

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

const busy, watching = "busy", "watching"

func soloScenarios() []scenario {
	all := []scenario{{"all-slow", "solo", allSlow}}
	for _, group := range []struct {
		name, prefix string
		via          way
	}{{"solo", "", viaClientlb}, {"reading", "reading-", viaReadingProxy}} {
		add := func(name string, run func(*bench, way)) {
			all = append(all, scenario{group.prefix + name, group.name, func(b *bench) { run(b, group.via) }})
		}
		add("machine-lost", machineLost)
		add("client-cut-off", clientCutOff)
		add("no-control-plane", noControlPlane)
		add("two-die", twoDie)
		add("all-down", allDown)
		add("all-429", all429)
		add("all-break-off", allBreakOff)
		add("flap", flap)
		add("replaced", replaced)
	}
	return all
}

// spec describes one balanced client. Only x or servers need be set.
type spec struct {
	x             *cluster.XDS
	servers       []string
	id, stateFile string
	addressMap    map[string]string
	// first is the kubeconfig's own server, if it is not the cluster's first.
	first string
}

// way returns a client's config.
type way func(*bench, *cluster.Cluster, spec) *rest.Config

func viaClientlb(b *bench, c *cluster.Cluster, s spec) *rest.Config {
	options := clientlb.Options{ID: s.id, Servers: s.servers, StateFile: s.stateFile, AddressMap: s.addressMap}
	if s.x != nil {
		options.Bootstrap = s.x.Bootstrap
	}
	return cluster.Balance(b, c.Config(cmp.Or(s.first, c.Servers[0].Address)), options).Config()
}

// onFirst starts three busy clients and three that only watch, all on the first server.
func onFirst(b *bench, c *cluster.Cluster, via way, s spec) *traffic.Run {
	run := traffic.Start(b, c)
	for n := range 6 {
		s.id = c.IDFor(n, true, c.Servers[0])
		if config := via(b, c, s); n%2 == 0 {
			run.Add(busy, config, traffic.Steady)
		} else {
			run.Add(watching, config, traffic.WatchOnly)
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
	h.Keeps(b, busy)
	h.Allowing(max(traffic.MaxWait, time.Duration(maxAge*float64(time.Second)))).Keeps(b, watching)
}

// machineLost gives the clients only the xds-server that dies with their apiserver.
func machineLost(b *bench, via way) {
	c := b.cluster()
	x := c.LaunchXDS(b, c.Servers[0].IP, c.Namespace(b))
	x.AwaitHealthy(b, c.Servers...)
	run := onFirst(b, c, via, spec{x: x})
	heal := cluster.BlackHole.Inject(b, c.Servers[0])
	cluster.Sleep(b, 4*time.Second)
	heal()
	b.conclude(run, 2)
}

func clientCutOff(b *bench, via way) {
	c := b.cluster()
	// The clients alone reach the first server by this link.
	link := cluster.NewLink(b, cluster.Address(cluster.IP(5)), c.Servers[0].Address)
	run := onFirst(b, c, via, spec{x: c.XDS(b), first: link.Address, addressMap: map[string]string{c.Servers[0].Address: link.Address}})
	cluster.Partition(b, cluster.IP(5), "127.0.0.1")
	cluster.Sleep(b, 9*time.Second)
	b.conclude(run, 8)
}

func noControlPlane(b *bench, via way) {
	c := b.cluster()
	x := c.XDS(b)
	run := onFirst(b, c, via, spec{x: x})
	x.Kill()
	heal := cluster.Hang.Inject(b, c.Servers[0])
	cluster.Sleep(b, 9*time.Second)
	heal()
	b.conclude(run, 8)
}

func twoDie(b *bench, via way) {
	c := b.cluster()
	run := onFirst(b, c, via, spec{x: c.XDS(b)})
	c.Servers[0].Kill()
	c.Servers[1].Kill()
	cluster.Sleep(b, 3*time.Second)
	b.conclude(run, 0)
}

func allDown(b *bench, via way) {
	c := b.cluster()
	run := onFirst(b, c, via, spec{x: c.XDS(b)})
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

// all429 uses stand-ins, since an apiserver cannot be made to refuse everything.
func all429(b *bench, via way) {
	standIns(b, via, func(w http.ResponseWriter) {
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
	})
}

// standIns counts the requests, pings too, that reach three servers which all give one answer.
func standIns(b *bench, via way, answer func(http.ResponseWriter)) {
	c := b.cluster()
	var asked counter
	servers := startStandIns(b, c, answer)
	config := servers.balanced(b, c, via)
	config.Wrap(asked.wrap)
	traffic.Start(b, c).Add(balanced, config, traffic.Steady)
	cluster.Sleep(b, 10*time.Second)
	b.solo("requests ÷ plain client-go's", float64(servers.received.Load())/float64(asked.Load()), 1.1)
}

// allBreakOff has stand-ins reset each response after its start. client-go may repeat
// such a call by itself, so a plain client makes the same calls to stand-ins of its own.
func allBreakOff(b *bench, via way) {
	c := b.cluster()
	for _, kind := range []struct {
		name, start string
		call        func(context.Context, coreclient.ConfigMapInterface) error
	}{
		{"short reads", `{"kind":"ConfigMap","apiVersion":"v1","metadata":{"name":"a","resourceVersion":"7"},`, func(ctx context.Context, client coreclient.ConfigMapInterface) error {
			_, err := client.Get(ctx, "a", metav1.GetOptions{})
			return err
		}},
		// A balancer holds back the first 256 KiB of a response, and streams the rest.
		{"long lists", `{"kind":"ConfigMapList","apiVersion":"v1","metadata":{"resourceVersion":"7"},"items":[{"data":{"x":"` + strings.Repeat("x", 300<<10), func(ctx context.Context, client coreclient.ConfigMapInterface) error {
			_, err := client.List(ctx, metav1.ListOptions{})
			return err
		}},
	} {
		breakOff := func(w http.ResponseWriter) {
			w.Header().Set("Content-Type", "application/json")
			_, _ = io.WriteString(w, kind.start)
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		}
		ours, theirs := startStandIns(b, c, breakOff), startStandIns(b, c, breakOff)
		clients := []coreclient.ConfigMapInterface{
			coreclient.NewForConfigOrDie(ours.balanced(b, c, via)).ConfigMaps("default"),
			coreclient.NewForConfigOrDie(c.Config(theirs.first())).ConfigMaps("default"),
		}
		// They are enough that a balancer's first burst of repeats weighs little.
		const calls = 500
		var calling sync.WaitGroup
		for range calls {
			for _, client := range clients {
				calling.Go(func() {
					ctx, cancel := context.WithTimeout(b.Context(), traffic.Timeout)
					defer cancel()
					if kind.call(ctx, client) == nil {
						b.Errorf("one of the %s succeeded, though its response broke off", kind.name)
					}
				})
			}
			cluster.Sleep(b, 20*time.Millisecond)
		}
		calling.Wait()
		got, plainGot := ours.received.Load(), theirs.received.Load()
		cluster.Must(b, cluster.Expect(min(got, plainGot) >= calls, "of %d %s, the stand-ins got %d and %d", calls, kind.name, got, plainGot))
		b.solo(kind.name+": requests ÷ plain client-go's", float64(got)/float64(plainGot), 1.1)
	}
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

func flap(b *bench, via way) {
	c := b.cluster()
	run := onFirst(b, c, via, spec{x: c.XDS(b)})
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

func replaced(b *bench, via way) {
	c := b.cluster()
	x, old := c.XDS(b), c.Servers
	client := spec{x: x, first: old[0].Address, stateFile: cluster.Dir(b) + "/state.json", id: busy}
	run := onFirst(b, c, via, client)
	for _, s := range old {
		c.Join(b)
		x.AwaitHealthy(b, c.Servers...)
		c.Retire(b, s)
	}
	// The client restarts with the address of a server that is gone, and with no control plane.
	x.Kill()
	run.Add(busy, via(b, c, client), traffic.Steady)
	run.Await()
	b.conclude(run, 0)
}

package main

import (
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/halfworking"
)

// halfClients is how many each contender has. A third of them prefer the server that fails.
const halfClients = 12

func halfWorkingScenarios() []scenario {
	const group = "half-working"
	return []scenario{
		{"one-half-works", group, oneHalfWorks},
		{"webhook-down-for-all", group, webhookDownForAll},
		{"stuck-cache", group, stuckCache},
		{"comparison-cost", group, comparisonCost},
	}
}

var halfContenders = []halfworking.Contender{
	halfworking.Plain, halfworking.HAProxy, halfworking.Envoy, halfworking.PassedThrough, halfworking.Reading, halfworking.ClientLB,
}

func byContender(contenders []halfworking.Contender, of func(halfworking.Contender) float64) map[string]float64 {
	values := map[string]float64{}
	for _, contender := range contenders {
		values[string(contender)] = of(contender)
	}
	return values
}

func oneHalfWorks(b *bench) {
	servers := cluster.StartWithDependencies(b, 3)
	for _, c := range []halfworking.Case{
		halfworking.Webhook, halfworking.Logs, halfworking.Exec, halfworking.AggregatedAPI, halfworking.Key, halfworking.Certificate, halfworking.Credentials,
	} {
		part := &bench{name: b.name + ": " + c.Name}
		if !cluster.Run(b.Context(), func(t cluster.T) { part.T = t; halfWorks(part, servers, c) }) {
			b.Errorf("%s did not finish cleanly", part.name)
		}
		b.figures = append(b.figures, part.figures...)
	}
}

func halfWorks(b *bench, servers *cluster.Cluster, c halfworking.Case) {
	const lasts = 15 * time.Second
	every := 400 * time.Millisecond
	if c.Name == halfworking.Exec.Name {
		// Each exec costs several TLS handshakes.
		every = time.Second
	}
	f := halfworking.NewField(b, servers, halfworking.Spread(servers), c.Prepare(b, servers))
	if c.NewConnectionsOnly {
		// The clients come later, to sidecars that already run.
		for n := range servers.Servers {
			for _, contender := range []halfworking.Contender{halfworking.HAProxy, halfworking.Envoy, halfworking.PassedThrough} {
				f.Config(contender, n)
			}
		}
	} else {
		f.Start(halfClients, every, halfContenders...)
	}
	heal, since := c.Fault.Inject(b, servers.Servers[0]), time.Now()
	defer heal()
	if c.NewConnectionsOnly {
		f.StartLate(halfClients, every, halfContenders...)
	}
	cluster.Sleep(b, lasts)
	f.AwaitCalls(since, 10)
	f.Stop()

	figure := func(name string, of func(halfworking.Outcome) float64, targets limits) {
		b.add(name, byContender(halfContenders, func(c halfworking.Contender) float64 { return of(f.Outcome(c, since)) }), targets)
	}
	figure("stranded clients, of 12", func(o halfworking.Outcome) float64 { return float64(o.Stranded) }, limits{balanced: 0, reading: 0, envoySidecar: 0, proxy: 0})
	mayFail := limits{balanced: 1, reading: 1}
	if c.Revokes {
		mayFail = nil
	}
	figure("failed calls, %", func(o halfworking.Outcome) float64 { return 100 * float64(o.Failed) / float64(o.Calls) }, mayFail)
	figure("last failure, s into a fault of 15", func(o halfworking.Outcome) float64 { return o.LastFailure.Seconds() }, limits{envoySidecar: 5, proxy: 5})
	cluster.Must(b, cluster.Expect(f.Outcome(halfworking.Plain, since).Stranded > 0, "plain client-go got through, so the scenario proves nothing"))
	cluster.Must(b, cluster.Expect(f.Twice() == 0, "calls took effect twice"))
}

func webhookDownForAll(b *bench) {
	c := cluster.StartWithDependencies(b, 3)
	f := halfworking.NewField(b, c, halfworking.Spread(c), halfworking.Webhook.Prepare(b, c))
	f.Start(halfClients, 100*time.Millisecond, halfContenders...)
	heal, since := cluster.LoseWebhooks.InjectAll(b, c.Servers...), time.Now()
	defer heal()
	f.AwaitCalls(since, 300)
	f.Stop()
	b.add("requests a call", byContender(halfContenders, func(c halfworking.Contender) float64 { return f.RequestsPerCall(c, since) }), limits{balanced: 1.1, reading: 1.1})
}

func stuckCache(b *bench) {
	const lasts = 100 * time.Second
	c := b.cluster()
	quiet := halfworking.QuietWatchers(b, c, halfworking.Spread(c), halfClients, halfContenders...)
	busy := halfworking.BusyWatchers(b, c, halfworking.Spread(c), halfClients, halfContenders...)
	heal := halfworking.StuckCache.Inject(b, c.Servers[0])
	busy.Mark()
	quiet.Mark()
	cluster.Sleep(b, lasts)
	for _, kind := range []struct {
		name     string
		watchers *halfworking.Watchers
		target   float64
	}{{"busy", busy, 3}, {"quiet", quiet, 90}} {
		b.add("a "+kind.name+" watch delivers again, s into a fault of 100", byContender(halfContenders, func(c halfworking.Contender) float64 {
			_, waited := kind.watchers.Delivery(c)
			return waited.Seconds()
		}), limits{balanced: kind.target, reading: kind.target})
	}
	heal()
	busy.Await()
	busyHistory, quietHistory := busy.Finish(), quiet.Finish()
	b.add("relists, and events lost or repeated", byContender(halfContenders, func(c halfworking.Contender) float64 {
		one, other := busyHistory.Judge(string(c)), quietHistory.Judge(string(c))
		return float64(one.Relists + one.Missed + one.Repeated + other.Relists + other.Missed + other.Repeated)
	}), limits{balanced: 0, reading: 0})
}

// comparisonCost times the second watch with which a client checks a quiet one, beside an update, as every node makes of its Lease.
func comparisonCost(b *bench) {
	const n, atOnce = 3000, 500
	c := cluster.StartUnlinked(b, 1)
	s := c.Servers[0]
	configMaps := s.Admin.CoreV1().ConfigMaps(c.Namespace(b))
	object := cluster.Value(configMaps.Create(b.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "quiet"}}, metav1.CreateOptions{}))(b)
	measure := func(what string, atOnce int, request func(int) error) {
		before := s.CPU(b)
		inParallel(b, n, atOnce, request)
		b.note("an apiserver's processor time for "+what+", ms", (s.CPU(b)-before).Seconds()*1000/n)
	}
	measure("a comparison", atOnce, func(int) error {
		w, err := configMaps.Watch(b.Context(), metav1.ListOptions{
			FieldSelector: "metadata.name=quiet", ResourceVersion: object.ResourceVersion, AllowWatchBookmarks: true, TimeoutSeconds: new(int64(4)),
		})
		if err == nil {
			<-w.ResultChan()
			w.Stop()
		}
		return err
	})
	measure("an update", 1, func(i int) (err error) {
		object.Data = map[string]string{"n": strconv.Itoa(i)}
		object, err = configMaps.Update(b.Context(), object, metav1.UpdateOptions{})
		return err
	})
}

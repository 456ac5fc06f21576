package main

import (
	"context"
	"net"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

const (
	readsFailed   = "failed reads"
	writesFailed  = "failed writes"
	slowestRead   = "slowest read, s"
	informerAge   = "informer age, s"
	readP90       = "read p90, s"
	wentBackwards = "reads that went backwards"
)

func peerScenarios() []scenario {
	var all []scenario
	for _, l := range lineUps {
		add := func(name string, run func(*field)) {
			all = append(all, scenario{l.prefix + name, l.group, func(b *bench) { run(newField(b, l)) }})
		}
		add("kill", kill)
		add("black-hole", func(f *field) { silence(f, cluster.BlackHole, 1.50, 0.67) })
		add("hang", func(f *field) { silence(f, cluster.Hang, 1.68, 0.83) })
		add("lose-etcd", loseEtcd)
		add("slow-etcd", slowEtcd)
		add("time-travel", timeTravel)
		add("rolling-restart", rollingRestart)
		add("etcd-stall", etcdStall)
	}
	far := lineUp{"peers", "", []string{plain, tuned, alone, balanced}, 15 * time.Second}
	return append(all, scenario{"long-link", far.group, func(b *bench) { longLink(newField(b, far)) }})
}

func kill(f *field) {
	f.start(6, traffic.Steady)
	f.suffer(cluster.Kill, 15*time.Second)
	f.count(readsFailed, failedReads, 0)
	f.time(informerAge, age, 0.5, 1.16, nil)
	f.promises()
}

// silence takes the tuned HAProxy's slowest read and informer age on the reference machine.
func silence(f *field, fault cluster.Fault, referenceRead, referenceAge float64) {
	f.start(6, traffic.Steady)
	f.suffer(fault, f.silence)
	f.count(readsFailed, failedReads, 0)
	f.count(writesFailed, failedWrites, 2)
	f.time(slowestRead, slowest, 0.3, referenceRead, limits{envoySidecar: 1.2 * f.values(slowest)[tuned]})
	f.time(informerAge, age, 0.65, referenceAge, limits{envoySidecar: 3, proxy: f.values(age)[tuned]})
	f.promises()
}

func loseEtcd(f *field) {
	f.start(6, traffic.Steady)
	f.suffer(cluster.LoseEtcd, 30*time.Second)
	f.count(readsFailed, failedReads, 0)
	f.time(slowestRead, slowest, 0.3, 3.31, limits{envoySidecar: 1.2 * f.values(slowest)[tuned]})
	f.time(informerAge, age, 1, 2.49, limits{envoySidecar: 4, proxy: 4})
	f.promises()
}

func slowEtcd(f *field) {
	f.start(6, traffic.Steady)
	calm := time.Now()
	cluster.Sleep(f, 4*time.Second)
	f.suffer(cluster.SlowEtcd, 12*time.Second)
	twiceCalm := limits{}
	for _, name := range []string{balanced, reading, envoySidecar} {
		twiceCalm[name] = 2 * f.history.Between(name, calm, f.from).P90.Seconds()
	}
	f.score(readP90, f.values(func(s traffic.Summary) float64 { return s.P90.Seconds() }), twiceCalm)
	f.promises()
}

// etcdStall stops etcd four times. Nothing can be gained by moving, so plain client-go is the one to match.
func etcdStall(f *field) {
	f.start(6, traffic.Mix{ReadEvery: time.Second, WriteEvery: time.Second})
	f.from = time.Now()
	f.c.StallEtcd(f, 5*time.Second, slices.Repeat([]time.Duration{6 * time.Second}, 4)...)
	f.to, f.history = time.Now(), f.run.Finish()
	none := func() limits { return limits{balanced: 0, alone: 0, proxy: 0, envoySidecar: 0} }
	f.score(writesFailed, f.values(failedWrites), none())
	f.score("watches cut", f.values(func(s traffic.Summary) float64 { return float64(s.CutWatches) }), none())
	f.promises()
}

// longLink puts 30 ms and 0.2% loss between the clients and all that they dial, and then hangs a server.
func longLink(f *field) {
	const rtt = 30 * time.Millisecond
	links := map[string]*cluster.Link{}
	var mu sync.Mutex
	cluster.LosePackets(f, cluster.IP(6), 2)
	for _, name := range f.names {
		near := f.contender(name)
		f.configs[name] = func(n int) *rest.Config {
			config := near(n)
			config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
				mu.Lock()
				if links[address] == nil {
					links[address] = cluster.NewLink(f, cluster.Address(cluster.IP(6)), address)
					links[address].Delay(rtt)
				}
				link := links[address]
				mu.Unlock()
				// A link delays only what follows TCP's own handshake.
				time.Sleep(rtt)
				return (&net.Dialer{}).DialContext(ctx, network, link.Address)
			}
			return config
		}
	}
	f.start(6, traffic.Steady)
	// By then each client has a connection to each server.
	cluster.Sleep(f, time.Minute)
	f.suffer(cluster.Hang, f.silence)
	f.count(readsFailed, failedReads, 0)
	f.score(slowestRead, f.values(slowest), limits{balanced: (150*time.Millisecond + 4*rtt).Seconds()})
	f.score(informerAge, f.values(age), limits{balanced: (700*time.Millisecond + 6*rtt).Seconds()})
	f.promises()
}

// timeTravel lets the second server's cache fall behind, and kills the first,
// whose clients go there. The naive balancer shows that the scenario bites.
func timeTravel(f *field) {
	f.names = append(slices.Clip(f.names), naive)
	f.start(9, traffic.Cached)
	defer f.c.Servers[1].EtcdLink.Delay(900 * time.Millisecond)()
	cluster.Sleep(f, 3*time.Second)
	f.suffer(cluster.Kill, 5*time.Second)
	backwards := f.values(func(s traffic.Summary) float64 { return float64(s.Backwards) })
	f.score(wentBackwards, backwards, limits{balanced: 0, alone: 0})
	f.keeps()
	if backwards[naive] == 0 {
		f.Errorf("the naive balancer never went backwards, so the scenario proves nothing")
	}
}

func rollingRestart(f *field) {
	// The rate is lowered, and most clients keep no informer, so that starting an apiserver still finds room on two cores.
	f.start(6, traffic.Mix{ReadEvery: time.Second})
	f.start(18, traffic.Mix{ReadEvery: time.Second, NoInformer: true})
	f.from = time.Now()
	roll(f, f.c)
	f.to = time.Now()
	f.history = f.run.Finish()
	f.count(readsFailed, failedReads, 0)
	f.time(informerAge, age, 0.65, 2.85, nil)
	f.promises()
}

// roll restarts each server in turn, and waits a little after each is ready.
func roll(t cluster.T, c *cluster.Cluster) {
	for _, s := range c.Servers {
		cluster.Stop.Inject(t, s)()
		cluster.Sleep(t, 3*time.Second)
	}
}

package main

import (
	"slices"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

const (
	readsFailed  = "failed reads"
	writesFailed = "failed writes"
	slowestRead  = "slowest read, s"
	informerAge  = "informer age, s"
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
	}
	return all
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
	f.time(slowestRead, slowest, 0.3, referenceRead, nil)
	f.time(informerAge, age, 0.65, referenceAge, limits{envoySidecar: 3, proxy: f.values(age)[tuned]})
	f.promises()
}

func loseEtcd(f *field) {
	f.start(6, traffic.Steady)
	f.suffer(cluster.LoseEtcd, 30*time.Second)
	f.count(readsFailed, failedReads, 0)
	f.time(slowestRead, slowest, 0.3, 3.31, nil)
	f.time(informerAge, age, 1, 2.49, limits{envoySidecar: 4, proxy: 4})
	f.promises()
}

func slowEtcd(f *field) {
	f.start(6, traffic.Steady)
	calm := time.Now()
	cluster.Sleep(f, 4*time.Second)
	f.suffer(cluster.SlowEtcd, 12*time.Second)
	f.score("read p90, s", f.values(func(s traffic.Summary) float64 { return s.P90.Seconds() }),
		limits{balanced: 2 * f.history.Between(balanced, calm, f.from).P90.Seconds()})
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
	f.score("reads that went backwards", backwards, limits{balanced: 0, alone: 0})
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

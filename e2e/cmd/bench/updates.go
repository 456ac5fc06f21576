package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

func updateScenarios() []scenario {
	// A leader gives up after ten seconds without a renewal.
	l := lineUp{"updates", "updates-", []string{plain, tuned, alone, balanced}, 15 * time.Second}
	var all []scenario
	for _, fault := range []cluster.Fault{cluster.Kill, cluster.BlackHole, cluster.Hang, cluster.LoseEtcd} {
		all = append(all, scenario{l.prefix + fault.Name, l.group, func(b *bench) { updates(newField(b, l), fault) }})
	}
	return all
}

// updates has clients that do nothing but conditional writes, and a manager that leads.
func updates(f *field, fault cluster.Fault) {
	f.start(3, traffic.Mix{UpdateEvery: 200 * time.Millisecond, NoInformer: true})
	var stops []func() bool
	for n, name := range f.names {
		stops = append(stops, lead(f, f.configs[name](3), fmt.Sprint("leader-", n)))
	}
	f.suffer(fault, f.silence)
	lost := map[string]float64{}
	for n, name := range f.names {
		lost[name] = 0
		if !stops[n]() {
			lost[name] = 1
		}
	}
	kinds := func(s traffic.Summary) (a, b traffic.Tally) {
		return s.Kinds[traffic.Renewal], s.Kinds[traffic.StatusUpdate]
	}
	f.count("failed updates", func(s traffic.Summary) float64 { a, b := kinds(s); return float64(a.Failed + b.Failed) }, 0)
	f.count("slowest update, s", func(s traffic.Summary) float64 { a, b := kinds(s); return max(a.Slowest, b.Slowest).Seconds() }, 1)
	f.score("leaders lost", lost, limits{balanced: 0})
	f.keeps()
}

// lead runs a manager with the default leader election until it leads. stop reports whether it still did.
func lead(f *field, config *rest.Config, lease string) (stop func() bool) {
	m, err := manager.New(config, manager.Options{
		LeaderElection: true, LeaderElectionID: lease, LeaderElectionNamespace: f.run.Namespace,
		Metrics: metricsserver.Options{BindAddress: "0"},
	})
	cluster.Must(f, err)
	ctx, cancel := context.WithCancel(f.Context())
	ended := make(chan error, 1)
	go func() { ended <- m.Start(ctx) }()
	stop = sync.OnceValue(func() bool {
		cancel()
		return <-ended == nil
	})
	f.Cleanup(func() { stop() })
	select {
	case <-m.Elected():
	case <-time.After(cluster.Patience):
		f.Fatalf("%s was not elected", lease)
	}
	return stop
}

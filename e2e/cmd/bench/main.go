// Command bench puts apilb and its peers through the same faults in the same
// run, and prints what each suffered. docs/benchmarks.md gives the method.
package main

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/sandbox"
)

type scenario struct {
	name, group string
	run         func(*bench)
}

// bench is one scenario's run.
type bench struct {
	cluster.T
	shared  *shared
	name    string
	figures []figure
}

// shared is the cluster that scenarios take turns on.
type shared struct {
	t       cluster.T
	cluster *cluster.Cluster
	// watchContenders take part in the group watches.
	watchContenders []string
}

// cluster returns three healthy apiservers.
func (b *bench) cluster() *cluster.Cluster {
	if b.shared.cluster == nil {
		b.shared.cluster = cluster.Start(b.shared.t, 3)
	}
	b.shared.cluster.Heal(b)
	return b.shared.cluster
}

func scenarios() []scenario {
	return slices.Concat(peerScenarios(), updateScenarios(), soloScenarios(), costScenarios(), readingScenarios(), runScenarios(), affinityScenarios(), watchScenarios(), writeScenarios(), calmScenarios(), halfWorkingScenarios(), []scenario{
		{"scale", "scale", scale}, {"write-back", "scale", writeBack}, {"etcd", "etcd", etcdHang}, {"mid-upgrade", "versions", midUpgrade}, {"soak", "soak", soak},
	})
}

func main() {
	only := flag.String("only", "", `comma-separated scenarios or groups to run; "list" names them. The default is the groups peers, sidecars, updates, solo and cost.`)
	runs := flag.Int("runs", 1, "how often to run each; the worst figure is shown")
	save := flag.String("save", "", "file to add the figures to")
	report := flag.String("report", "", "run nothing: print the worst figures in this file")
	plots := flag.String("plots", "", "with -report, a folder to draw the plots in")
	through := flag.String("through", "", `in the group watches, run only "clientlb" or "reading"`)
	role := flag.String("role", "", "used by scenarios, to start a process of their own")
	flag.Parse()
	klog.SetLogger(logr.Discard())
	ctrllog.SetLogger(logr.Discard())
	cluster.Main(func(t cluster.T) {
		switch {
		case *role == watchClientRole:
			watchClient(t, flag.Arg(0))
		case *role != "":
			scaleServer(t, *role, flag.Arg(0))
		case *report != "":
			figures := load(t, *report)
			printFigures(figures)
			if *plots != "" {
				draw(t, figures, *plots)
			}
		case *only == "list":
			for _, s := range scenarios() {
				fmt.Printf("%-10s %s\n", s.group, s.name)
			}
		default:
			measure(t, &shared{t: t, watchContenders: watchContenders(t, *through)}, choose(t, *only), *runs, *save)
		}
	})
}

func choose(t cluster.T, only string) []scenario {
	if only == "" {
		only = "peers,sidecars,updates,solo,cost"
	}
	var chosen []scenario
	for name := range strings.SplitSeq(only, ",") {
		matches := slices.DeleteFunc(scenarios(), func(s scenario) bool { return name != "all" && s.name != name && s.group != name })
		if len(matches) == 0 {
			t.Fatalf("no scenario or group is called %q; make bench ONLY=list names them", name)
		}
		chosen = append(chosen, matches...)
	}
	return chosen
}

func measure(t cluster.T, common *shared, chosen []scenario, runs int, save string) {
	cluster.Must(t, programs.Require(programs.APIServer, programs.PreviousAPIServer, programs.Kubectl, programs.Etcd, programs.Envoy, programs.HAProxy, programs.Nginx, programs.XDSServer, programs.APILB))
	cluster.Must(t, programs.RequireReleased(programs.APILBProxy))
	if err := sandbox.Enter(); err != nil {
		t.Logf("%v: scenarios that drop packets will fail", err)
	}
	var all []figure
	for run := range runs {
		for _, s := range chosen {
			fmt.Fprintf(os.Stderr, "==> %s (run %d of %d)\n", s.name, run+1, runs)
			b, before := &bench{shared: common, name: s.name}, readCPU()
			if !cluster.Run(t.Context(), func(t cluster.T) { b.T = t; s.run(b) }) {
				t.Errorf("%s did not finish cleanly", s.name)
			}
			fmt.Fprint(os.Stderr, readCPU().since(before))
			cluster.Must(t, t.Context().Err())
			all = append(all, b.figures...)
			if save != "" {
				store(t, save, b.figures)
			}
		}
	}
	printFigures(all)
}

// Command demo runs a plain client-go client beside a balanced one, while their
// apiserver is killed and then hangs. It needs no root and no cluster.
package main

import (
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
)

const plain, balanced = "plain client-go", "with clientlb"

func main() { cluster.Main(demo) }

func demo(t cluster.T) {
	klog.SetLogger(logr.Discard())
	cluster.Must(t, programs.Require(programs.APIServer, programs.Etcd, programs.XDSServer, programs.APILB))
	fmt.Println("Starting etcd, three kube-apiservers and xds-server...")
	c := cluster.Start(t, 3)
	x := c.XDS(t)
	victim := c.Servers[0]
	lb := cluster.Balance(t, c.Config(victim.Address), clientlb.Options{
		Bootstrap: x.Bootstrap, ID: c.IDFor(0, true, victim),
		Logger: funcr.New(func(_, line string) { fmt.Println("      clientlb log:", line) }, funcr.Options{}),
	})
	run := traffic.Start(t, c)
	run.Add(plain, c.Config(victim.Address), traffic.Steady)
	client := run.Add(balanced, lb.Config(), traffic.Steady)
	run.Await()
	fmt.Printf("The status page is at http://%s\nEach client sends 5 reads and 1 write a second, and keeps an informer.\n\n", x.Address)
	fmt.Printf("      %-52s%s\n", plain, balanced)

	start := time.Now()
	show := func(title string, seconds int, until func() bool) {
		fmt.Println("---", title)
		for i := 0; i < seconds && (until == nil || !until()); i++ {
			from := time.Now()
			cluster.Sleep(t, time.Second)
			h := run.Peek()
			fmt.Printf("%3.0fs  %-52s%s\n", time.Since(start).Seconds(), describe(h, 0, from), describe(h, 1, from))
		}
	}
	show("All is well", 3, nil)
	heal := cluster.Kill.Inject(t, victim)
	show("kill -9 "+victim.Name, 6, nil)
	heal()
	show(victim.Name+" is back, and slow start brings its clients home", 30, func() bool { return client.Server() == victim.Name })
	heal = cluster.Hang.Inject(t, victim)
	show(victim.Name+" hangs (SIGSTOP)", 13, nil)
	heal()
	show(victim.Name+" runs again", 2, nil)

	h := run.Finish()
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\nSUMMARY\tFAILED READS\tFAILED WRITES\tSLOWEST READ\tINFORMER AGE\tRELISTS")
	for _, group := range []string{plain, balanced} {
		s := h.Judge(group)
		fmt.Fprintf(table, "%s\t%d of %d\t%d of %d\t%.2f s\t%.2f s\t%d\n",
			group, s.FailedReads, s.Reads, s.FailedWrites, s.Writes, s.Slowest.Seconds(), s.Age.Seconds(), s.Relists)
	}
	cluster.Must(t, table.Flush())
	h.Keeps(t, balanced)
}

// describe says how the requests that ended since a moment fared.
func describe(h traffic.History, client int, from time.Time) string {
	record, server := h.Records[client], "no answer"
	var good, failed int
	for _, op := range record.Ops {
		switch {
		case op.End.Before(from):
		case op.Err != "":
			failed++
		default:
			good, server = good+1, op.Server
		}
	}
	age := h.End.Sub(record.Events[len(record.Events)-1].Stamped)
	return fmt.Sprintf("%-11s %2d ok %2d failed, informer %4.1f s old", server, good, failed, age.Seconds())
}

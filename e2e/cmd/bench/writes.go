package main

import (
	"flag"
	"fmt"
	"io"
	"net/http"
	"strings"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

var writeRounds = flag.Int("rounds", 0, "how many faults pauses and plain-writes inject. The defaults are 12 and 100.")

func writeScenarios() []scenario {
	return []scenario{{"pauses", "writes", pauses}, {"plain-writes", "writes", plainWrites}, {"write-cost", "writes", writeCost}}
}

// round is one fault of one server. Its control plane and balancers are new, since they would avoid a server that had failed before.
type round struct {
	cluster.T
	c       *cluster.Cluster
	x       *cluster.XDS
	victim  *cluster.APIServer
	run     *traffic.Run
	writers []writer
}

// writer is a client, with a way to tell whether the fault will meet it.
type writer struct {
	*traffic.Client
	onVictim func() bool
}

// newRound takes the servers in turn.
func newRound(t cluster.T, c *cluster.Cluster, run *traffic.Run, n int) *round {
	return &round{T: t, c: c, x: c.XDS(t), victim: c.Servers[n%len(c.Servers)], run: run}
}

// id returns an affinity key that prefers the victim, and that no other writer has.
func (r *round) id() string { return r.c.IDFor(len(r.writers), true, r.victim) }

func (r *round) add(name string, config *rest.Config, mix traffic.Mix) {
	client := r.run.Add(name, config, mix)
	r.writers = append(r.writers, writer{client, func() bool { return client.Server() == r.victim.Name }})
}

func (r *round) addBalanced(mix traffic.Mix) {
	r.add(balanced, cluster.Balance(r, r.c.Config(r.victim.Address), clientlb.Options{Bootstrap: r.x.Bootstrap, ID: r.id()}).Config(), mix)
}

// addReading starts a proxy for some clients. They see only its certificate, so its metrics tell which server it uses.
func (r *round) addReading(clients int, mix traffic.Mix) {
	metrics := cluster.Address(cluster.IP(3))
	p := r.c.ReadingProxy(r, "--xds-server", r.x.Address, "--id", r.id(), "--metrics-bind-address", metrics)
	for range clients {
		r.writers = append(r.writers, writer{r.run.Add(reading, p.Config(), mix), func() bool { return r.trustsVictim(metrics) }})
	}
}

// trustsVictim reports whether a proxy holds the victim to be healthy, and so uses it.
func (r *round) trustsVictim(metrics string) bool {
	resp, err := http.Get("http://" + metrics + "/metrics")
	cluster.Must(r, err)
	defer resp.Body.Close()
	text := cluster.Value(io.ReadAll(resp.Body))(r)
	return strings.Contains(string(text), fmt.Sprintf("apilb_client_server_healthy{server=%q} 1\n", r.victim.Address))
}

// awaitWriters waits until each has had some writes succeed.
func (r *round) awaitWriters(writes int) {
	for _, w := range r.writers {
		cluster.Eventually(r, w.Group+" writes", func() error {
			good, ops := 0, w.Record().Ops
			for _, op := range ops {
				if op.Err == "" {
					good++
				}
			}
			return cluster.Expect(good >= writes, "%d of %d succeeded", good, len(ops))
		})
	}
}

// onVictim returns the writers that use the victim now.
func (r *round) onVictim() (met []writer) {
	for _, w := range r.writers {
		if w.onVictim() {
			met = append(met, w)
		}
	}
	return met
}

// zeros starts a figure, so that a contender with nothing to count still has its column.
func zeros(names ...string) map[string]float64 {
	values := map[string]float64{}
	for _, name := range names {
		values[name] = 0
	}
	return values
}

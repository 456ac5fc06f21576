package main

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"time"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/peers"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/internal/server/weights"
)

func affinityScenarios() []scenario {
	return []scenario{
		{"spread", "affinity", spread},
		{"all-pause", "affinity", allPause},
		{"heavy-client", "affinity", heavyClient},
		{"weights", "affinity", weighted},
	}
}

// fleet starts clients whose IDs are left to chance, as a real fleet's are.
func fleet(b *bench, c *cluster.Cluster, x *cluster.XDS, run *traffic.Run, size int, mix traffic.Mix) []*clientlb.Balancer {
	var all []*clientlb.Balancer
	for n := range size {
		lb := cluster.Balance(b, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap, ID: fmt.Sprintf("%s/node-%d", run.Namespace, n)})
		run.Add(balanced, lb.Config(), mix)
		all = append(all, lb)
		// The handshakes of a fleet that starts all at once would stall this machine.
		cluster.Sleep(b, 25*time.Millisecond)
	}
	return all
}

// spread is a rolling restart under 300 clients, and then ten calm minutes.
func spread(b *bench) {
	c := cluster.StartUnlinked(b, 3)
	// At higher rates, two cores that run everything have no room to start an apiserver, and are never calm.
	x, run, mix := c.XDS(b), traffic.StartEvery(b, c, 5*time.Second), traffic.Mix{ReadEvery: 5 * time.Second}
	clients := fleet(b, c, x, run, 300, mix)
	names := []string{balanced}
	for name, address := range map[string]string{guide: peers.HAProxyGuide(b, c), tuned: peers.HAProxyTuned(b, c), nginx: peers.Nginx(b, c), envoyStatic: peers.EnvoyStatic(b, c)} {
		names = append(names, name)
		for range 24 {
			run.Add(name, c.Config(address), traffic.Mix{ReadEvery: 5 * time.Second, NoInformer: true})
		}
	}
	run.Await()
	cluster.Sleep(b, 10*time.Second)
	start := time.Now().Add(-5 * time.Second)
	roll(b, c)
	rolled := time.Now()
	b.note("length of the restart, s", rolled.Sub(start).Seconds())

	cluster.Sleep(b, time.Minute)
	h := run.Peek()
	f := figure{Scenario: b.name, Name: "busiest ÷ mean requests, a minute later", Values: map[string]float64{}, Limits: limits{balanced: 1.15}, Series: map[string][]float64{}}
	for _, name := range names {
		f.Values[name] = h.Between(name, h.End.Add(-10*time.Second), h.End).Busiest(3)
		for at := start; at.Add(5 * time.Second).Before(h.End); at = at.Add(5 * time.Second) {
			f.Series[name] = append(f.Series[name], h.Between(name, at, at.Add(5*time.Second)).Busiest(3))
		}
	}
	b.figures = append(b.figures, f)

	// The calm minutes start here, and overlap the wait for the watches.
	moves := newMoves(clients)
	calm := time.Now()
	moves.watch(b, time.Until(rolled.Add(3*time.Minute)))
	b.solo("busiest ÷ mean watches, three minutes later", busiestWatches(b, c), 1.15)
	moves.watch(b, time.Until(calm.Add(10*time.Minute)))
	b.solo("clients that changed server in ten calm minutes, %", moves.percent(), 0.99)
	h = run.Finish()
	b.solo("relists", float64(h.Judge(balanced).Relists), 0)
	h.Keeps(b, balanced)
}

// allPause stops all the apiservers at once, as a host that they share does when it is busy.
// A fleet of plain clients goes through the same first, since together the two would slow each other.
func allPause(b *bench) {
	c := cluster.StartUnlinked(b, 3)
	mix, slowestReads := traffic.Mix{ReadEvery: 2 * time.Second}, map[string]float64{}
	measure := func(group string, run *traffic.Run, moves moves) {
		var reads []time.Duration
		for range 5 {
			from := time.Now()
			var resumes []func()
			for _, s := range c.Servers {
				resumes = append(resumes, s.Hang())
			}
			moves.watch(b, time.Second)
			for _, resume := range resumes {
				resume()
			}
			moves.watch(b, 6*time.Second)
			reads = append(reads, run.Peek().Between(group, from, time.Now()).Slowest)
		}
		run.Finish().Keeps(b, group)
		slowestReads[group] = median(reads).Seconds()
	}
	run := traffic.StartEvery(b, c, 2*time.Second)
	for n := range 300 {
		run.Add(plain, c.Config(c.Servers[n%3].Address), mix)
		cluster.Sleep(b, 25*time.Millisecond)
	}
	run.Await()
	measure(plain, run, moves{})

	run = traffic.StartEvery(b, c, 2*time.Second)
	clients := fleet(b, c, c.XDS(b), run, 300, mix)
	run.Await()
	// By then the weights have settled, and each client has a connection to each server.
	cluster.Sleep(b, time.Minute)
	moves := newMoves(clients)
	measure(balanced, run, moves)
	b.add(slowestRead, slowestReads, limits{balanced: slowestReads[plain] + 0.3})
	b.note("clients that changed server, %", moves.percent())
}

// moves notes which clients have preferred another server than at the start, however briefly.
type moves struct {
	homes map[*clientlb.Balancer]string
	moved map[*clientlb.Balancer]bool
}

func newMoves(clients []*clientlb.Balancer) moves {
	m := moves{homes: map[*clientlb.Balancer]string{}, moved: map[*clientlb.Balancer]bool{}}
	for _, lb := range clients {
		m.homes[lb] = lb.Status().Preferred
	}
	return m
}

func (m moves) watch(t cluster.T, d time.Duration) {
	for end := time.Now().Add(d); time.Now().Before(end); cluster.Sleep(t, 100*time.Millisecond) {
		for lb, home := range m.homes {
			if lb.Status().Preferred != home {
				m.moved[lb] = true
			}
		}
	}
}

func (m moves) percent() float64 { return 100 * float64(len(m.moved)) / float64(len(m.homes)) }

var openWatches = regexp.MustCompile(`(?m)^apiserver_longrunning_requests\{[^}]*resource="configmaps"[^}]*verb="WATCH"[^}]*\} (\d+)`)

// busiestWatches goes by the apiservers' own count.
func busiestWatches(b *bench, c *cluster.Cluster) float64 {
	var most, total int
	for _, s := range c.Servers {
		open := configMapWatches(b, s)
		most, total = max(most, open), total+open
	}
	return float64(most*len(c.Servers)) / float64(total)
}

// configMapWatches returns how many a server has open, by its own metrics.
func configMapWatches(t cluster.T, s *cluster.APIServer) (open int) {
	text, err := s.Admin.Discovery().RESTClient().Get().AbsPath("/metrics").DoRaw(t.Context())
	cluster.Must(t, err)
	for _, match := range openWatches.FindAllSubmatch(text, -1) {
		n, _ := strconv.Atoi(string(match[1]))
		open += n
	}
	return open
}

func heavyClient(b *bench) {
	c := b.cluster()
	x, run := c.XDS(b), traffic.Start(b, c)
	fleet(b, c, x, run, 10, traffic.Mix{ReadEvery: 200 * time.Millisecond, NoInformer: true})
	heavy := cluster.Balance(b, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap, Affinity: clientlb.AffinityNone})
	run.Add("heavy", heavy.Config(), traffic.Mix{ReadEvery: 5 * time.Millisecond, NoInformer: true})
	cluster.Sleep(b, 10*time.Second)
	h := run.Finish()
	s := h.Judge("heavy")
	b.note("its part of all requests", float64(s.Reads)/float64(s.Reads+h.Judge(balanced).Reads))
	b.solo("busiest ÷ mean of its requests", s.Busiest(3), 1.15)
	for server, count := range h.Judge(balanced).Served {
		s.Served[server] += count
	}
	b.note("busiest ÷ mean of all requests", s.Busiest(3))
}

func weighted(b *bench) {
	c := b.cluster()
	x, run := c.XDS(b), traffic.Start(b, c)
	want := []float64{1, 2, 5}
	for i, s := range c.Servers {
		c.Operate(b, x, "weight", s.Advertised, fmt.Sprint(want[i])).OK(b)
	}
	// At a higher rate, two cores that run everything may stall, and the shares then say nothing of the weights.
	fleet(b, c, x, run, 300, traffic.Mix{ReadEvery: 3 * time.Second, NoInformer: true})
	none := cluster.Balance(b, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap, Affinity: clientlb.AffinityNone})
	run.Add("none", none.Config(), traffic.Mix{ReadEvery: 10 * time.Millisecond, NoInformer: true})
	cluster.Sleep(b, weights.Ramp+30*time.Second)
	h := run.Finish()
	for _, group := range [][2]string{{balanced, "client"}, {"none", "none"}} {
		s := h.Between(group[0], h.End.Add(-15*time.Second), h.End)
		var off float64
		for i, server := range c.Servers {
			off = max(off, 100*math.Abs(float64(s.Served[server.Name])/float64(s.Reads)-want[i]/8))
		}
		b.solo("points off 1:2:5 under "+group[1], off, 5)
	}
}

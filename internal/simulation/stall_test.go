package simulation

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/go-logr/logr"

	"github.com/apilb/apilb/internal/client/proxy"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/testutil/simnet"
	"github.com/apilb/apilb/pkg/balancer"
)

// proxied is plain client-go behind apilb proxy.
func (c *cluster) proxied() *client {
	cl := c.newClient(&c.clients)
	cl.startPool()
	p, listener := &proxy.Proxy{Pool: cl.pool, Dial: cl.host.Dial, TLS: ca.Config(nil)}, cl.host.Listen()
	p.TLS.ServerName, cl.url = trust.SharedName, "https://"+listener.Addr().String()
	c.running.Go(func() { p.Serve(c.Context(), proxy.Port{Listener: listener}) })
	return cl.connect(cl.config())
}

// probe runs xds-server's prober at a site, and pushes what it finds. The result
// gets each change in the published health of any server, after the first.
func (c *cluster) probe(site *simnet.Site, to ...*client) <-chan string {
	direct, err := health.NewDirect(c.newClient(site).config())
	if err != nil {
		c.Fatal(err)
	}
	prober, changes := health.NewProber(direct.Checks(logr.Discard())), make(chan string, 1000)
	prober.Set(c.Context(), []string{c.servers[0].address, c.servers[1].address, c.servers[2].address})
	start, published := time.Now(), c.members()
	c.running.Go(func() {
		defer prober.Wait()
		for sleep(c.Context(), health.Tick) {
			verdicts, next := prober.Verdicts(), c.members()
			for i, m := range next.Members {
				if v := verdicts[m.Address]; time.Since(start) > 2*time.Second && v.Published != published.Members[i].Health {
					changes <- fmt.Sprint(i, " ", v.Published)
					published.Members[i].Health = v.Published
					for _, cl := range to {
						cl.pool.Update(published)
					}
				}
			}
		}
	})
	return changes
}

// everyWay starts a busy client in each way that there is to balance one.
func (c *cluster) everyWay() (clients map[string]*client, changes <-chan string) {
	clients = map[string]*client{
		"clientlb": c.balanced(&c.clients), "clientlb, no xDS": c.balanced(&c.clients), "proxy": c.proxied(), "proxy, no xDS": c.proxied(),
	}
	for _, cl := range clients {
		cl.reads().writes().watches(busyPath)
	}
	clients["an idle clientlb"] = c.balanced(&c.clients).watches(quietPath)
	changes = c.probe(&c.middle, clients["clientlb"], clients["proxy"])
	time.Sleep(5*time.Second + rand.N(5*time.Second))
	for _, cl := range clients {
		cl.take()
	}
	return clients, changes
}

// A stall of all the servers is no reason to move, and none to end anything.
func TestStallsOfAllFailNothing(t *testing.T) {
	// Each server works off its backlog at its own pace.
	for what, stall := range map[string]func(*apiserver, time.Duration){
		"etcd":       func(s *apiserver, d time.Duration) { s.stallEtcd(d + rand.N(d/10)) },
		"apiservers": func(s *apiserver, d time.Duration) { s.Pause(d + rand.N(90*ms)) },
	} {
		for trial := range (*trials + 9) / 10 {
			for i, lasts := range []time.Duration{1000 * ms, 2200 * ms, 3000 * ms, 6000 * ms, 20000 * ms} {
				simulate(t, []profile{region, longLink}[(trial+i)%2], trial, func(c *cluster) {
					clients, changes := c.everyWay()
					clients["client-go"] = c.plain().reads().writes().watches(busyPath)
					time.Sleep(time.Second)
					for _, gap := range []time.Duration{300 * ms, time.Second, 4 * time.Second, 5 * time.Second} {
						for _, s := range c.servers {
							stall(s, lasts)
						}
						time.Sleep(lasts*11/10 + gap)
					}
					for name, cl := range clients {
						r := cl.take()
						// Reads and watches may well leave a server that is seconds behind the others, which no caller sees.
						delete(r.failovers, "slow")
						delete(r.failovers, "stale")
						if what != "etcd" {
							delete(r.failovers, "suspect")
						}
						if r.failed+r.cut+len(r.failovers) > 0 {
							t.Errorf("%s stalled for %v: %s failed %d requests, cut %d watches, and moved for %v", what, lasts, name, r.failed, r.cut, r.failovers)
						}
					}
					if len(changes) > 0 {
						t.Errorf("%s stalled for %v: clients were told %q", what, lasts, <-changes)
					}
				})
			}
		}
	}
}

func TestEveryClientLeavesAServerThatAloneHasLostEtcd(t *testing.T) {
	simulate(t, region, 1, func(c *cluster) {
		clients, _ := c.everyWay()
		c.servers[0].stallEtcd(time.Hour)
		time.Sleep(15 * time.Second)
		for name, cl := range clients {
			if s := cl.pool.Status()[0]; s.Health == balancer.Healthy || s.Streams+s.InFlight > 0 {
				t.Errorf("%s: %+v", name, s)
			}
			if r := cl.take(); cl.balancer != nil && (r.stalest > time.Second || r.slowest > 300*ms || r.cut > 0) {
				t.Errorf("%s: %+v", name, r)
			}
		}
	})
}

func TestASlowEtcdChangesItsServersHealthOnce(t *testing.T) {
	simulate(t, region, 1, func(c *cluster) {
		clients, changes := c.everyWay()
		c.servers[0].etcdTime.Store(int64(300 * ms))
		time.Sleep(25 * time.Second)
		if len(changes) != 1 || <-changes != "0 degraded" {
			t.Errorf("%d more changes were published", len(changes))
		}
		if r := clients["clientlb, no xDS"].take(); len(r.failovers) != 1 || r.failovers["slow"] != 1 {
			t.Errorf("a client by itself moved for %v", r.failovers)
		}
	})
}

func TestLocalClientsStayBesideTheFarServer(t *testing.T) {
	for _, proberIsFar := range []bool{false, true} {
		simulate(t, stretched, 1, func(c *cluster) {
			// Its reads go to etcd's leader, which is with the others.
			c.servers[0].etcdTime.Add(int64(c.far.RTT))
			cl, site := c.balanced(&c.far).reads().writes().watches(busyPath), &c.middle
			if proberIsFar {
				site = &c.far
			}
			changes := c.probe(site, cl)
			time.Sleep(time.Duration(min(*hours, 3) * float64(time.Hour) / 3))
			if r := cl.take(); len(r.failovers)+len(changes) > 0 {
				t.Errorf("the client moved for %v, and %d changes were published", r.failovers, len(changes))
			}
		})
	}
}

package simulation

import (
	"flag"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

var (
	hours  = flag.Float64("hours", 0.25, "client-hours without a fault, for each profile")
	trials = flag.Int("trials", 3, "how often each fault is tried, on each profile")
)

// warmUp is how long clients run before a fault, and faultTime how long after its start.
const warmUp, faultTime = 65 * time.Second, 10 * time.Second

func eachProfile(t *testing.T, test func(*testing.T, profile), more ...profile) {
	for _, p := range slices.Concat(profiles, more) {
		t.Run(p.name, func(t *testing.T) {
			test(t, p)
		})
	}
}

func TestNoFault(t *testing.T) {
	eachProfile(t, func(t *testing.T, p profile) {
		failovers, moves, down := map[string]int{}, 0, 0
		// Each cluster lives an hour at most, so that the clients' starts count too.
		lives := math.Ceil(*hours / 3)
		for seed := range int(lives) {
			simulate(t, p, seed, func(c *cluster) {
				clients := c.kinds()
				for _, cl := range clients {
					if p.throttled {
						cl.throttle()
					}
				}
				time.Sleep(time.Duration(*hours / 3 / lives * float64(time.Hour)))
				for _, cl := range clients {
					r := cl.take()
					if r.failed+r.cut > 0 {
						t.Errorf("seed %d: %d requests failed, and %d watches were cut", seed, r.failed, r.cut)
					}
					for cause, n := range r.failovers {
						failovers[cause], moves = failovers[cause]+n, moves+n
						if cause != "suspect" && cause != "slow" {
							down += n
						}
					}
				}
			})
		}
		t.Logf("in %g client-hours: %d false moves, %d of them from a server held to be down: %v", *hours, moves, down, failovers)
		allowed := *hours / 24
		if p == edgeLink {
			allowed = *hours
		}
		// A short run may meet the one move of its day.
		if down > 0 || float64(moves) > max(allowed, 2) {
			t.Errorf("want at most %.0f moves, and none from a server held to be down", allowed)
		}
	}, throttled)
}

// suffer tries a fault on warm clients, with no packet lost by chance from then on. It leaves
// out the trials in which a false move took a client off the first server before.
func suffer(t *testing.T, p profile, fault func(*cluster, []*client)) (busy, watching []record) {
	for seed := 0; len(busy) < *trials; seed++ {
		if seed > 2**trials+5 {
			t.Fatal("the clients do not stay on the first server")
		}
		simulate(t, p, seed, func(c *cluster) {
			clients := c.kinds()[:2]
			time.Sleep(warmUp + rand.N(5*time.Second))
			c.network.Spare()
			// What was lost before arrives meanwhile.
			time.Sleep(time.Second)
			home := true
			for _, cl := range clients {
				home = home && cl.pool.Status()[0].Streams == 1 && cl.pool.Home().Target().HostPort == c.servers[0].address
				cl.take()
			}
			fault(c, clients)
			time.Sleep(faultTime)
			if home {
				busy, watching = append(busy, clients[0].take()), append(watching, clients[1].take())
			}
		})
	}
	return busy, watching
}

// expect logs the median and the 99th percentile of a figure. It holds the latter to a limit,
// or in a run too short to have one, the former.
func expect(t *testing.T, what string, limit time.Duration, records []record, figure func(record) time.Duration) {
	t.Helper()
	var all []time.Duration
	for _, r := range records {
		all = append(all, figure(r).Round(ms))
	}
	slices.Sort(all)
	median, p99 := all[len(all)/2], all[(len(all)*99+99)/100-1]
	t.Logf("%s: median %v, 99th percentile %v, of %d", what, median, p99, len(all))
	if all[0] <= 0 || median > limit || len(all) >= 100 && p99 > limit {
		t.Errorf("%s: want between 0 and %v", what, limit)
	}
}

func slowest(r record) time.Duration   { return r.slowest }
func stalest(r record) time.Duration   { return r.stalest }
func readAgain(r record) time.Duration { return r.readAgain.Sub(r.since) }

func TestASilentServer(t *testing.T) {
	eachProfile(t, func(t *testing.T, p profile) {
		busy, watching := suffer(t, p, func(c *cluster, _ []*client) {
			c.servers[0].Pause(time.Minute)
			if rand.N(2) == 0 {
				c.servers[0].Isolate(time.Minute)
			}
		})
		expect(t, "slowest read", 150*ms+4*p.rtt(), busy, slowest)
		expect(t, "latest event", 700*ms+6*p.rtt(), slices.Concat(busy, watching), stalest)
	})
}

func TestAStuckCache(t *testing.T) {
	eachProfile(t, func(t *testing.T, p profile) {
		busy, watching := suffer(t, p, func(c *cluster, _ []*client) { c.servers[0].stuck.Store(true) })
		expect(t, "latest event", 2600*ms+6*p.rtt(), slices.Concat(busy, watching), stalest)
	})
}

func TestTwoSilentServers(t *testing.T) {
	eachProfile(t, func(t *testing.T, p profile) {
		busy, _ := suffer(t, p, func(c *cluster, _ []*client) {
			c.servers[0].Pause(time.Minute)
			c.servers[1].Pause(time.Minute)
		})
		// On the edge link, hedges take so long that the budget runs out. Reads then wait for pings of all three.
		limit := time.Second
		if p == edgeLink {
			limit += 14 * p.rtt()
		}
		expect(t, "slowest read", limit, busy, slowest)
	})
}

func TestAllConnectionsDie(t *testing.T) {
	eachProfile(t, func(t *testing.T, p profile) {
		busy, watching := suffer(t, p, func(_ *cluster, clients []*client) {
			for _, cl := range clients {
				cl.host.Forget()
			}
		})
		expect(t, "reads again", 3*time.Second, busy, readAgain)
		expect(t, "latest event", 4*time.Second, slices.Concat(busy, watching), stalest)
	})
}

// Until its round trip is known, a far server loses every hedge.
func TestClientsThatStartFarFromTheirServerStay(t *testing.T) {
	for seed := range 10 * *trials {
		simulate(t, stretched, seed, func(c *cluster) {
			clients := c.kinds()
			time.Sleep(10 * time.Second)
			for i, cl := range clients {
				if r := cl.take(); len(r.failovers) > 0 {
					t.Errorf("seed %d, client %d: %v", seed, i, r.failovers)
				}
			}
		})
	}
}

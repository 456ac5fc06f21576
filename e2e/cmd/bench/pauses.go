package main

import (
	"cmp"
	"math"
	"sync"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/peers"
	"github.com/apilb/apilb/e2e/traffic"
)

// pauseLength falls from 40 s in the first round to 2 s in the last. Half are under 4.3 s.
func pauseLength(n, rounds int) time.Duration {
	left := float64(rounds-1-n) / float64(max(rounds-1, 1))
	return time.Duration(2 * math.Pow(20, left*left) * float64(time.Second))
}

// pauses pauses one machine after another, under clients that count. A round's clients finish while the next rounds run.
func pauses(b *bench) {
	c, rounds := b.cluster(), cmp.Or(*writeRounds, 12)
	names, haproxy := []string{plain, tuned, envoySidecar, proxy, reading, balanced}, peers.HAProxyTuned(b, c)
	met, back := zeros(names...), zeros(names...)
	var runs []*traffic.Run
	var finishing sync.WaitGroup
	defer finishing.Wait()
	for n := range rounds {
		run, lasts, healed := traffic.Start(b, c), pauseLength(n, rounds), make(chan struct{})
		runs = append(runs, run)
		next := sync.OnceFunc(func() { close(healed) })
		finishing.Go(func() {
			defer next()
			passed := cluster.Run(b.Context(), func(t cluster.T) {
				defer run.Stop()
				r := newRound(t, c, run, n)
				r.addCounters(haproxy)
				for _, w := range r.onVictim() {
					met[w.Group]++
				}
				r.pause(lasts, next)
			})
			if !passed {
				b.Errorf("round %d did not finish", n+1)
			}
		})
		<-healed
	}
	finishing.Wait()
	for _, run := range runs {
		h := run.Finish()
		for _, name := range names {
			back[name] += float64(h.Judge(name).SteppedBack)
		}
	}
	b.add("objects whose client was on the paused server", met, nil)
	b.add("objects that stepped back", back, limits{balanced: 0, reading: 0})
	b.note("pauses", float64(rounds))
	for name, count := range met {
		if count == 0 {
			b.Errorf("no pause met %s, so the scenario proves nothing", name)
		}
	}
}

// addCounters puts three clients of each contender on the victim. They write so often that a write is nearly always under way.
func (r *round) addCounters(haproxy string) {
	const clients = 3
	mix := traffic.Mix{CountEvery: 10 * time.Millisecond, NoInformer: true}
	flags := []string{"--xds-server", r.x.Address, "--id", r.c.IDFor(-1, true, r.victim), "--certificate-authority", r.c.CAFile}
	addresses := map[string]string{plain: r.victim.Address, envoySidecar: cluster.Envoy(r, flags...).Address, proxy: cluster.Proxy(r, flags...).Address}
	r.addReading(clients, mix)
	for range clients {
		r.addBalanced(mix)
	}
	for range clients {
		for name, address := range addresses {
			r.add(name, r.c.Config(address), mix)
		}
		// HAProxy spreads its clients over the servers.
		for range r.c.Servers {
			r.add(tuned, r.c.Config(haproxy), mix)
		}
	}
	r.awaitWriters(10)
}

// pause calls healed once the victim is back, and returns when no old write can still arrive.
func (r *round) pause(lasts time.Duration, healed func()) {
	r.Logf("pausing %s for %v", r.victim.Name, lasts.Round(100*time.Millisecond))
	heal := cluster.Pause.Inject(r, r.victim)
	for _, w := range r.writers {
		w.StopCountingAfter(3)
	}
	time.Sleep(lasts)
	heal()
	healed()
	// TCP's timer doubles, so what was lost in a pause can arrive as long again after it.
	cluster.Sleep(r, lasts+time.Second)
	for _, w := range r.writers {
		cluster.Eventually(r, w.Group+" counts on", func() error { return cluster.Expect(w.DoneCounting(), "it is at %d", w.Confirmed()) })
	}
}

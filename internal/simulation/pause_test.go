package simulation

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"
)

// pause is one trial: the server that a client writes to stops in the middle of a write.
type pause struct {
	seed    int
	profile profile
	// It begins some time after the server gets to a stage.
	stage        stage
	after, lasts time.Duration
	// machine means that packets are dropped too.
	machine bool
	// busy means that the client reads and watches besides.
	busy bool
}

func (p pause) String() string {
	return fmt.Sprintf("seed %d, %s: a pause of %v from %v after %q (whole machine %t, busy client %t)", p.seed, p.profile.name, p.lasts, p.after, p.stage, p.machine, p.busy)
}

// drawPause goes through the stages in turn. Every other time round, it adds a delay that may reach into the next write.
func drawPause(seed int) pause {
	random, stages := rand.New(rand.NewPCG(uint64(seed), 0)), []stage{headersRead, bodyAsked, bodyRead, applied}
	p := pause{
		seed: seed, profile: []profile{rack, region, longLink}[seed%3], stage: stages[seed%len(stages)],
		lasts: time.Duration(2000+random.IntN(38001)) * ms, machine: random.IntN(4) > 0, busy: random.IntN(2) == 0,
	}
	if seed/len(stages)%2 == 1 {
		p.after = time.Duration(random.Int64N(int64(2*p.profile.rtt() + 2*ms)))
	}
	return p
}

// try counts to ten, repeating each value until it is confirmed, and pauses the server of the fifth.
// It returns the counter's step back, if any, and how many writes failed.
func (p pause) try(t *testing.T, writer func(*cluster) (set func(int) bool)) (stepBack []int, failed int) {
	simulate(t, p.profile, p.seed, func(c *cluster) {
		var armed, paused atomic.Bool
		stop := func(s *apiserver) {
			paused.Store(true)
			s.Pause(p.lasts)
			if p.machine {
				s.Isolate(p.lasts)
			}
		}
		c.counter.reached = func(s *apiserver, at stage) {
			switch {
			case at != p.stage || !armed.Swap(false):
			case p.after == 0:
				stop(s)
			default:
				time.AfterFunc(p.after, func() { stop(s) })
			}
		}
		set := writer(c)
		time.Sleep(2 * time.Second)
		deadline := time.Now().Add(2 * time.Minute)
		for value := 1; value <= 10; value++ {
			if value == 5 {
				armed.Store(true)
			}
			for !set(value) {
				if time.Now().After(deadline) {
					c.Fatalf("%v: %d was never confirmed", p, value)
				}
				failed++
				time.Sleep(100 * ms)
			}
		}
		// TCP's timer doubles, so what was lost in a pause can arrive as long again after it.
		time.Sleep(2*p.lasts + time.Second)
		if !paused.Load() {
			c.Errorf("%v: it never began", p)
		}
		stepBack = c.counter.stepBack()
	})
	return stepBack, failed
}

// impatient is plain client-go that gives each server a second, and then goes on to the next.
func impatient(c *cluster) func(int) bool {
	cl, at := c.plain(), 0
	cl.http.Timeout = time.Second
	return func(value int) bool {
		cl.url = "https://" + c.servers[at%len(c.servers)].address
		confirmed := cl.setCounter(value)
		if !confirmed {
			at++
		}
		return confirmed
	}
}

func TestNoObjectStepsBackInAPause(t *testing.T) {
	pauses := max(2**trials, 12)
	var ours, controls, unhindered int
	for seed := range pauses {
		p := drawPause(seed)
		stepBack, failed := p.try(t, func(c *cluster) func(int) bool {
			cl := c.balanced(&c.clients)
			if p.busy {
				cl.reads().watches(busyPath)
			}
			return cl.setCounter
		})
		if stepBack != nil {
			ours++
			t.Errorf("%v: the counter went from %d to %d", p, stepBack[0], stepBack[1])
		}
		if failed == 0 {
			unhindered++
		}
		stepBack, _ = p.try(t, impatient)
		if stepBack != nil {
			controls++
		}
	}
	t.Logf("of %d pauses, %d undid a write through the balancer, and %d an impatient client's; %d failed no write", pauses, ours, controls, unhindered)
	if controls == 0 {
		t.Error("an impatient client's counter never stepped back, so the scenario proves nothing")
	}
}

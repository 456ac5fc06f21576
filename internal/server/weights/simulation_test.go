package weights

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

// fleet drives the real controller and the real picker, a simulated second at a time.
type fleet struct {
	Controller
	now     time.Time
	random  *rand.Rand
	servers []Server
	rates   []float64
	homes   []int
	weights map[string]Weight
	// latency gives a server's from its share of all requests.
	latency func(server int, share float64) time.Duration
	// moves counts changes of server, and peak the most in one second.
	moves, peak int
}

// newFleet gives clients log-normal rates. With a sigma of 2, the busiest sends a million times the quietest's.
func newFleet(seed uint64, clients, servers int, sigma float64) *fleet {
	f := &fleet{now: time.Unix(1e9, 0), random: rand.New(rand.NewPCG(seed, 1)), homes: make([]int, clients)}
	f.latency = func(int, float64) time.Duration { return 3 * time.Millisecond }
	for i := range servers {
		f.servers = append(f.servers, Server{Name: fmt.Sprintf("10.0.%d.%d:6443", seed, i), Operator: 100, Serving: true})
	}
	for range clients {
		f.rates = append(f.rates, math.Exp(sigma*f.random.NormFloat64()))
	}
	return f
}

func (f *fleet) run(d time.Duration) {
	f.moves, f.peak = 0, 0
	reports := make([]Report, len(f.rates))
	for range int(d / time.Second) {
		f.now = f.now.Add(time.Second)
		f.place(f.Weights(f.now, f.servers))
		for i, share := range f.shares() {
			f.servers[i].Latency = f.latency(i, share)
		}
		for n, rate := range f.rates {
			reports[n] = Report{f.servers[f.homes[n]].Name, rate * (0.5 + f.random.Float64())}
		}
		if f.now.Unix()%2 == 0 {
			f.Observe(f.now, reports)
		}
	}
}

func (f *fleet) place(weights map[string]Weight) {
	var endpoints []balancer.Endpoint
	for _, s := range f.servers {
		e := balancer.Endpoint{Name: s.Name, Weight: weights[s.Name].Weight, HashWeight: weights[s.Name].HashWeight}
		if !s.Serving {
			e.Health, weights[s.Name] = balancer.Unhealthy, Weight{}
		}
		endpoints = append(endpoints, e)
	}
	if maps.Equal(weights, f.weights) {
		return
	}
	moved := 0
	for n := range f.homes {
		home, _ := balancer.NewPicker(endpoints, balancer.AffinityClient, balancer.Client{ID: fmt.Sprint("node-", n)}).Pick(balancer.Request{})
		if home != f.homes[n] {
			f.homes[n], moved = home, moved+1
		}
	}
	f.weights, f.moves, f.peak = weights, f.moves+moved, max(f.peak, moved)
}

func (f *fleet) shares() []float64 {
	shares, total := make([]float64, len(f.servers)), 0.0
	for n, rate := range f.rates {
		shares[f.homes[n]] += rate
		total += rate
	}
	for i := range shares {
		shares[i] /= total
	}
	return shares
}

func (f *fleet) busiest() float64 { return slices.Max(f.shares()) * float64(len(f.servers)) }

func TestUnequalFleetEvensOutAndThenStaysStill(t *testing.T) {
	for seed, servers := range []int{3, 5, 9} {
		f := newFleet(uint64(seed), 5000, servers, 1.5)
		f.run(time.Second)
		hashed := f.busiest()
		f.run(2 * time.Minute)
		settled := f.busiest()
		f.run(5 * time.Minute)
		t.Logf("%d servers: busiest %.2f by hashing alone, %.2f settled", servers, hashed, settled)
		if settled > 1.15 || f.moves > 0 {
			t.Errorf("%d servers: the busiest has %.2f, and %d clients moved in calm", servers, settled, f.moves)
		}
	}
}

func TestRollingRestartEndsEven(t *testing.T) {
	for seed := range uint64(25) {
		f := newFleet(seed, 300, 3, 0)
		f.run(10 * time.Second)
		for i := range f.servers {
			f.servers[i].Serving = false
			f.run(8 * time.Second)
			f.servers[i].Serving = true
			f.run(3 * time.Second)
		}
		f.run(50 * time.Second)
		peak, busiest := f.peak, f.busiest()
		f.run(10 * time.Second)
		f.run(10 * time.Minute)
		if busiest > 1.15 || peak > 45 || f.moves > 2 {
			t.Errorf("seed %d: the busiest has %.2f, %d moved at once, and %d moved in calm", seed, busiest, peak, f.moves)
		}
	}
}

func TestOperatorWeightsGiveThoseShares(t *testing.T) {
	f := newFleet(1, 1000, 3, 0.5)
	f.run(10 * time.Second)
	f.servers[0].Operator, f.servers[1].Operator, f.servers[2].Operator = 1, 2, 5
	f.run(time.Minute)
	for i, share := range f.shares() {
		if want := float64(f.servers[i].Operator) / 8; math.Abs(share-want) > 0.03 {
			t.Errorf("server %d has %.3f, want %.3f", i, share, want)
		}
	}
	if f.peak > 70 {
		t.Errorf("%d of 1,000 clients moved in one second", f.peak)
	}
}

func TestTheLoadCorrectionLeavesTheSharesOfNoneAlone(t *testing.T) {
	var corrected bool
	for seed := range uint64(5) {
		f := newFleet(seed, 300, 3, 0)
		f.servers[0].Operator, f.servers[1].Operator, f.servers[2].Operator = 1, 2, 5
		f.run(2 * time.Minute)
		for _, s := range f.servers {
			w := f.weights[s.Name]
			corrected = corrected || w.HashWeight != w.Weight
			if w.Weight != s.Operator*Scale {
				t.Errorf("seed %d: weight %d has become %+v", seed, s.Operator, w)
			}
		}
	}
	if !corrected {
		t.Error("no fleet needed a correction, so this proves nothing")
	}
}

func TestOverloadedServerLosesWeightAndRegainsIt(t *testing.T) {
	f := newFleet(2, 1000, 3, 1)
	// The first server queues steeply as it nears a capacity of 0.3.
	f.latency = func(server int, share float64) time.Duration {
		if server > 0 {
			return 3 * time.Millisecond
		}
		return time.Duration(float64(3*time.Millisecond) / max(1-share/0.3, 0.03))
	}
	f.run(5 * time.Minute)
	share := f.shares()[0]
	f.run(20 * time.Minute)
	if share > 0.28 || share < 0.1 || f.moves > 100 {
		t.Errorf("it has %.2f, and there were %d moves after it had settled", share, f.moves)
	}
	f.latency = func(int, float64) time.Duration { return 3 * time.Millisecond }
	f.run(12 * time.Minute)
	if f.shares()[0] < 0.28 {
		t.Errorf("it has %.2f after recovering", f.shares()[0])
	}
}

func TestOneClientCannotSteer(t *testing.T) {
	for _, rate := range []float64{500, 1e18} {
		honest, f := newFleet(3, 600, 3, 0), newFleet(3, 600, 3, 0)
		f.rates[0] = rate
		honest.run(5 * time.Minute)
		f.run(5 * time.Minute)
		if f.moves > honest.moves+10 {
			t.Errorf("one client at %g/s made %d moves of %d", rate, f.moves, honest.moves)
		}
	}
	few := newFleet(4, 10, 3, 1)
	few.run(time.Second)
	few.run(10 * time.Minute)
	if few.moves > 0 {
		t.Errorf("ten clients, too few to balance, made %d moves", few.moves)
	}
}

func TestSpill(t *testing.T) {
	spill := func(near, total int) uint32 {
		endpoints := []*balancer.Endpoint{{Name: "a", Zone: "a", Weight: 1}, {Name: "b", Weight: 1}, {Name: "c", Weight: 1}}
		Spill(endpoints, slices.Repeat([]balancer.Client{{Zone: "a"}}, near), total)
		return endpoints[0].SpillPercent
	}
	if few, fair, all := spill(5, 5), spill(20, 100), spill(100, 100); few != 0 || fair != 0 || all != 50 {
		t.Errorf("spills are %d, %d and %d; want 0, 0 and 50", few, fair, all)
	}
}

func TestABurstOfLatencyCostsNoWeight(t *testing.T) {
	f := newFleet(5, 10, 3, 0)
	f.latency = func(server int, _ float64) time.Duration {
		if server == 0 && f.now.Unix()%60 < 48 && f.now.Unix()%60 >= 40 {
			return 300 * time.Millisecond
		}
		return 3 * time.Millisecond
	}
	f.run(80 * time.Second)
	if f.weights[f.servers[0].Name].Weight != 100*Scale {
		t.Errorf("the weights are %v", f.weights)
	}
}

package balancer_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

var modes = []balancer.Affinity{balancer.AffinityClient, balancer.AffinityNone, balancer.AffinityLocal, balancer.AffinityResource}

func eachSeed(t *testing.T, test func(t *testing.T, random *rand.Rand, mode balancer.Affinity, endpoints []balancer.Endpoint)) {
	for seed := range uint64(12) {
		mode, random := modes[seed%4], rand.New(rand.NewPCG(seed, 0))
		endpoints := make([]balancer.Endpoint, 2+random.IntN(8))
		for i := range endpoints {
			endpoints[i] = balancer.Endpoint{Name: fmt.Sprintf("10.0.%d.%d:6443", seed, i), Weight: 1 + random.Uint32N(10)}
		}
		t.Run(fmt.Sprint(mode, "/seed=", seed), func(t *testing.T) { test(t, random, mode, endpoints) })
	}
}

// choose gives the server of the nth client's nth stream.
func choose(endpoints []balancer.Endpoint, mode balancer.Affinity, n int) string {
	i, _ := balancer.NewPicker(endpoints, mode, balancer.Client{ID: fmt.Sprint("node-", n)}).Pick(balancer.Request{Resource: "/pods", Stream: uint64(n + 1)})
	return endpoints[i].Name
}

func TestSharesFollowWeights(t *testing.T) {
	eachSeed(t, func(t *testing.T, _ *rand.Rand, mode balancer.Affinity, endpoints []balancer.Endpoint) {
		const clients = 3000
		shares, total := map[string]float64{}, 0.0
		for n := range clients {
			shares[choose(endpoints, mode, n)] += 1.0 / clients
		}
		for _, e := range endpoints {
			total += float64(e.Weight)
		}
		for _, e := range endpoints {
			if want := float64(e.Weight) / total; math.Abs(shares[e.Name]-want) > 0.03 {
				t.Errorf("%s has %.3f, want %.3f", e.Name, shares[e.Name], want)
			}
		}
	})
}

func TestHashWeightPlacesOnlyHashedClients(t *testing.T) {
	endpoints := []balancer.Endpoint{{Name: "a", Weight: 1, HashWeight: 3}, {Name: "b", Weight: 3, HashWeight: 1}}
	for _, mode := range modes {
		const clients = 3000
		share, want := 0.0, 0.75
		if mode == balancer.AffinityNone {
			want = 0.25
		}
		for n := range clients {
			if choose(endpoints, mode, n) == "a" {
				share += 1.0 / clients
			}
		}
		if math.Abs(share-want) > 0.03 {
			t.Errorf("%s: a has %.3f, want %.2f", mode, share, want)
		}
	}
}

func TestAChangeMovesOnlyTheClientsItMust(t *testing.T) {
	eachSeed(t, func(t *testing.T, random *rand.Rand, mode balancer.Affinity, endpoints []balancer.Endpoint) {
		victim := random.IntN(len(endpoints))
		name, heavier := endpoints[victim].Name, slices.Clone(endpoints)
		heavier[victim].Weight *= 2
		without := slices.Delete(slices.Clone(endpoints), victim, victim+1)
		shuffled := slices.Clone(endpoints)
		random.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
		for n := range 300 {
			was := choose(endpoints, mode, n)
			if now := choose(without, mode, n); was != name && now != was {
				t.Fatalf("removing %s moved client %d from %s to %s", name, n, was, now)
			}
			if now := choose(heavier, mode, n); now != was && now != name {
				t.Fatalf("more weight on %s moved client %d from %s to %s", name, n, was, now)
			}
			if now := choose(shuffled, mode, n); now != was {
				t.Fatalf("the order of input moved client %d from %s to %s", n, was, now)
			}
		}
	})
}

func TestEveryServerIsOfferedBestRankFirst(t *testing.T) {
	eachSeed(t, func(t *testing.T, random *rand.Rand, mode balancer.Affinity, endpoints []balancer.Endpoint) {
		for i := range endpoints {
			endpoints[i].Health, endpoints[i].Node = balancer.Health(random.IntN(6)), fmt.Sprint(i)
		}
		picker := balancer.NewPicker(endpoints, mode, balancer.Client{ID: "c", Node: "0"})
		var tried []int
		for {
			i, found := picker.Pick(balancer.Request{Skip: func(i int) bool { return slices.Contains(tried, i) }})
			if !found {
				break
			}
			tried = append(tried, i)
		}
		if len(tried) != len(endpoints) || !slices.IsSortedFunc(tried, func(i, j int) int { return int(endpoints[i].Health) - int(endpoints[j].Health) }) {
			t.Errorf("offered %v of %+v", tried, endpoints)
		}
	})
}

func TestNoneFollowsWeightsUnlessAServerStruggles(t *testing.T) {
	shareOfLast := func(prepare func(last *balancer.Load)) float64 {
		var loads [3]balancer.Load
		for i := range loads {
			loads[i].Observe(time.Duration(i+2) * time.Millisecond)
		}
		prepare(&loads[2])
		picker := balancer.NewPicker([]balancer.Endpoint{
			{Name: "a", Weight: 1, Load: &loads[0]}, {Name: "b", Weight: 2, Load: &loads[1]}, {Name: "c", Weight: 5, Load: &loads[2]},
		}, balancer.AffinityNone, balancer.Client{})
		var share float64
		for range 20000 {
			if i, _ := picker.Pick(balancer.Request{}); i == 2 {
				share += 1.0 / 20000
			}
		}
		return share
	}
	if share := shareOfLast(func(l *balancer.Load) { l.Begin() }); math.Abs(share-0.625) > 0.03 {
		t.Errorf("a healthy server has %.3f, want 0.625", share)
	}
	// It is then chosen only when drawn twice.
	if share := shareOfLast(func(l *balancer.Load) {
		for range 50 {
			l.Begin()
		}
	}); math.Abs(share-0.625*0.625) > 0.03 {
		t.Errorf("a swamped server has %.3f, want 0.39", share)
	}
}

// Clients and control planes of different releases must agree.
func TestTheHashNeverChanges(t *testing.T) {
	var got string
	for n := range 24 {
		got += choose([]balancer.Endpoint{{Name: "a"}, {Name: "b"}, {Name: "c"}}, balancer.AffinityClient, n)
	}
	if want := "bcbabbcbbcabcbaababcbbac"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestPickAllocatesNothing(t *testing.T) {
	for _, mode := range modes {
		picker := balancer.NewPicker([]balancer.Endpoint{{Name: "a", Load: &balancer.Load{}}, {Name: "b", Load: &balancer.Load{}}}, mode, balancer.Client{ID: "c"})
		if n := testing.AllocsPerRun(100, func() { picker.Pick(balancer.Request{Resource: "/pods", Skip: func(int) bool { return false }}) }); n != 0 {
			t.Errorf("%s: %v allocations", mode, n)
		}
	}
}

func TestParseAffinity(t *testing.T) {
	if got, err := balancer.ParseAffinity(" Local\n"); got != balancer.AffinityLocal || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	if _, err := balancer.ParseAffinity("sticky"); err == nil || !strings.Contains(err.Error(), "client, none, local, resource") {
		t.Errorf("got %v, want the choices", err)
	}
}

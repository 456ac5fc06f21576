// Package balancer chooses a server from endpoints, an affinity and what the
// client knows of their health. It does no I/O and starts no goroutine.
package balancer

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// Picker chooses among a fixed set of endpoints. It is immutable and safe for
// concurrent use: build a new one for each change.
type Picker struct {
	affinity Affinity
	client   uint64
	entries  []entry
	order    []int // indexes into entries, in the client's own preference
}

type entry struct {
	Endpoint
	hash     uint64
	weight   float64
	distance int
}

// Request describes one choice.
type Request struct {
	// Resource is the API resource, such as "apps/deployments", for AffinityResource.
	Resource string
	// Stream, if not zero, identifies a long-lived stream. AffinityNone hashes
	// it, so that asking again moves the stream only when the servers changed.
	Stream uint64
	// Skip reports endpoints to pass over, by index. It may be nil.
	Skip func(index int) bool
}

func (r Request) skips(index int) bool { return r.Skip != nil && r.Skip(index) }

// NewPicker returns a picker for the client. The order of the endpoints does
// not affect which one is chosen.
func NewPicker(endpoints []Endpoint, affinity Affinity, client Client) *Picker {
	p := &Picker{affinity: affinity, client: hash(client.ID)}
	for i, e := range endpoints {
		next := entry{Endpoint: e, hash: hash(e.Name), weight: float64(max(e.Weight, 1))}
		if affinity != AffinityNone && e.HashWeight != 0 {
			next.weight = float64(e.HashWeight)
		}
		if affinity == AffinityLocal {
			next.distance = distance(e, client)
		}
		p.entries = append(p.entries, next)
		p.order = append(p.order, i)
	}
	slices.SortFunc(p.order, func(i, j int) int {
		a, b := &p.entries[i], &p.entries[j]
		return cmp.Or(
			cmp.Compare(a.Health, b.Health),
			cmp.Compare(a.distance, b.distance),
			cmp.Compare(b.score(p.client), a.score(p.client)),
			cmp.Compare(a.Name, b.Name),
		)
	})
	return p
}

// Order returns the indexes of all endpoints in the client's own preference:
// by health, then by nearness under AffinityLocal, then by hash.
func (p *Picker) Order() []int { return slices.Clone(p.order) }

// Pick returns the index of the chosen endpoint, or false if the request skips
// them all. It allocates nothing.
func (p *Picker) Pick(r Request) (int, bool) {
	first := slices.IndexFunc(p.order, func(i int) bool { return !r.skips(i) })
	if first < 0 {
		return 0, false
	}
	end := first + 1
	for end < len(p.order) && p.entries[p.order[end]].Health == p.entries[p.order[first]].Health {
		end++
	}
	rank := p.order[first:end]
	switch {
	case p.affinity == AffinityResource:
		return p.rendezvous(rank, r, mix(p.client^hash(r.Resource))), true
	case p.affinity == AffinityNone && r.Stream != 0:
		return p.rendezvous(rank, r, mix(r.Stream)), true
	case p.affinity == AffinityNone:
		a, b := p.draw(rank, r), p.draw(rank, r)
		if p.entries[a].clearlyWorse(&p.entries[b]) {
			return b, true
		}
		return a, true
	default:
		return rank[0], true
	}
}

func (p *Picker) rendezvous(rank []int, r Request, key uint64) int {
	best, top := rank[0], 0.0
	for _, i := range rank {
		if score := p.entries[i].score(key); score > top && !r.skips(i) {
			best, top = i, score
		}
	}
	return best
}

// draw takes one endpoint at random, in proportion to its weight.
func (p *Picker) draw(rank []int, r Request) int {
	chosen, total := rank[0], 0.0
	for _, i := range rank {
		if r.skips(i) {
			continue
		}
		total += p.entries[i].weight
		if rand.Float64()*total < p.entries[i].weight { //nolint:gosec // Spreads load; guards nothing.
			chosen = i
		}
	}
	return chosen
}

// clearlyWorse lets the first draw stand unless there is a real difference.
// Always taking the lesser cost would turn noise into a bias, and the shares
// would no longer follow the weights.
func (e *entry) clearlyWorse(other *entry) bool {
	if e.Load == nil || other.Load == nil {
		return false
	}
	if theirs := other.Load.Latency(); theirs > 0 && e.Load.Latency() > 3*theirs+10*time.Millisecond && e.Load.recent() {
		return true
	}
	return float64(e.Load.InFlight()-1)/e.weight > 2*float64(other.Load.InFlight()+1)/other.weight
}

// score is the endpoint's bid for a key in weighted rendezvous hashing. The
// highest bid wins with a probability proportional to its weight.
func (e *entry) score(key uint64) float64 {
	uniform := (float64(mix(key^e.hash)>>12) + 0.5) / (1 << 52)
	return -e.weight / math.Log(uniform)
}

// distance is 0 on the client's node, 1 in its zone and 2 elsewhere. A near
// server that turns the client away comes last, or the hash might choose it.
func distance(e Endpoint, c Client) int {
	var near int
	switch {
	case c.Node != "" && e.Node == c.Node:
		near = 0
	case c.Zone != "" && e.Zone == c.Zone:
		near = 1
	default:
		return 2
	}
	if mix(hash(c.ID)+1)%100 < uint64(e.SpillPercent) {
		return 3
	}
	return near
}

// hash is FNV-1a followed by mix. Clients and control planes of different
// releases must agree on it, so it can never change.
func hash(text string) uint64 {
	h := uint64(14695981039346656037)
	for i := range len(text) {
		h = (h ^ uint64(text[i])) * 1099511628211
	}
	return mix(h)
}

// mix is the SplitMix64 finalizer. It spreads names that differ in one digit.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

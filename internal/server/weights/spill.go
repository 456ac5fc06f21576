package weights

import (
	"math"

	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// spillAbove is how many times its share of clients a server may have before local ones spill over.
	spillAbove = 1.5
	// fewClients is a number of near clients that any server can carry.
	fewClients = 10
	// spillStep keeps the percentage from changing with every client that connects.
	spillStep = 5
)

// Spill sets each endpoint's SpillPercent. local lists the clients with local
// affinity, and total counts all clients. It goes by where clients are and not
// by their load, so its own effect never feeds back into it.
func Spill(endpoints []*balancer.Endpoint, local []balancer.Client, total int) {
	var serving []*balancer.Endpoint
	var weights float64
	for _, e := range endpoints {
		e.SpillPercent = 0
		if e.Health == balancer.Healthy {
			serving, weights = append(serving, e), weights+float64(e.Weight)
		}
	}
	places := map[balancer.Client]float64{}
	for _, c := range local {
		c.ID = ""
		places[c]++
	}
	near, anywhere := map[*balancer.Endpoint]float64{}, float64(total)
	for place, clients := range places {
		nearest := nearestTo(place, serving)
		var sum float64
		for _, e := range nearest {
			sum += float64(e.Weight)
		}
		for _, e := range nearest {
			near[e] += clients * float64(e.Weight) / sum
		}
		if len(nearest) > 0 {
			anywhere -= clients
		}
	}
	for _, e := range serving {
		room := max((spillAbove*float64(total)-anywhere)*float64(e.Weight)/weights, fewClients)
		if near[e] > room {
			e.SpillPercent = uint32(math.Ceil(100*(1-room/near[e])/spillStep)) * spillStep
		}
	}
}

func nearestTo(c balancer.Client, endpoints []*balancer.Endpoint) []*balancer.Endpoint {
	var onNode, inZone []*balancer.Endpoint
	for _, e := range endpoints {
		if c.Node != "" && e.Node == c.Node {
			onNode = append(onNode, e)
		} else if c.Zone != "" && e.Zone == c.Zone {
			inZone = append(inZone, e)
		}
	}
	if len(onNode) > 0 {
		return onNode
	}
	return inZone
}

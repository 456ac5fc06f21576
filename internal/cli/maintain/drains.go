package maintain

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube/policy"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// ownDrain is a drain that this roll made. The zero value is none.
type ownDrain struct {
	key    string
	record policy.Drain
}

// follow forgets a drain that someone has lifted or taken over. If a foreign edit has only made its record
// lapse, it restores that: the roll has been looking at every renewal, so it knows the drain to be the same.
func (d *ownDrain) follow(p *policy.Policy) {
	if record, recorded := p.Records.Drains[d.key]; !p.Servers[d.key].Drain || recorded && record != d.record {
		*d = ownDrain{}
	} else {
		p.Drain(d.key, d.record)
	}
}

// entryFor returns the policy's entry in which a roll drains a server, or "" if others' drains fill them all.
// It prefers the host, since "apilb drain" uses the whole address. Had they one entry, an earlier
// release's drain would find nothing to write, and the roll would lift it unawares.
func entryFor(p *policy.Policy, s *apilbv1.ServerStatus, all []*apilbv1.ServerStatus) string {
	host := address.HostOf(s.GetName())
	shared := slices.ContainsFunc(all, func(other *apilbv1.ServerStatus) bool {
		return other.GetName() != s.GetName() && slices.Contains(keysOf(other), host)
	})
	switch {
	case !shared && !p.Servers[host].Drain:
		return host
	case !p.Servers[s.GetName()].Drain:
		return s.GetName()
	default:
		return ""
	}
}

func keysOf(s *apilbv1.ServerStatus) []string { return policy.Keys(s.GetName(), s.GetNode()) }

func drained(p *policy.Policy, s *apilbv1.ServerStatus) bool {
	_, is := p.For(s.GetName(), s.GetNode())
	return is
}

// foreignDrain describes a drain of the server that no roll made, or returns "".
func foreignDrain(p *policy.Policy, s *apilbv1.ServerStatus) string {
	for _, key := range keysOf(s) {
		if record := p.Records.Drains[key]; p.Servers[key].Drain && !record.Roll {
			return DescribeDrain(record.Owner, record.Reason)
		}
	}
	return ""
}

// DescribeDrain returns words such as "drained by ann (a new disk)".
func DescribeDrain(owner, reason string) string {
	text := "drained by " + cmp.Or(owner, "someone who is not on record")
	if reason != "" {
		text += fmt.Sprintf(" (%s)", reason)
	}
	return text
}

// ServingUnder returns the healthy servers that a policy does not drain, sorted.
func ServingUnder(p *policy.Policy, all []*apilbv1.ServerStatus) []string {
	var names []string
	for _, s := range all {
		if !drained(p, s) && s.GetHealth() == apilbv1.Health_HEALTH_HEALTHY {
			names = append(names, s.GetName())
		}
	}
	slices.Sort(names)
	return names
}

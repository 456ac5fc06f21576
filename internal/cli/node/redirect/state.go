package redirect

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
)

// State is what the kernel holds.
type State struct {
	// InForce says that the rule has not lapsed.
	InForce bool
	// Unreached are the pods whose last try did not get to the proxy.
	Unreached []netip.Addr
}

// Look reads the table. It is an error if there is none.
func Look(ctx context.Context, run Runner) (State, error) {
	ports, err := elements[uint16](ctx, run, "serving")
	if err != nil {
		return State{}, err
	}
	pods, err := elements[netip.Addr](ctx, run, "unreached")
	slices.SortFunc(pods, netip.Addr.Compare)
	return State{InForce: len(ports) > 0, Unreached: pods}, err
}

// elements lists a set that has a timeout.
func elements[T any](ctx context.Context, run Runner, set string) (values []T, err error) {
	out, err := run(ctx, "", "nft", "--json", "list", "set", "inet", Table, set)
	if err != nil {
		return nil, err
	}
	var listing struct {
		Nftables []struct {
			Set struct {
				Elem []struct{ Elem struct{ Val T } }
			}
		}
	}
	if err := json.Unmarshal([]byte(out), &listing); err != nil {
		return nil, fmt.Errorf("nft's listing of the set %s: %w", set, err)
	}
	for _, object := range listing.Nftables {
		for _, element := range object.Set.Elem {
			values = append(values, element.Elem.Val)
		}
	}
	return values, nil
}

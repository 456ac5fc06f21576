// Package policy is the operator's ConfigMap: the default affinity, weights and drains.
package policy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

const (
	// Name is the ConfigMap's.
	Name = "apilb-policy"
	// Key is the entry in it.
	Key = "policy.yaml"

	// DefaultWeight is the weight of a server that was given none.
	DefaultWeight = 100
	// MaxWeight is the highest weight. The lowest is 1.
	MaxWeight = 10000

	formatVersion = 1
	maxText       = 64 << 10
)

// Policy is the ConfigMap's content. The zero value asks for nothing.
type Policy struct {
	Version  int               `json:"version"`
	Affinity balancer.Affinity `json:"affinity,omitempty"`
	// Servers are keyed by advertised address, by host alone, or by node name.
	Servers map[string]Server `json:"servers,omitempty"`
	// Records are no part of the policy's text, so Parse and Marshal leave them out.
	Records Records `json:"-"`
}

// Server is what the policy says of one server.
type Server struct {
	// Weight is nil for the default.
	Weight *int `json:"weight,omitempty"`
	Drain  bool `json:"drain,omitempty"`
}

// ParseWeight reads a weight, and refuses one that is out of range.
func ParseWeight(text string) (uint32, error) {
	weight, err := strconv.ParseUint(strings.TrimSpace(text), 10, 31)
	if err != nil {
		return 0, fmt.Errorf("weight %q is not a whole number from 1 to %d", text, MaxWeight)
	}
	return uint32(weight), CheckWeight(int(weight))
}

// CheckWeight refuses a weight that is out of range.
func CheckWeight(weight int) error {
	if weight < 1 || weight > MaxWeight {
		return fmt.Errorf("weight %d is not from 1 to %d; to send a server nothing, drain it", weight, MaxWeight)
	}
	return nil
}

// Parse reads and checks a policy. It refuses unknown fields, which are likely misspelt.
func Parse(text string) (Policy, error) {
	if len(text) > maxText {
		return Policy{}, fmt.Errorf("larger than the limit of %d KiB", maxText>>10)
	}
	clean, err := textfile.Clean([]byte(text))
	if err != nil {
		return Policy{}, err
	}
	var in Policy
	if err := textfile.Decode(clean, &in, true); err != nil {
		return Policy{}, fmt.Errorf("%w; the fields are version, affinity and servers, and a server's are weight and drain", err)
	}
	switch {
	case in.Version == 0:
		return Policy{}, errors.New(`version: missing; add the line "version: 1"`)
	case in.Version != formatVersion:
		return Policy{}, fmt.Errorf("version: %d is not known to this release, which reads version %d", in.Version, formatVersion)
	case len(in.Servers) > snapshot.MaxMembers:
		return Policy{}, fmt.Errorf("servers: more than the limit of %d", snapshot.MaxMembers)
	}
	p := Policy{Version: formatVersion, Servers: map[string]Server{}}
	if err := p.Affinity.Set(string(in.Affinity)); err != nil {
		return Policy{}, fmt.Errorf("affinity: %w", err)
	}
	for _, written := range slices.Sorted(maps.Keys(in.Servers)) {
		server := in.Servers[written]
		key, err := ParseServer(written)
		if _, twice := p.Servers[key]; twice {
			err = errors.New("listed twice")
		} else if err == nil && server.Weight != nil {
			err = CheckWeight(*server.Weight)
		}
		if err != nil {
			return Policy{}, fmt.Errorf("servers[%q]: %w", written, err)
		}
		p.Servers[key] = server
	}
	return p, nil
}

// ParseServer returns the canonical key for a server's address, URL, host or node name.
func ParseServer(text string) (string, error) {
	if key, err := address.HostOrHostPort(text); err == nil {
		return key, nil
	}
	server, err := address.ParseServer(text)
	return server.HostPort, err
}

// Keys returns the keys that name a server, the most exact first.
func Keys(name, node string) []string {
	keys := []string{name, address.HostOf(name)}
	if node != "" {
		keys = append(keys, node)
	}
	return keys
}

// For returns what applies to the server with an advertised address and a node.
// Any entry that names it may drain it. The weight is zero if none gives one.
func (p Policy) For(name, node string) (weight uint32, drain bool) {
	for _, key := range Keys(name, node) {
		server := p.Servers[key]
		drain = drain || server.Drain
		if server.Weight != nil {
			weight = cmp.Or(weight, uint32(*server.Weight)) //nolint:gosec // Parse checked the range.
		}
	}
	return weight, drain
}

// Marshal returns the policy's text, without entries that ask for nothing.
func (p Policy) Marshal() (string, error) {
	p.Version, p.Servers = formatVersion, maps.Clone(p.Servers)
	maps.DeleteFunc(p.Servers, func(_ string, s Server) bool { return s == Server{} })
	text, err := yaml.Marshal(p)
	return string(text), err
}

// Package discovery finds which servers exist. Whether they work is for package health.
package discovery

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// Member is one server, as a source describes it.
type Member struct {
	// Address is the advertised "host:port", in canonical spelling.
	Address string
	// Node, Zone and Weight are zero if the source does not know them.
	Node, Zone string
	Weight     uint32
}

// Source calls update with all the members, at the start and when they may
// have changed, until ctx ends. It logs its errors to the context's logger, and
// keeps trying. The consumer ignores an empty list.
type Source func(ctx context.Context, update func([]Member))

// Kind names a source. A pointer to it is a command-line flag value.
type Kind string

// The sources of apiservers.
const (
	KindEndpointSlice Kind = "endpointslice"
	KindLease         Kind = "lease"
	KindStatic        Kind = "static"
	KindDNS           Kind = "dns"
)

// Choices lists the kinds, for help texts and errors.
const Choices = "endpointslice, lease, static, dns"

// String returns the kind's name.
func (k Kind) String() string { return string(k) }

// Type names the flag's value in help texts.
func (*Kind) Type() string { return "source" }

// Set parses a kind in any letter case.
func (k *Kind) Set(text string) error {
	kind := Kind(strings.ToLower(strings.TrimSpace(text)))
	if !slices.Contains([]Kind{KindEndpointSlice, KindLease, KindStatic, KindDNS}, kind) {
		return fmt.Errorf("unknown discovery source %q: choose one of %s", text, Choices)
	}
	*k = kind
	return nil
}

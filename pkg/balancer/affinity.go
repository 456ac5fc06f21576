package balancer

import (
	"fmt"
	"slices"
	"strings"
)

// Affinity is how a client chooses among equally healthy servers. The zero
// value leaves the choice to the control plane, and acts as AffinityClient
// where there is none. A pointer to it is a command-line flag value.
type Affinity string

const (
	// AffinityClient keeps a client on one server, chosen by weighted
	// rendezvous hashing of its ID.
	AffinityClient Affinity = "client"
	// AffinityNone chooses anew for each request: the better of two weighted draws.
	AffinityNone Affinity = "none"
	// AffinityLocal prefers a server on the client's node, then one in its
	// zone, and otherwise acts as AffinityClient.
	AffinityLocal Affinity = "local"
	// AffinityResource keeps each of a client's API resources on one server.
	AffinityResource Affinity = "resource"
)

// AffinityChoices lists the modes, with commas, for help texts and errors.
func AffinityChoices() string { return "client, none, local, resource" }

// ParseAffinity reads a mode in any letter case. Blank text gives the zero value.
func ParseAffinity(text string) (Affinity, error) {
	a := Affinity(strings.ToLower(strings.TrimSpace(text)))
	if !slices.Contains([]Affinity{"", AffinityClient, AffinityNone, AffinityLocal, AffinityResource}, a) {
		return "", fmt.Errorf("unknown affinity %q: choose one of %s", text, AffinityChoices())
	}
	return a, nil
}

// String returns the mode's name.
func (a Affinity) String() string { return string(a) }

// Set parses a flag's value, as ParseAffinity does.
func (a *Affinity) Set(text string) error {
	parsed, err := ParseAffinity(text)
	if err == nil {
		*a = parsed
	}
	return err
}

// Type names the flag's value in help texts.
func (*Affinity) Type() string { return "mode" }

package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// Unmatched returns a warning for each entry that asks for something and names none of
// the servers, which are given as a map from advertised address to node. With no
// servers it returns none, since nothing is known yet.
func (p Policy) Unmatched(nodes map[string]string) []string {
	if len(nodes) == 0 {
		return nil
	}
	unmatched := maps.Clone(p.Servers)
	maps.DeleteFunc(unmatched, func(_ string, s Server) bool { return s == Server{} })
	for name, node := range nodes {
		for _, key := range Keys(name, node) {
			delete(unmatched, key)
		}
	}
	var warnings []string
	for _, key := range slices.Sorted(maps.Keys(unmatched)) {
		next := "Correct it, or remove it if the server is gone."
		for _, name := range slices.Sorted(maps.Keys(nodes)) {
			if resembles(key, name, nodes[name]) {
				next = fmt.Sprintf("Did you mean %q?", name)
				break
			}
		}
		warnings = append(warnings, fmt.Sprintf("The policy's entry %q matches no server, so it has no effect. %s", key, next))
	}
	return warnings
}

// resembles reports a key that would name the server but for its port, or for an IPv6 address's brackets.
func resembles(key, name, node string) bool {
	host := address.HostOf(key)
	return host != "" && (host == address.HostOf(name) || host == node) || key == strings.NewReplacer("[", "", "]", "").Replace(name)
}

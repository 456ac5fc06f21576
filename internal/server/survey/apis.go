package survey

import (
	"encoding/json"
	"slices"
	"strings"

	"k8s.io/client-go/kubernetes/scheme"
)

// apisPath is an index of what this process serves, which every user may read. /apis will not do: it
// lists the cluster's APIServices, and one server that starts without a group deletes that for all.
const apisPath = "/openapi/v3"

// apisIn returns the built-in API group versions in the index, sorted. CRDs and aggregated APIs are
// left out, since they come and go with no restart, and each server learns of that in its own time.
func apisIn(r reply) []string {
	var index struct {
		Paths map[string]struct{} `json:"paths"`
	}
	if json.Unmarshal(r.body, &index) != nil {
		return nil
	}
	var found []string
	for path := range index.Paths {
		switch parts := strings.Split(path, "/"); {
		case len(parts) == 2 && parts[0] == "api":
			found = append(found, parts[1])
		case len(parts) == 3 && parts[0] == "apis" && builtIn(parts[1]):
			found = append(found, parts[1]+"/"+parts[2])
		}
	}
	slices.Sort(found)
	return found
}

// builtIn cannot go by the suffix, since CRDs and aggregated APIs also use k8s.io.
func builtIn(group string) bool {
	// These two have clients of their own, outside client-go.
	return scheme.Scheme.IsGroupRegistered(group) || group == "apiextensions.k8s.io" || group == "apiregistration.k8s.io"
}

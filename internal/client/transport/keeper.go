package transport

import (
	"net/http"
	"net/url"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/pool"
)

// keeper is what a server hands the requests for a resource to.
type keeper uint8

const (
	// stranger is an aggregated API that may do anything, or a keeper that could not be found out.
	stranger keeper = iota
	// registry is the apiserver library's, which keeps custom resources too. It checks
	// versions and UIDs, names the object in a 404, and gives discovery a storage version.
	registry
	// nobody means that the server lacks the resource.
	nobody
)

type knownKeeper struct {
	keeper keeper
	at     time.Time
}

// keeper asks the server's discovery, which every user may read.
func (c *call) keeper(s *pool.Server) keeper {
	key := c.versioned()
	if found, known := c.balancer.keepers.Get(key); known && time.Since(found.(knownKeeper).at) < standsFor {
		return found.(knownKeeper).keeper
	}
	group, name, _ := strings.Cut(c.resource, "/")
	resp, body, err := c.aside(c.req.Context(), s, "/apis/"+group+"/"+c.version, url.Values{}, "application/json")
	var list metav1.APIResourceList
	if (resp == nil || resp.StatusCode != http.StatusNotFound) && (err != nil || formatOf(resp).Decode(body, &list) != nil) {
		return stranger
	}
	for _, r := range list.APIResources {
		if r.Name == name {
			found := knownKeeper{stranger, time.Now()}
			if r.StorageVersionHash != "" {
				found.keeper = registry
			}
			c.balancer.keepers.Add(key, found)
			return found.keeper
		}
	}
	return nobody
}

// unrouted reports whether a 404 that names no object shows that the write reached nothing.
func (c *call) unrouted(refuser *pool.Server) bool {
	return !c.custom() || c.keeper(refuser) != stranger
}

package session

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/pkg/balancer"
)

// A server starts its cache of a custom resource at the first request for it, and cannot resume a watch from any
// version before that. So the other servers are asked early, and the watch is kept past the start of their caches.

// InUseFor outlasts a reflector's longest watch, so a resource that is in use is asked for within it.
const InUseFor = 15 * time.Minute

// cacheStart is what is known of one process's cache of one resource.
type cacheStart struct {
	// started is true once the server has answered. version is at or after the start, or zero if it would not say.
	started bool
	version uint64
	// retry is when to ask again, after a pause that doubles.
	retry time.Time
	pause time.Duration
}

// ColdServers returns the fit servers that may lack a cache of the resource. The caller is to ask them, and nobody else does for a time.
func (s *Session) ColdServers(now time.Time, req *apirequest.Request, servers Servers) []Server {
	if !req.Custom() || !req.Listable() || !servers.Several() {
		return nil
	}
	return slices.DeleteFunc(servers.All(), func(server Server) bool {
		caches := &s.peer(server).process.caches
		start, _ := caches.get(req.VersionedResource())
		if server.Health() >= balancer.Standby || start.started || now.Before(start.retry) {
			return true
		}
		pause := min(max(2*start.pause, time.Second), InUseFor)
		caches.put(req.VersionedResource(), cacheStart{retry: now.Add(pause), pause: pause})
		return false
	})
}

// LearnCache takes the version of a server's cache.
func (s *Session) LearnCache(server Server, req *apirequest.Request, version uint64) {
	s.peer(server).process.caches.put(req.VersionedResource(), cacheStart{started: true, version: version})
}

// ResumableFrom returns a version from which every server that has been asked can resume a watch of the resource.
func (s *Session) ResumableFrom(req *apirequest.Request) (version uint64) {
	for server := range s.peers {
		start, _ := s.peer(server).process.caches.get(req.VersionedResource())
		version = max(version, start.version)
	}
	return version
}

// ForgetCaches follows a sign that the servers have dropped them, as all do when the definition changes.
func (s *Session) ForgetCaches(req *apirequest.Request) {
	for server := range s.peers {
		s.peer(server).process.caches.remove(req.VersionedResource())
	}
}

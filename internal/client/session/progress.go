package session

import (
	"cmp"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/pkg/balancer"
)

// A server's cache of one resource may stall, and its watches then look just like quiet ones. Only a second
// watch on another server can tell. A caller may have thousands of watches of a resource, so they share what each learns.

const (
	// ComparisonTime outlasts a second watch.
	ComparisonTime = 4 * time.Second
	// roundTime is how long after the first comparison of a resource the others belong to the same round.
	roundTime = 30 * time.Second
)

// cache names one of a server's.
type cache struct{ resource, version string }

// progress is what a server's watches have shown of one cache.
type progress struct {
	// version is the newest that they have brought, and seen when they last brought any.
	version uint64
	seen    time.Time
	// moving is a time after which the cache has moved on.
	moving time.Time
}

// comparison is what the other servers have shown of one resource.
type comparison struct {
	// began is when the first of the latest round did, and asked is the server that was last asked.
	began time.Time
	asked Server
	// version is the newest that one had reached at that time.
	version uint64
	at      time.Time
}

func (s *Session) progress(now time.Time, server Server, req *apirequest.Request) *progress {
	all, key := &s.peer(server).progress, cache{req.Resource, req.Version}
	p, known := all.get(key)
	if !known {
		p = &progress{seen: now, moving: now}
		all.put(key, p)
	}
	return p
}

// LearnProgress takes the version of an event or a bookmark that the server has sent.
func (s *Session) LearnProgress(now time.Time, server Server, req *apirequest.Request, version uint64) {
	p := s.progress(now, server, req)
	if version > p.version {
		// A bookmark may be a minute late with its news.
		p.version, p.moving = version, p.seen
		s.earlyBudget.Earn()
	}
	p.seen = now
}

// FreshAt returns the last time at which a watch on the server, which is at that version, is known to have missed nothing.
func (s *Session) FreshAt(now time.Time, server Server, req *apirequest.Request, version uint64) time.Time {
	moving, other := s.progress(now, server, req).moving, s.resource(req).comparison
	if other.version <= version && other.at.After(moving) {
		return other.at
	}
	return moving
}

// ComparisonOverAt returns when the first comparison of the latest round is over. Its result may spare the other watches theirs.
func (s *Session) ComparisonOverAt(req *apirequest.Request) time.Time {
	return s.resource(req).comparison.began.Add(ComparisonTime)
}

// PayEarlyComparison reports whether a busy watch that has fallen silent may be compared at once.
func (s *Session) PayEarlyComparison() bool {
	paid := s.earlyBudget.Spend()
	if paid {
		s.earlyBudget.Settle(1, false)
	}
	return paid
}

// BeginComparison returns the server to compare a watch with, or nil if no other works. They take turns, since two may be stale.
func (s *Session) BeginComparison(now time.Time, own Server, req *apirequest.Request, servers Servers) Server {
	c := &s.resource(req).comparison
	unfit := func(other Server) bool { return other == own || s.Rank(now, other) >= balancer.Standby }
	other := cmp.Or(servers.Pick(func(other Server) bool { return unfit(other) || other == c.asked }), servers.Pick(unfit))
	c.asked = other
	if now.Sub(c.began) > roundTime {
		c.began = now
	}
	return other
}

// LearnComparison takes the version that another server had reached, with no event on the way there.
func (s *Session) LearnComparison(now time.Time, req *apirequest.Request, version uint64) {
	c := &s.resource(req).comparison
	c.version, c.at = version, now
}

// LearnStale takes a server whose watch has not brought an event that another server had.
func (s *Session) LearnStale(now time.Time, server Server, req *apirequest.Request) {
	s.avoidHalfWorking(now, server, req, "stale", "its watch lacks events that another server has")
}

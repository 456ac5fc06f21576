package session

import (
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
)

// When etcd is restored from a snapshot, its revision goes back. A server accepts a watch from a later one, and
// sends nothing until etcd has got that far again. All the servers restart in a restore, so
// it is enough to look once for each resource and process, however many watches there are.

// lostFor outlasts a reflector's longest pause before it lists again.
const lostFor = 2 * time.Minute

// revision is how far one process has got with one resource.
type revision struct {
	// reached is the newest version that it is known to have had.
	reached uint64
	// asked is when the last read of etcd's revision that succeeded began, and asking whether one is under way.
	asked  time.Time
	asking bool
}

func (s *Session) revision(server Server, req *apirequest.Request) *revision {
	revisions := &s.peer(server).process.revisions
	r, known := revisions.get(req.Resource)
	if !known {
		r = &revision{}
		revisions.put(req.Resource, r)
	}
	return r
}

// LearnReached takes a version that the server has sent.
func (s *Session) LearnReached(server Server, req *apirequest.Request, version uint64) {
	r := s.revision(server, req)
	r.reached = max(r.reached, version)
}

// Comparison is how a watch's version stands to etcd's revision.
type Comparison uint8

const (
	// Reached versions are etcd's, or older.
	Reached Comparison = iota
	// Lost versions are from before a restore. AsksLostVersion reports them from now on.
	Lost
	// Ask means that this watch must read the revision, and then call LearnRevision.
	Ask
	// Asking means that another watch is doing so.
	Asking
)

// Compare judges the version that a watch has been at since the given time.
func (s *Session) Compare(now time.Time, server Server, req *apirequest.Request, version uint64, since time.Time) Comparison {
	switch r := s.revision(server, req); {
	case version <= r.reached:
		return Reached
	case !r.asked.Before(since):
		resource := s.resource(req)
		resource.lost.put(version, now)
		resource.floor = nil
		return Lost
	case r.asking:
		return Asking
	default:
		r.asking = true
		return Ask
	}
}

// LearnRevision takes the result of a read that began at the given time. It is zero if the read failed.
func (s *Session) LearnRevision(server Server, req *apirequest.Request, asked time.Time, etcd uint64) {
	r := s.revision(server, req)
	r.asking = false
	if etcd != 0 {
		r.reached, r.asked = max(r.reached, etcd), asked
	}
}

// AsksLostVersion reports whether a read asks for such a version. A server would wait for it, and client-go would try ten times.
func (s *Session) AsksLostVersion(now time.Time, req *apirequest.Request) bool {
	at, found := s.resource(req).lost.get(apirequest.Revision(req.Query.Get("resourceVersion")))
	return found && now.Sub(at) < lostFor
}

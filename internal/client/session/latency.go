package session

import (
	"net/url"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/detector"
)

const (
	// OverdueFactor is how many times the usual work makes a request overdue, after two round trips in which TCP mends most losses.
	OverdueFactor = 3
	// minOverdue is the least that is allowed for the work, and firstOverdue what is for a kind that has not been seen.
	minOverdue, firstOverdue = 100 * time.Millisecond, 200 * time.Millisecond
	// compareEvery is how often a GET that is always slow is hedged early. A
	// caller that started on a slow server could not learn of it otherwise.
	compareEvery = 15 * time.Second
)

// Kind groups requests that should take about as long as each other.
type Kind struct {
	NeedsEtcd bool
	class     apirequest.Class
	// name is the resource, or for a list its path and selectors.
	name string
}

// KindOf describes a request that is sent with that query.
func KindOf(req *apirequest.Request, query url.Values) Kind {
	k := Kind{NeedsEtcd: req.NeedsEtcd(query), class: req.Class, name: req.Resource}
	switch req.Class {
	case apirequest.List:
		k.name = req.Path + "?" + req.Query.Get("labelSelector") + "&" + req.Query.Get("fieldSelector") + "&" + req.Query.Get("limit")
	case apirequest.Watch:
		// One from the present waits for the cache to catch up with etcd.
		k.NeedsEtcd = query.Get("resourceVersion") == ""
	default:
	}
	return k
}

// latencies remembers how long servers work on each kind of request, beyond their round trip.
type latencies struct {
	usual    recent[Kind, detector.Median]
	compared time.Time
}

// Overdue returns when a request of the kind is far slower than usual, and whether it has been timed before. rtt is zero if it is unknown.
func (s *Session) Overdue(now time.Time, k Kind, rtt time.Duration) (after time.Duration, known bool) {
	usual, known := s.usual.get(k)
	switch {
	case !known:
		return 2*rtt + firstOverdue, false
	case k.class == apirequest.Get && usual.Value() > minOverdue && rtt != 0 && now.Sub(s.compared) > compareEvery:
		s.compared = now
		return 2*rtt + minOverdue/2, true
	}
	return 2*rtt + max(OverdueFactor*usual.Value(), minOverdue), true
}

// LearnHedge puts off the next early hedge, since this one compares the servers too.
func (s *Session) LearnHedge(now time.Time) { s.compared = now }

// LearnLatency takes a server's time, beyond its round trip. It forgets the past when a hedge has shown that it need not be so.
func (s *Session) LearnLatency(k Kind, work time.Duration, farSooner bool) {
	usual, _ := s.usual.get(k)
	if farSooner {
		usual = detector.Median{}
	}
	usual.Add(max(work, 0))
	s.usual.put(k, usual)
}

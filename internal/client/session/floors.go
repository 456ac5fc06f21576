package session

import (
	"maps"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/detector"
)

// floor keeps a resource's cached reads (resourceVersion=0) from going back in time, or missing the caller's own writes.
//
// The first cached read of a resource or object is sent as a consistent one,
// which is newer than all that went before. Later ones ask for "not older than"
// the newest version that the caller has seen or written of that resource, which any
// server's cache serves once it has caught up. This needs no extra request and
// no extra permission, and does not depend on noticing that the caller moved.
type floor struct {
	version uint64
	// all and objects say for what a cache at version is known to be new enough.
	all     bool
	objects recent[string, bool]
	// unknowns counts answers whose version is unknown, such as a 404.
	unknowns uint64
}

// learn takes an answer's version, and reports whether it had one. If not, the next
// cached read of the object, or of any if that is empty, is a consistent one.
func (f *floor) learn(object, version string) bool {
	if revision := apirequest.Revision(version); revision != 0 {
		f.version = max(f.version, revision)
		return true
	}
	f.unknowns++
	f.all = false
	f.objects.remove(object)
	if object == "" {
		f.objects = recent[string, bool]{}
	}
	return false
}

// Read is how one read is to be sent.
type Read struct {
	req *apirequest.Request
	// Rewritten is true if the read asks for notOlderThan or, if that is zero, is sent as a consistent one.
	Rewritten    bool
	notOlderThan uint64
	// paged keeps the caller's limit.
	paged bool
	// floor and unknowns are as the read found them.
	floor    *floor
	unknowns uint64
}

// PlanRead returns how to send a read. While no server has etcd, a cached one is sent as it is.
func (s *Session) PlanRead(now time.Time, req *apirequest.Request) Read {
	read, r := Read{req: req}, s.resource(req)
	cached := req.Cached() && req.Class != apirequest.Stream && !s.AllowStaleReads
	if r.floor == nil && cached {
		r.floor = &floor{}
	}
	if r.floor == nil {
		return read
	}
	read.floor, read.unknowns, read.Rewritten = r.floor, r.floor.unknowns, cached && !s.EtcdDown(now)
	if known, _ := r.floor.objects.get(req.Object); read.Rewritten && (known || r.floor.all) {
		read.notOlderThan = r.floor.version
	}
	return read
}

// AsAsked returns a plan that sends the caller's own query.
func (r Read) AsAsked() Read {
	r.Rewritten, r.notOlderThan = false, 0
	return r
}

// Query returns the query to send, which must not be changed. Only a first attempt uses the floor:
// it may be waiting on a cache that will never get there, as after etcd is restored from a backup.
func (r Read) Query(first bool) url.Values {
	if !r.Rewritten {
		return r.req.Query
	}
	query := maps.Clone(r.req.Query)
	query.Del("resourceVersion")
	if r.req.Class == apirequest.Watch {
		return query
	}
	query.Del("resourceVersionMatch")
	if r.req.Class == apirequest.List && !r.paged && r.req.CacheIgnoresLimit() {
		// Keeping it would turn each informer's one list into many pages from etcd.
		query.Del("limit")
	}
	if first && r.notOlderThan != 0 {
		query.Set("resourceVersion", strconv.FormatUint(r.notOlderThan, 10))
		if r.req.Class == apirequest.List {
			query.Set("resourceVersionMatch", "NotOlderThan")
		}
	}
	return query
}

// Consistent returns a plan to send in place of one that failed only because it was rewritten, and reports whether this one did.
func (r Read) Consistent(code int, source apirequest.Source) (_ Read, again bool) {
	// The cache has not reached the floor.
	behind := code == http.StatusGatewayTimeout && r.notOlderThan != 0
	// A cache that is starting passes a list on to etcd only if it has a limit.
	starting := r.Rewritten && !r.paged && code == http.StatusTooManyRequests && source != apirequest.OwnLoad && r.req.Query.Has("limit")
	r.notOlderThan, r.paged = 0, r.paged || starting
	return r, behind || starting
}

// HasFloor reports whether the versions in a resource's answers are worth finding.
func (s *Session) HasFloor(req *apirequest.Request) bool { return s.resource(req).floor != nil }

// LearnRead takes the answer to a read that was sent with that query. The version is empty if it has none.
func (s *Session) LearnRead(read Read, sent url.Values, code int, version string) {
	r, object := s.resource(read.req), read.req.Object
	usedFloor, succeeded := read.notOlderThan != 0 && sent.Has("resourceVersion"), code < http.StatusBadRequest
	switch f := r.floor; {
	case f == nil:
	case usedFloor && code == http.StatusGatewayTimeout, read.notOlderThan != 0 && !usedFloor && succeeded:
		// The cache gave up, or a consistent hedge outran it. It may never get that far.
		r.floor = nil
	case code == http.StatusNotFound:
		// The object was deleted at some version that the answer does not name.
		f.learn(object, "")
	case !succeeded || !f.learn(object, version):
	case f != read.floor || f.unknowns != read.unknowns || sent.Get("resourceVersion") != "" || sent.Has("continue"):
		// The read was not consistent, or something unknown has been seen since it began.
	case object == "":
		f.all = true
	default:
		f.objects.put(object, true)
	}
}

// LearnWrite takes the version of a write that may have been applied, which is empty if it is unknown.
func (s *Session) LearnWrite(req *apirequest.Request, version string) {
	if f := s.resource(req).floor; f != nil && !req.Connects() && req.Method != http.MethodGet {
		f.learn(req.Object, version)
	}
}

// LearnEvent takes the version of a watch's event.
func (s *Session) LearnEvent(req *apirequest.Request, version string) {
	if f := s.resource(req).floor; f != nil {
		f.learn("", version)
	}
}

// EtcdDown reports whether every server has just been found to be without etcd.
func (s *Session) EtcdDown(now time.Time) bool { return now.Before(s.etcdDownUntil) }

// LearnEtcdDown takes the finding that some server is alive, and none is ready.
func (s *Session) LearnEtcdDown(now time.Time) { s.etcdDownUntil = now.Add(detector.Routine) }

// LearnEtcdUp takes an answer from the server's storage.
func (s *Session) LearnEtcdUp(server Server) {
	s.etcdDownUntil, s.peer(server).lateUntil = time.Time{}, time.Time{}
}

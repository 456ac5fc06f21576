package transport

import (
	"maps"
	"net/http"
	"net/url"
	"strconv"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/lru"

	"github.com/apilb/apilb/internal/client/wire"
)

// Bounds on what is remembered. Forgetting is safe: it costs a consistent read.
const (
	maxResources = 4096
	maxObjects   = 4096
)

// floors keeps cached reads (resourceVersion=0) from going back in time, or missing the client's own writes.
//
// The first cached read of a resource or object is sent as a consistent one,
// which is newer than all that went before. Later ones ask for "not older than"
// the newest version that the client has seen or written of that resource, which any
// server's cache serves once it has caught up. This needs no extra request and
// no extra permission, and does not depend on noticing that the client moved.
//
// A nil *floors lets every read through as it is.
type floors struct {
	mu         sync.Mutex
	byResource *lru.Cache // of *floor
}

// floor exists once a resource has had a cached read.
type floor struct {
	version uint64
	// all and objects say for what a cache at version is known to be new enough.
	all     bool
	objects *lru.Cache
	// doubts counts answers whose version is unknown, such as a 404.
	doubts uint64
}

// guard rewrites one read, and learns from its answer.
type guard struct {
	floors *floors
	call   *call
	// cached is true if the read must be rewritten, to floor or, if that is
	// empty, to a consistent read.
	cached bool
	floor  string
	// paged keeps the caller's limit.
	paged bool
	// entry and doubts are as the read found them.
	entry  *floor
	doubts uint64
}

func (f *floors) guard(c *call) guard {
	if f == nil || c.resource == "" || c.class == classStream {
		return guard{}
	}
	g := guard{floors: f, call: c, cached: c.cached()}
	f.mu.Lock()
	defer f.mu.Unlock()
	if g.entry = f.of(c.resource); g.entry == nil {
		if !g.cached {
			return g
		}
		g.entry = &floor{objects: lru.New(maxObjects)}
		f.byResource.Add(c.resource, g.entry)
	}
	g.doubts = g.entry.doubts
	if _, known := g.entry.objects.Get(c.object); g.cached && (known || g.entry.all) {
		g.floor = strconv.FormatUint(g.entry.version, 10)
	}
	return g
}

// of returns a resource's floor, or nil.
func (f *floors) of(resource string) *floor {
	found, _ := f.byResource.Get(resource)
	entry, _ := found.(*floor)
	return entry
}

func (g guard) consistent() bool { return g.cached && g.floor == "" }

// guard returns the call's own. Without etcd, a cached read is sent as it is.
func (c *call) guard() guard {
	g := c.balancer.floors.guard(c)
	if g.cached && c.balancer.outage.known() {
		return g.unguarded()
	}
	return g
}

// unguarded returns a guard that only learns.
func (g guard) unguarded() guard {
	g.cached, g.floor = false, ""
	return g
}

// forget drops a resource's floor, which no cache may be able to reach.
func (f *floors) forget(resource string) {
	if f != nil {
		f.byResource.Remove(resource)
	}
}

// query returns the query to send, or nil for the caller's own. Only a first
// attempt uses the floor: it may be waiting on a cache that will never get
// there, as after etcd is restored from a backup.
func (g guard) query(first bool) url.Values {
	if !g.cached {
		return nil
	}
	query := maps.Clone(g.call.query)
	query.Del("resourceVersion")
	if g.call.class == classWatch {
		return query
	}
	query.Del("resourceVersionMatch")
	if g.call.class == classList && !g.paged && !pagesCachedLists(g.call.resource) {
		// A cache ignores the limit of a read at version 0. Keeping it would
		// turn each informer's one list into many pages from etcd.
		query.Del("limit")
	}
	if first && g.floor != "" {
		query.Set("resourceVersion", g.floor)
		if g.call.class == classList {
			query.Set("resourceVersionMatch", "NotOlderThan")
		}
	}
	return query
}

// pagesCachedLists reports the resources that have no watch cache by default.
func pagesCachedLists(resource string) bool {
	return resource == "/events" || resource == "events.k8s.io/events"
}

// update changes the resource's floor, if it has one.
func (g guard) update(change func(*floor)) {
	if g.floors == nil {
		return
	}
	g.floors.mu.Lock()
	defer g.floors.mu.Unlock()
	if f := g.floors.of(g.call.resource); f != nil {
		change(f)
	}
}

// sawStatus learns from an error answer to the given query.
func (g guard) sawStatus(status int, query url.Values) {
	switch {
	case status == http.StatusNotFound:
		// The object was deleted at some version that the answer does not name.
		g.update(func(f *floor) { f.doubt(g.call.object) })
	case status == http.StatusGatewayTimeout && g.floor != "" && query.Has("resourceVersion"):
		g.floors.forget(g.call.resource)
	}
}

// sawData learns from the start of a good answer to the given query.
func (g guard) sawData(format wire.Format, head []byte, query url.Values) {
	if g.floor != "" && !query.Has("resourceVersion") {
		// A consistent hedge has outrun the cache, which may never get that far.
		g.floors.forget(g.call.resource)
	}
	if !g.tracked() {
		return
	}
	if query == nil {
		query = g.call.query
	}
	var text string
	if format != nil {
		text = format.Version(head)
	}
	g.update(func(f *floor) {
		if !f.raise(text) {
			f.doubt(g.call.object)
			return
		}
		if f != g.entry || f.doubts != g.doubts || query.Get("resourceVersion") != "" || query.Has("continue") {
			return
		}
		// The read was consistent, and nothing unknown has been seen since it began.
		if g.call.object == "" {
			f.all = true
			return
		}
		f.objects.Add(g.call.object, nil)
	})
}

func (g guard) tracked() (tracked bool) {
	g.update(func(*floor) { tracked = true })
	return tracked
}

// sawWrite learns from a write that may have been applied, and returns its outcome.
func (f *floors) sawWrite(c *call, out outcome) outcome {
	g := guard{floors: f, call: c}
	if c.upgrader || c.proxied() || c.req.Method == http.MethodGet || !g.tracked() {
		return out
	}
	var object metav1.PartialObjectMetadata
	if out.succeeded() && c.req.Method != http.MethodDelete && formatOf(out.resp) != nil {
		if body, err := readWhole(out.resp); err != nil {
			out.resp, out.err = nil, err
		} else if formatOf(out.resp).Decode(body, &object) != nil || object.DeletionTimestamp != nil {
			// A write that removes the last finalizer deletes the object, and answers with the version before.
			object.ResourceVersion = ""
		}
	}
	g.update(func(f *floor) {
		if !f.raise(object.ResourceVersion) {
			f.doubt(c.object)
		}
	})
	return out
}

// sawEvent learns from a watch event.
func (g guard) sawEvent(version string) {
	g.update(func(f *floor) {
		if !f.raise(version) {
			f.doubt("")
		}
	})
}

// raise reports whether the version is a number.
func (f *floor) raise(text string) bool {
	version := number(text)
	f.version = max(f.version, version)
	return version != 0
}

// doubt makes the next cached read of the object, or of any if it is empty, a consistent one.
func (f *floor) doubt(object string) {
	f.doubts++
	f.all = false
	if object == "" {
		f.objects.Clear()
	}
	f.objects.Remove(object)
}

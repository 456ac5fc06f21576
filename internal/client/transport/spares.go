package transport

import (
	"context"
	"errors"
	"maps"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// A server starts its cache of a custom resource at the first request for it, and cannot resume a watch from any
// version before that. So the other servers are asked early, and the watch is kept past the start of their caches.

// cacheStart is a version at or after the start of a cache, on one run of a server. It is zero if the server would not say.
type cacheStart struct {
	epoch, version uint64
	// retry is when to ask again, after a pause that doubles. It is zero once the server has said.
	retry time.Time
	pause time.Duration
}

// cacheStarts is those of one version of one resource.
type cacheStarts struct {
	mu       sync.Mutex
	byServer map[*pool.Server]cacheStart
}

func (c *call) cacheStarts() *cacheStarts {
	key := c.versioned()
	found, known := c.balancer.caches.Get(key)
	if !known {
		found = &cacheStarts{byServer: map[*pool.Server]cacheStart{}}
		c.balancer.caches.Add(key, found)
	}
	return found.(*cacheStarts)
}

// claim reports whether the server should be asked now, and keeps others from doing so for a time.
func (c *cacheStarts) claim(s *pool.Server, epoch uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	start, known := c.byServer[s]
	if !known || start.epoch != epoch {
		start = cacheStart{epoch: epoch}
	} else if start.retry.IsZero() || time.Now().Before(start.retry) {
		return false
	}
	start.pause = min(max(2*start.pause, time.Second), servedFor)
	start.retry = time.Now().Add(start.pause)
	c.byServer[s] = start
	return true
}

// warm starts the resource's cache on each fit server that may lack one, and returns a version from which all could resume.
func (c *call) warm(ctx context.Context) (version uint64) {
	if c.balancer.pool.Len() < 2 {
		return 0
	}
	starts := c.cacheStarts()
	var asking sync.WaitGroup
	for _, s := range c.balancer.pool.Servers() {
		if s.Health() >= balancer.Standby || !c.route.Reaches(s.Target()) || !starts.claim(s, c.balancer.runs.of(s)) {
			continue
		}
		asking.Go(func() {
			if version, err := c.cacheVersion(ctx, s); err == nil || errors.Is(err, errRefused) {
				starts.mu.Lock()
				defer starts.mu.Unlock()
				starts.byServer[s] = cacheStart{epoch: c.balancer.runs.of(s), version: version}
			}
		})
	}
	asking.Wait()
	starts.mu.Lock()
	defer starts.mu.Unlock()
	maps.DeleteFunc(starts.byServer, func(s *pool.Server, _ cacheStart) bool { return s.Forgotten() })
	for _, start := range starts.byServer {
		version = max(version, start.version)
	}
	return version
}

// cacheVersion waits for the server's cache to start, with a list that only a cache answers and that finds next to nothing.
func (c *call) cacheVersion(ctx context.Context, s *pool.Server) (uint64, error) {
	selector := c.query.Get("fieldSelector")
	if !strings.Contains(selector, "metadata.name") {
		selector = strings.TrimPrefix(selector+",metadata.name=apilb-none", ",")
	}
	for pause := 10 * time.Millisecond; ; pause *= 2 {
		version, err := c.listVersion(ctx, s, url.Values{"resourceVersion": {"0"}, "fieldSelector": {selector}})
		if !errors.Is(err, errStarting) || pause > time.Second || !sleep(ctx, pause) {
			return version, err
		}
	}
}

// warmFirst holds an informer's first list for a moment, so that its version is past the start of every cache.
func (c *call) warmFirst() {
	if !c.custom() || !c.listable() || !isTrue(c.query, "sendInitialEvents") && (c.class != classList || !c.cached()) {
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.warm(c.req.Context())
	}()
	select {
	case <-done:
	case <-time.After(detector.Quiet):
	}
}

// forgetCaches follows a sign that the servers have dropped them, as all do when the definition changes.
func (c *call) forgetCaches() { c.balancer.caches.Remove(c.versioned()) }

// checkSpares runs warm in the background.
func (w *watchBody) checkSpares() {
	result := make(chan uint64, 1)
	w.sparesDue, w.spared = nil, result
	go func() { result <- w.warm(w.ctx) }()
}

// passSpares gets the watch's version up to one that the other servers can resume from.
func (w *watchBody) passSpares(version uint64) {
	w.spared, w.sparesDue = nil, time.After(detector.Routine)
	// One try is enough, since it makes the server's regular bookmarks go that far too.
	if w.cursor.resumable() && number(w.cursor.version) < version && w.aimed < version && w.bookmarks == nil {
		w.aimed = version
		w.fetchBookmark(w.leg.attempt.server)
	}
}

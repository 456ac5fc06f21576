package transport

import (
	"errors"
	"math/rand/v2"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
)

// When etcd is restored from a snapshot, its revision goes back. A server accepts a watch from
// a later one, and sends nothing until etcd has got that far again. All the servers
// restart in a restore, so it is enough to look once for each resource and connection.

const (
	// aheadAfter is about how long a resumed watch may bring nothing before it is compared with etcd.
	aheadAfter = time.Second
	// voidFor outlasts a reflector's longest pause before it lists again.
	voidFor = 2 * time.Minute
)

// reach is a resource on one run of a server.
type reach struct {
	server   *pool.Server
	epoch    uint64
	resource string
}

// reached returns the newest version of the call's resource that the server is known to have had.
func (c *call) reached(s *pool.Server) uint64 {
	found, _ := c.balancer.reached.Get(reach{s, c.balancer.runs.of(s), c.resource})
	version, _ := found.(uint64)
	return version
}

func (c *call) noteReached(s *pool.Server, version uint64) {
	if version > c.reached(s) {
		c.balancer.reached.Add(reach{s, c.balancer.runs.of(s), c.resource}, version)
	}
}

// void is a version that a watch was at when etcd was restored.
type void struct {
	resource string
	version  uint64
}

// fromVoid reports whether the call asks for such a version. A server would wait for it, and client-go would try ten times.
func (c *call) fromVoid() bool {
	version := number(c.query.Get("resourceVersion"))
	if version == 0 {
		return false
	}
	found, known := c.balancer.voids.Get(void{c.resource, version})
	return known && time.Since(found.(time.Time)) < voidFor
}

// listsAhead reports whether a list asks for a version that etcd has not reached.
func (c *call) listsAhead(s *pool.Server) bool {
	version := number(c.query.Get("resourceVersion"))
	if c.class != classList || !c.listable() || version == 0 {
		return false
	}
	revision, err := c.revision(c.req.Context(), s)
	return err == nil && revision < version
}

// gone is the answer after which a reflector lists afresh.
func (c *call) gone() outcome {
	return c.ownAnswer(http.StatusGone, metav1.StatusReasonExpired, "etcd is behind this resource version, as after a restore; list again without it")
}

// suspectRestore has a leg compared with etcd, unless it brings an event first.
func (w *watchBody) suspectRestore() {
	if w.aheadDue = nil; w.listable() && w.cursor.resumable() {
		w.aheadDue = time.After(aheadAfter/2 + rand.N(aheadAfter)) //nolint:gosec // Spreads load; guards nothing.
	}
}

// compareWithEtcd starts that comparison in the background.
func (w *watchBody) compareWithEtcd() {
	w.aheadDue = nil
	server, version := w.leg.attempt.server, number(w.cursor.version)
	if w.leg.started || version <= w.reached(server) {
		return
	}
	result := make(chan comparison, 1)
	w.compared = result
	go func() {
		revision, err := w.revision(w.ctx, server)
		w.noteReached(server, revision)
		result <- comparison{version, revision, err}
	}()
}

// comparison is a watch's version, and etcd's revision at a later time.
type comparison struct {
	version, revision uint64
	err               error
}

// ahead reports whether the watch must end. Its caller will ask for the same version again, and be told that it is gone.
func (w *watchBody) ahead(c comparison) bool {
	if w.compared = nil; c.err != nil && !errors.Is(c.err, errRefused) {
		w.aheadPause = max(2*w.aheadPause, detector.Routine)
		w.aheadDue = time.After(w.aheadPause)
	}
	if c.err != nil || c.revision >= c.version {
		return false
	}
	w.balancer.options.Log.Info("Ending a watch, since etcd's revision has gone back", "resource", w.resource, "from", c.version, "to", c.revision)
	w.balancer.voids.Add(void{w.resource, c.version}, time.Now())
	w.balancer.floors.forget(w.resource)
	return true
}

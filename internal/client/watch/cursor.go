package watch

import (
	"maps"
	"math"
	"net/url"
	"strconv"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/wire"
)

// cursor is how far a watch has got, and so how to ask for the rest.
type cursor struct {
	start url.Values
	// deadline is when the caller's timeoutSeconds runs out, or zero.
	deadline time.Time
	// version is that of the last event, or empty while that says nothing of what is to come.
	version string
	// initial is true while the server is sending the objects that already
	// exist. They come in no order of version, so there is no resuming among them.
	initial bool
	// streamedList means that only a bookmark ends the initial events.
	streamedList bool
	advanced     bool
}

// newCursor takes the query to start with.
func newCursor(now time.Time, query url.Values) cursor {
	c := cursor{start: maps.Clone(query), streamedList: apirequest.IsTrue(query, "sendInitialEvents")}
	// Bookmarks keep a quiet watch's version young enough for another server.
	c.start.Set("allowWatchBookmarks", "true")
	switch version := query.Get("resourceVersion"); {
	case c.streamedList:
		c.initial = true
	case version == "" || version == "0":
		c.initial = !query.Has("sendInitialEvents")
	default:
		c.version = version
	}
	if seconds, err := strconv.ParseInt(query.Get("timeoutSeconds"), 10, 32); err == nil && seconds > 0 {
		c.deadline = now.Add(time.Duration(seconds) * time.Second)
	}
	return c
}

// advance follows an event, and reports whether the version changed.
func (c *cursor) advance(e wire.Event) bool {
	c.advanced = true
	if e.Type == "BOOKMARK" || e.Type != "ADDED" && !c.streamedList {
		c.initial = false
	}
	if c.initial || e.Version == c.version {
		return false
	}
	c.version = e.Version
	return true
}

// resumable reports whether a new leg would miss and repeat nothing.
func (c *cursor) resumable() bool { return c.version != "" }

// restartable reports whether a new leg would be as good as the first: the
// caller asked for the present state, and has had none of it.
func (c *cursor) restartable() bool { return c.initial && !c.advanced }

func (c *cursor) expired(now time.Time) bool {
	return !c.deadline.IsZero() && c.deadline.Sub(now) < 100*time.Millisecond
}

// query asks for the rest of the watch.
func (c *cursor) query(now time.Time) url.Values {
	query := maps.Clone(c.start)
	if c.advanced && c.resumable() {
		query.Set("resourceVersion", c.version)
		query.Del("resourceVersionMatch")
		query.Del("sendInitialEvents")
	}
	if !c.deadline.IsZero() {
		query.Set("timeoutSeconds", strconv.Itoa(max(int(math.Round(c.deadline.Sub(now).Seconds())), 1)))
	}
	return query
}

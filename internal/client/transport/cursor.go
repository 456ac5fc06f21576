package transport

import (
	"maps"
	"math"
	"net/url"
	"strconv"
	"time"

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
	streamedList   bool
	moved          bool
	wantsBookmarks bool
}

// newCursor takes the caller's query, and the one to send in its place, if any.
func newCursor(asked, rewritten url.Values) cursor {
	if rewritten == nil {
		rewritten = maps.Clone(asked)
	}
	// Bookmarks keep a quiet watch's version young enough for another server.
	rewritten.Set("allowWatchBookmarks", "true")
	c := cursor{
		start:          rewritten,
		streamedList:   isTrue(asked, "sendInitialEvents"),
		wantsBookmarks: isTrue(asked, "allowWatchBookmarks"),
	}
	if version := asked.Get("resourceVersion"); version == "" || version == "0" {
		c.initial = c.streamedList || !asked.Has("sendInitialEvents")
	} else if c.initial = c.streamedList; !c.initial {
		c.version = version
	}
	if seconds, err := strconv.ParseInt(asked.Get("timeoutSeconds"), 10, 32); err == nil && seconds > 0 {
		c.deadline = time.Now().Add(time.Duration(seconds) * time.Second)
	}
	return c
}

// advance follows an event, and reports whether the version changed.
func (c *cursor) advance(e wire.Event) bool {
	c.moved = true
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
func (c *cursor) restartable() bool { return c.initial && !c.moved }

func (c *cursor) expired() bool {
	return !c.deadline.IsZero() && time.Until(c.deadline) < 100*time.Millisecond
}

// query asks for the rest of the watch.
func (c *cursor) query() url.Values {
	query := maps.Clone(c.start)
	if c.moved && c.resumable() {
		query.Set("resourceVersion", c.version)
		query.Del("resourceVersionMatch")
		query.Del("sendInitialEvents")
	}
	if !c.deadline.IsZero() {
		query.Set("timeoutSeconds", strconv.Itoa(max(int(math.Round(time.Until(c.deadline).Seconds())), 1)))
	}
	return query
}

package watch

import (
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/detector"
)

// bookmarkSeconds is the timeout of a watch that is opened for the bookmark which a server sends two seconds before the end.
const bookmarkSeconds = "4"

// bookmarks keep a quiet watch's version new enough for other servers. One whose cache
// started after the last event cannot resume it, and regular bookmarks come only once a minute.
type bookmarks struct {
	wanted, fetching bool
	// from is the version that the bookmark is being fetched from.
	from string
	// warmAt is when the other servers' caches next need a look, and target the last version that they were found to need.
	warmAt time.Time
	target uint64
}

func (m *Machine) fetchBookmark() *Action {
	if !m.wanted || m.fetching || !m.cursor.resumable() {
		return nil
	}
	m.wanted, m.fetching, m.from = false, true, m.cursor.version
	query := m.cursor.query(m.now)
	query.Set("timeoutSeconds", bookmarkSeconds)
	return &Action{Verb: FetchBookmark, Query: query}
}

// Bookmark takes the first event that FetchBookmark brought, or the zero value, and reports whether the caller is to get it.
// It counts only if the watch is still where it was fetched from.
func (m *Machine) Bookmark(now time.Time, e wire.Event) (deliver bool) {
	m.fetching = false
	if e.Type != "BOOKMARK" || m.from != m.cursor.version || e.Version == m.from {
		return false
	}
	if !m.moveAt.IsZero() {
		m.moveAt = now
	}
	return m.follow(now, e)
}

// warmCaches starts the other servers' caches of a custom resource, and gets the watch past their start.
func (m *Machine) warmCaches() *Action {
	req := m.config.Request
	if !req.Custom() || !req.Listable() || !m.reached(m.warmAt) {
		return nil
	}
	m.warmAt = m.now.Add(detector.Routine)
	m.reached(m.warmAt)
	if cold := m.session.ColdServers(m.now, req, m.config.Servers); len(cold) > 0 {
		return &Action{Verb: WarmCaches, Cold: cold}
	}
	m.Warmed()
	return m.fetchBookmark()
}

// Warmed takes the end of WarmCaches.
func (m *Machine) Warmed() {
	// One try is enough, since it makes the server's regular bookmarks go that far too.
	if needed := m.session.ResumableFrom(m.config.Request); m.cursor.resumable() && max(apirequest.Revision(m.cursor.version), m.target) < needed {
		m.target, m.wanted = needed, true
	}
}

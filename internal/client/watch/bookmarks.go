package watch

import (
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/detector"
)

// bookmarkSeconds is the timeout of a watch that is opened for the bookmark which a server sends two seconds before the end.
const bookmarkSeconds = "4"

// bookmarks keep a quiet watch's version new enough for other servers. One whose cache
// started after the last event cannot resume it, and regular bookmarks come only once a minute.
type bookmarks struct {
	wanted, fetching bool
	from             source
	// warmAt is when the other servers' caches next need a look, and target the last version that they were found to need.
	warmAt time.Time
	target uint64
}

// source is where a short watch beside the leg starts from.
type source struct {
	verb    Verb
	server  session.Server
	leg     *leg
	version string
}

func (m *Machine) fetchBookmark() *Action {
	if !m.wanted || m.fetching || !m.cursor.resumable() {
		return nil
	}
	m.wanted = false
	return m.fetch(FetchBookmark, m.leg.Server())
}

// fetch asks for the next event, or else a bookmark.
func (m *Machine) fetch(verb Verb, server session.Server) *Action {
	m.fetching, m.from = true, source{verb, server, m.leg, m.cursor.version}
	query := m.cursor.query(m.now)
	query.Set("timeoutSeconds", bookmarkSeconds)
	return &Action{Verb: verb, Server: server, Query: query}
}

// Fetched takes the first event that FetchBookmark or Compare brought, or the zero value, and reports whether the
// caller is to get it. Only a bookmark is passed on, and only if the watch is still where it was fetched from.
func (m *Machine) Fetched(now time.Time, e wire.Event) (deliver bool) {
	m.fetching = false
	if m.from.verb == Compare {
		m.compared(now, e)
	}
	if e.Type != "BOOKMARK" || m.from.version != m.cursor.version || e.Version == m.from.version {
		return false
	}
	if !m.moveAt.IsZero() && m.from.verb == FetchBookmark {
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

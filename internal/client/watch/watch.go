// Package watch splices one watch, as its caller sees it, from legs on different servers. It
// follows the version of each whole event, so a new leg can start exactly where the last one
// stopped. When that is not possible the watch ends cleanly, and a reflector resumes without a relist.
//
// It is a state machine with no clock, lock, goroutine or I/O. It says when to open a leg and
// which servers will not do, and package retry chooses. docs/request-path.md has its rules.
package watch

import (
	"net/http"
	"net/url"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/client/wire"
)

// Short is how long a watch with no event must last, or a reflector relists. That is a second, with some slack.
const Short = 1100 * time.Millisecond

// Leg is the part of a watch that one server serves.
type Leg interface {
	Server() session.Server
	// Heard returns when its connection last brought anything, or zero if no ping could take that connection.
	Heard() time.Time
	// Pending reports whether it has brought something that the machine has yet to be given, as when the caller reads slowly.
	Pending() bool
}

// leg is the machine's record of one.
type leg struct {
	Leg
	opened time.Time
	// started is true once it has brought anything, and advanced once that was a new version.
	started, advanced bool
	// ended is Running until it has.
	ended retry.Outcome
	checks
	missed missed
}

// Verb is what the driver is to do.
type Verb uint8

const (
	// Wait for the present leg's next event, for a change in the pool, or until WakeAt if that is set.
	Wait Verb = iota
	// Open a leg by the Policy, with the machine's Query, and call Opened or NotOpened. No event may be given to Receive meanwhile.
	Open
	// Release the Leg, which the present one has replaced.
	Release
	// Discard the Leg, which could not resume.
	Discard
	// CheckStopping asks the present server whether it is ready, and is answered by Stopping.
	CheckStopping
	// CheckConnection pings in the background, and is answered by Pinged if the server answers.
	CheckConnection
	// ReadRevision reads etcd's in the background, through the present server, and is answered by ReadRevision.
	ReadRevision
	// WarmCaches starts those of the Cold servers in the background, and is answered by Warmed.
	WarmCaches
	// FetchBookmark asks the present server for one in the background, with Query, and is answered by Fetched.
	FetchBookmark
	// Compare does the same on another Server. Any event but a bookmark is given to Fetched only once the present leg's
	// connection has then answered a ping, so that what is merely on its way is not missed.
	Compare
	// End the watch, and log the Cause if there is one. If Gone, first pass on the event that said that it cannot resume.
	End
)

// Action is the result of a step.
type Action struct {
	Verb   Verb
	WakeAt time.Time
	Policy retry.Policy
	// PingFirst means that a server which is held to be bad must pass a ping before it is given the watch.
	PingFirst bool
	Leg       Leg
	Server    session.Server
	Query     url.Values
	Cold      []session.Server
	Cause     string
	Gone      bool
}

// Config describes a watch.
type Config struct {
	Request *apirequest.Request
	// Query is the one to start with, in place of the request's.
	Query   url.Values
	Servers session.Servers
	// Table means that the caller asked for one, whose columns come only with a leg's first event.
	Table bool
	// Random spreads a fleet's moves and checks over time.
	Random uint64
}

// Machine is one watch's. Like its session, it is not safe for concurrent use.
type Machine struct {
	config  Config
	session *session.Session
	cursor  cursor
	// opened is when the caller got its response, and delivered when it last got an event, or zero.
	opened, delivered time.Time

	// previous is kept, unread, until the present leg has shown that it can resume.
	leg, previous *leg
	discarded     Leg
	// gone means that the caller is to hear that the watch cannot be resumed, unless a server can.
	gone bool
	// end is set once the watch is over.
	end *Action
	mover
	bookmarks
	pace pace

	// These belong to the present step.
	now, wakeAt time.Time
}

// New returns a machine that awaits its first leg. Open that with Query.
func New(now time.Time, s *session.Session, config Config) *Machine {
	return &Machine{config: config, session: s, cursor: newCursor(now, config.Query)}
}

// Query asks for the rest of the watch.
func (m *Machine) Query(now time.Time) url.Values { return m.cursor.query(now) }

// Leg returns the one to read.
func (m *Machine) Leg() Leg { return m.leg.Leg }

// Step returns the next thing to do. It must be called again after each.
func (m *Machine) Step(now time.Time) Action {
	m.now, m.wakeAt = now, time.Time{}
	for _, rule := range []func(*Machine) *Action{
		(*Machine).endTrial, (*Machine).finish, (*Machine).replace, (*Machine).move,
		(*Machine).fetchBookmark, (*Machine).compareWithEtcd, (*Machine).warmCaches, (*Machine).checkConnection, (*Machine).checkCache,
	} {
		if action := rule(m); action != nil {
			return *action
		}
	}
	return *m.wait()
}

func (m *Machine) wait() *Action { return &Action{Verb: Wait, WakeAt: m.wakeAt} }

// reached reports whether a moment has come, and else asks for a step then. The zero time never comes.
func (m *Machine) reached(t time.Time) bool {
	if t.After(m.now) && (m.wakeAt.IsZero() || t.Before(m.wakeAt)) {
		m.wakeAt = t
	}
	return !t.IsZero() && !t.After(m.now)
}

// within returns this watch's own part of a time.
func (m *Machine) within(spread time.Duration) time.Duration {
	const parts = 1000
	return spread / parts * time.Duration(m.config.Random%parts)
}

// Receive takes the present leg's next event, and reports whether the caller is to get it.
func (m *Machine) Receive(now time.Time, e wire.Event) (deliver bool) {
	if m.end != nil {
		return false
	}
	first := !m.leg.started
	m.leg.started = true
	if first && e.Type == "ERROR" && (e.Code == http.StatusGone || e.Code == http.StatusGatewayTimeout) {
		// The server lacks that version, and says so only after its 200. Another may have it.
		m.cannotResume(now)
		return false
	}
	deliver = m.follow(now, e)
	if e.Type != "ERROR" && m.cursor.resumable() {
		m.session.LearnProgress(now, m.leg.Server(), m.config.Request, apirequest.Revision(e.Version))
		if e.Type != "BOOKMARK" {
			m.pace.note(now)
		}
	}
	if first && m.config.Table && m.delivered.IsZero() {
		// The columns came with a bookmark, which has been dropped.
		m.leg.ended = retry.Dropped
	}
	return deliver
}

// follow moves the cursor past an event, and reports whether the caller is to get it.
func (m *Machine) follow(now time.Time, e wire.Event) (deliver bool) {
	if e.Type == "BOOKMARK" && apirequest.Revision(e.Version) < apirequest.Revision(m.cursor.version) {
		// One from another server has overtaken it.
		return false
	}
	if e.Type != "ERROR" {
		stuck := !m.cursor.resumable()
		if e.Type != "BOOKMARK" || stuck {
			m.session.LearnEvent(m.config.Request, e.Version)
		}
		if m.cursor.advance(e) {
			m.session.LearnReached(m.leg.Server(), m.config.Request, apirequest.Revision(e.Version))
			m.progressed(now, stuck)
		}
	}
	if e.Type == "BOOKMARK" && !apirequest.IsTrue(m.config.Request.Query, "allowWatchBookmarks") {
		return false
	}
	m.delivered = now
	return true
}

// Ended takes the end of the present leg: Succeeded if it was clean, and else how it broke.
func (m *Machine) Ended(how retry.Outcome) { m.leg.ended = how }

// finish ends the watch, but not so soon that a reflector would take that for a fault.
func (m *Machine) finish() *Action {
	switch {
	case m.end == nil:
		return nil
	case m.delivered.IsZero() && !m.end.Gone && !m.reached(m.opened.Add(Short)):
		return m.wait()
	}
	return m.end
}

// stop decides that the watch is over.
func (m *Machine) stop(cause string) *Action {
	if cause == Stuck && (m.gone || !m.cursor.deadline.IsZero()) {
		// The caller will hear why, or expects its watches to end.
		cause = ""
	}
	m.end = &Action{Verb: End, Cause: cause, Gone: m.gone}
	if m.gone {
		m.session.ForgetCaches(m.config.Request)
	}
	return m.finish()
}

package watch

import (
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// QuietConnection is how long a watch's connection may bring nothing. The
	// detector's pings come sooner, so it passes only if they take another connection.
	QuietConnection = 2 * detector.Routine
	// compareAfter is about how long a leg may bring nothing before its version is compared with etcd's.
	compareAfter = time.Second

	// Restored is the Cause when a watch is ahead of etcd. Its caller will ask for the same version again, and be told that it is gone.
	Restored = "etcd's revision has gone back"
)

// checks find a leg that is silent for a bad reason. A time is zero if nothing is due.
type checks struct {
	compareAt    time.Time
	comparePause time.Duration
	pingAt       time.Time
	// unreachable means that pings take another connection, so that none would show the death of this one.
	unreachable bool
}

func (m *Machine) newChecks(now time.Time) checks {
	c := checks{pingAt: now.Add(QuietConnection)}
	if m.config.Request.Listable() && m.cursor.resumable() {
		c.compareAt = now.Add(compareAfter/2 + m.within(compareAfter))
	}
	return c
}

// compareWithEtcd ends a watch that is ahead of etcd, as after a restore.
func (m *Machine) compareWithEtcd() *Action {
	l := m.leg
	if l.started || !m.reached(l.compareAt) {
		return nil
	}
	l.compareAt = time.Time{}
	switch m.session.Compare(m.now, l.Server(), m.config.Request, apirequest.Revision(m.cursor.version), l.opened) {
	case session.Ask:
		return &Action{Verb: ReadRevision}
	case session.Asking:
		l.compareAt = m.now.Add(compareAfter)
		m.reached(l.compareAt)
	case session.Lost:
		return m.stop(Restored)
	case session.Reached:
	}
	return nil
}

// Revision is the result of ReadRevision.
type Revision struct {
	Server session.Server
	Asked  time.Time
	// Etcd is zero if the read failed, and Final then means that another would too.
	Etcd  uint64
	Final bool
}

// ReadRevision takes the result of that action.
func (m *Machine) ReadRevision(now time.Time, r Revision) {
	m.session.LearnRevision(r.Server, m.config.Request, r.Asked, r.Etcd)
	switch l := m.leg; {
	case l.opened.After(r.Asked):
		// A new leg has its own check.
	case r.Etcd != 0:
		l.compareAt = now
	case !r.Final:
		l.comparePause = max(2*l.comparePause, detector.Routine)
		l.compareAt = now.Add(l.comparePause)
	}
}

// checkConnection pings for the watch's own connection, if that has brought nothing for long.
// The detector judges the server, which may be answering on another.
func (m *Machine) checkConnection() *Action {
	l := m.leg
	if l.unreachable {
		l.unreachable = false
		from := l.Server()
		return m.open(retry.Rebalance, func(s session.Server) bool { return s != from })
	}
	if !m.reached(l.pingAt) {
		return nil
	}
	l.pingAt = m.now.Add(QuietConnection)
	if m.silent(m.now) && m.config.Servers.Several() && l.Server().Health() < balancer.Unhealthy {
		return &Action{Verb: CheckConnection}
	}
	if due := l.Heard().Add(QuietConnection); due.After(m.now) {
		l.pingAt = due
	}
	m.reached(l.pingAt)
	return nil
}

func (m *Machine) silent(now time.Time) bool {
	heard := m.leg.Heard()
	return !heard.IsZero() && now.Sub(heard) >= QuietConnection
}

// Pinged takes an answer to CheckConnection. If that came on another connection, as after a GOAWAY, the watch follows it there.
func (m *Machine) Pinged(now time.Time) { m.leg.unreachable = m.silent(now) && m.cursor.resumable() }

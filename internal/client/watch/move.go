package watch

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// Moves that can wait are spread over these times, so that a fleet does not move at once.
	leaveSpread     = 2 * time.Second
	rebalanceSpread = 20 * time.Second
	// trial is how long a new leg has to say that it cannot resume, before the old one is let go.
	trial = 250 * time.Millisecond
	// A move that fails is tried again after a pause, which doubles between these.
	firstPause, longestPause = 250 * time.Millisecond, time.Minute
	// firstBookmark is how soon a server sends one unasked, with some slack.
	firstBookmark = 70 * time.Second

	// Stuck is the Cause when a watch has to leave its server, and no other can go on with it.
	Stuck = "it cannot be moved"
)

// mover decides when a watch moves.
type mover struct {
	// moveAt is when a planned move should happen, or zero. planned is the action that it was planned for.
	moveAt  time.Time
	planned detector.Action
	// pause is the last between tries, or zero before the first has failed.
	pause time.Duration
	// lacking lists the servers that cannot resume from the cursor.
	lacking []session.Server
	// breaks lists the legs that broke young, with no event, since the last that did not.
	breaks []retry.Break
}

// Opened takes a new leg, which is the one to read from now on.
func (m *Machine) Opened(now time.Time, l Leg) {
	if m.leg == nil {
		m.opened, m.warmAt = now, now
	}
	m.leg, m.previous = &leg{Leg: l, opened: now, checks: m.newChecks(now)}, m.leg
}

// NotOpened takes the failure of Open. unauthorized means that a server did not know the caller.
func (m *Machine) NotOpened(now time.Time, unauthorized bool) {
	m.now = now
	// If the token has expired, only client-go can get another.
	if planned := !m.moveAt.IsZero(); m.leg.ended != retry.Running || planned && unauthorized && m.planned != detector.Keep {
		m.stop(Stuck)
	} else if planned {
		m.stay()
	}
}

// Stopping takes the answer to CheckStopping.
func (m *Machine) Stopping(now time.Time, stopping bool) {
	m.now, m.leg.ended = now, retry.Lost
	if !stopping {
		m.stop("")
	}
}

func (m *Machine) cannotResume(now time.Time) {
	m.lacking = append(m.lacking, m.leg.Server())
	if m.previous == nil {
		m.gone, m.leg.ended = true, retry.Declined
		return
	}
	m.discarded, m.leg, m.previous = m.leg.Leg, m.previous, nil
	if !m.moveAt.IsZero() {
		m.moveAt = now
	}
}

// progressed follows a new version. stuck means that there was none before.
func (m *Machine) progressed(now time.Time, stuck bool) {
	m.lacking, m.gone, m.leg.advanced = nil, false, true
	if stuck && !m.moveAt.IsZero() && m.planned >= detector.Leave {
		m.moveAt = now
	}
}

// endTrial lets go of the leg that is not needed. Until then, nothing else happens.
func (m *Machine) endTrial() *Action {
	if l := m.discarded; l != nil {
		m.discarded = nil
		return &Action{Verb: Discard, Leg: l}
	}
	if m.previous == nil {
		return nil
	}
	if !m.leg.started && m.leg.ended == retry.Running && !m.reached(m.leg.opened.Add(trial)) {
		return m.wait()
	}
	if m.previous.ended == retry.Running && m.proven(m.previous) {
		m.breaks = nil
	}
	released := m.previous.Leg
	m.previous, m.moveAt, m.gone = nil, time.Time{}, false
	return &Action{Verb: Release, Leg: released}
}

// replace finds another leg for one that has ended.
func (m *Machine) replace() *Action {
	l, expired := m.leg, m.cursor.expired(m.now)
	onPurpose := l.ended == retry.Succeeded && (!m.delivered.IsZero() || m.now.Sub(m.opened) > Short || expired)
	switch {
	case l.ended == retry.Running:
		return nil
	case onPurpose && (!m.cursor.deadline.IsZero() || !m.config.Servers.Several()):
		// A caller that set a timeout expects its watches to end. One that set none, such as kubectl, would exit.
		return m.stop("")
	case onPurpose && l.Server().Action() == detector.Keep:
		return &Action{Verb: CheckStopping}
	case expired || !m.cursor.resumable() && !m.cursor.restartable():
		return m.stop(Stuck)
	case m.proven(l):
		m.breaks = nil
	case l.ended == retry.Succeeded:
		m.breaks = append(m.breaks, retry.Break{Server: l.Server(), Outcome: retry.Lost})
	case l.ended != retry.Declined:
		m.breaks = append(m.breaks, retry.Break{Server: l.Server(), Outcome: l.ended})
	}
	l.ended = retry.Declined
	action := m.open(retry.Reopen, func(session.Server) bool { return false })
	// With a 410 in hand, a relist is better than waiting on a bad server. But a verdict outlasts its fault, and must not be the cause of one.
	action.Policy.Breaks, action.PingFirst = m.breaks, len(m.lacking) > 0
	return action
}

// proven reports whether a reflector would watch again at once after such a leg.
func (m *Machine) proven(l *leg) bool { return l.advanced || m.now.Sub(l.opened) > Short }

func (m *Machine) open(goal retry.Goal, skip func(session.Server) bool) *Action {
	lacking := m.lacking
	return &Action{Verb: Open, Policy: retry.Policy{Goal: goal, Skip: func(s session.Server) bool { return skip(s) || slices.Contains(lacking, s) }}}
}

// move takes the watch to where it should be, while its leg still stands.
func (m *Machine) move() *Action {
	from := m.leg.Server()
	home := m.session.Pick(m.now, m.config.Servers, nil, func(session.Server) bool { return false })
	if home == nil || home == from {
		m.moveAt = time.Time{}
		return nil
	}
	action, best := from.Action(), m.session.Rank(m.now, home)
	if _, avoided := m.session.Avoided(m.now, from); avoided && m.session.Rank(m.now, from) > best {
		action = max(action, detector.Leave)
	}
	_, homeAvoided := m.session.Avoided(m.now, home)
	if action == detector.Keep && best >= balancer.Unhealthy || homeAvoided && m.session.Rank(m.now, from) <= best {
		m.moveAt = time.Time{}
		return nil
	}
	if m.moveAt.IsZero() || action > m.planned {
		spread := map[detector.Action]time.Duration{detector.Keep: rebalanceSpread, detector.Leave: leaveSpread}[action]
		m.moveAt, m.pause = m.now.Add(m.within(spread)), 0
	}
	m.planned = action
	switch {
	case !m.reached(m.moveAt):
		return nil
	case action >= detector.MoveReads && (m.cursor.resumable() || m.cursor.restartable()):
		return m.open(retry.Reopen, func(s session.Server) bool {
			return s == from || m.session.Rank(m.now, s) > max(best, balancer.Standby)
		})
	case m.cursor.resumable():
		return m.open(retry.Rebalance, func(s session.Server) bool {
			return s == from || m.session.Rank(m.now, s) > best || action == detector.Keep && s != home
		})
	case action != detector.Keep && m.pause != 0 && m.now.Sub(m.delivered) > Short && !m.awaitsBookmark():
		// The initial events have stopped coming, with no version to resume from.
		return m.stop(Stuck)
	}
	m.stay()
	return m.finish()
}

// stay follows a planned move that could not be made.
func (m *Machine) stay() {
	// A watch that may be stale is worse than a relist. One on a server that is only suspect, or is shutting down, still gets its events.
	if m.leg.Server().Action() >= detector.FailWrites {
		m.stop(Stuck)
		return
	}
	m.wanted = m.wanted || len(m.lacking) > 0 && !m.fetching
	m.pause = min(max(2*m.pause, firstPause), longestPause)
	m.moveAt = m.now.Add(m.pause)
	m.reached(m.moveAt)
}

// awaitsBookmark reports whether a watch that must leave, and has no version yet, can stay until its server sends one.
func (m *Machine) awaitsBookmark() bool {
	return m.planned == detector.Leave && !m.cursor.streamedList && m.now.Sub(m.opened) < firstBookmark
}

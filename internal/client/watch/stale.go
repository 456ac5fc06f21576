package watch

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/detector"
)

const (
	// A watch is busy after busyEvents, and is compared once it has been silent for busyGaps of its usual gaps, and at least minSilence.
	busyEvents, busyGaps, minSilence = 3, 4, time.Second
	// Any watch is compared when nothing has shown it to be fresh for quietTime, and its part of quietSpread. That is
	// longer than between two bookmarks, and shorter than the 75 s of events that a server is sure to keep.
	quietTime, quietSpread = 62 * time.Second, 8 * time.Second
	// minAge keeps a caller who opens one short watch after another from doubling them.
	minAge = 5 * time.Second
	// maxLag is how long after another server an event may come, on a connection that works.
	maxLag = time.Second
)

// pace is how often a watch's events come.
type pace struct {
	gaps   detector.Median
	events int
	last   time.Time
	// compared is when the watch last was, on any leg.
	compared time.Time
}

func (p *pace) note(now time.Time) {
	if p.events > 0 {
		p.gaps.Add(now.Sub(p.last))
	}
	p.events, p.last = p.events+1, now
}

// missed is an event that another server has, and that a leg has yet to bring.
type missed struct {
	version uint64
	witness session.Server
	staleAt time.Time
}

// checkCache opens a second watch on another server when this one is silent for long, and moves there if only that one brings an event.
func (m *Machine) checkCache() *Action {
	l, req, version := m.leg, m.config.Request, apirequest.Revision(m.cursor.version)
	if version >= l.missed.version {
		l.missed = missed{}
	}
	switch missed := l.missed; {
	case version == 0 || m.fetching || l.Pending():
		return nil
	case m.reached(missed.staleAt):
		l.missed.staleAt = time.Time{}
		m.session.LearnStale(m.now, l.Server(), req)
		return m.open(retry.Reopen, func(s session.Server) bool { return s != missed.witness })
	case !missed.staleAt.IsZero() || !m.config.Servers.Several() || !m.comparisonIsDue(version):
		return nil
	}
	m.pace.compared = m.now
	other := m.session.BeginComparison(m.now, l.Server(), req, m.config.Servers)
	if other == nil {
		m.reached(m.now.Add(quietTime))
		return nil
	}
	return m.fetch(Compare, other)
}

func (m *Machine) comparisonIsDue(version uint64) bool {
	l, req, p := m.leg, m.config.Request, m.pace
	fresh := m.session.FreshAt(m.now, l.Server(), req, version)
	due := latest(
		latest(fresh, p.compared, p.last).Add(quietTime+m.within(quietSpread)),
		l.opened.Add(minAge+m.within(quietSpread)), m.session.ComparisonOverAt(req).Add(m.within(quietSpread)))
	if m.reached(due) {
		return true
	}
	// Each silence gets one early comparison, and so does each leg.
	silentSince := latest(p.last, l.opened)
	if p.events < busyEvents || p.compared.After(silentSince) {
		return false
	}
	silence := max(busyGaps*p.gaps.Value(), minSilence)
	return m.reached(latest(silentSince, fresh).Add(silence+m.within(silence/2))) && m.session.PayEarlyComparison()
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

// compared takes the first event of a second watch.
func (m *Machine) compared(now time.Time, e wire.Event) {
	switch version := apirequest.Revision(e.Version); {
	case version == 0 || e.Type == "ERROR" || m.from.leg != m.leg:
	case e.Type == "BOOKMARK":
		m.session.LearnComparison(now, m.config.Request, version)
	default:
		m.leg.missed = missed{version, m.from.server, now.Add(maxLag)}
	}
}

package detector

import "cmp"

// schedule sends the pings that the server's own state calls for.
func (d *Detector) schedule(s *Server, active bool) {
	live, ready, t := &s.probes[Live], &s.probes[Ready], s.Traffic
	due := func(p *probe, from Time) bool { return !p.open && d.reached(max(from, p.sent+p.gap)) }
	// A hedge that waits out a short stall does not put a server in use.
	inUse := s.unchecked >= perPing || t.OpenSince != 0 && d.reached(t.OpenSince+Stalled)

	switch {
	case s.verdict.State == Down && t.Served > ready.sent:
		// Nothing is better and this one answers, so do not wait for a long gap.
		ready.gap = retry
		fallthrough
	case s.verdict.State == Down || ready.since != 0:
		if due(ready, ready.sent+retry) {
			d.ping(s, Ready, false)
		}
	case inUse && s.timed && live.since == 0 && due(ready, ready.sent+Routine):
		d.ping(s, Ready, true)
	}

	switch {
	case live.since != 0:
		if !s.verdict.Is(Down, Silent) && due(live, live.sent+retry) {
			d.ping(s, Live, false)
		}
		// One at a time, since handshakes are what a cluster that has stalled can least afford.
		if redial := &s.probes[Redial]; live.waited >= Stalled && due(redial, max(redial.sent+Routine, d.redialed+Stalled)) {
			d.redialed = d.now
			d.ping(s, Redial, false)
		}
	case d.expectsAnswer(s) && due(live, s.heard+Quiet):
		s.owed = min(s.owed+perPing, strikes*perPing)
		d.ping(s, Live, false)
	case inUse && !s.timed && !live.open, active && s.Spare && s.verdict.State == Up && due(live, s.warm):
		d.ping(s, Live, true)
	}
}

// expectsAnswer reports whether a silence of the server would be odd.
func (d *Detector) expectsAnswer(s *Server) bool {
	ready, t := &s.probes[Ready], s.Traffic
	return s.missed ||
		t.Overdue != 0 && d.reached(t.Overdue) ||
		t.OpenSince != 0 && s.gaps.Value() < 2*Quiet && s.owed <= (strikes-1)*perPing && t.Heard > s.probes[Live].sent ||
		ready.since != 0 && ready.sent > s.heard && (ready.open || ready.fault == None) && d.reached(ready.sent+Stalled)
}

func (d *Detector) ping(s *Server, q Question, routine bool) {
	p := &s.probes[q]
	p.sent, p.open, p.routine, p.gap = d.now, true, routine, min(max(2*p.gap, retry), Routine)
	p.since = cmp.Or(p.since, d.now)
	switch {
	case q == Ready:
		s.unchecked = 0
	case routine:
		s.warm, s.timed = d.now+keepWarm, true
	default:
		s.missed = false
	}
	d.reached(d.now + Tick)
	d.pings = append(d.pings, Ping{s, q, routine})
}

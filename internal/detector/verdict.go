package detector

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// judge moves a server between states, from what its probes and the others' say.
func (d *Detector) judge(s *Server) {
	live, ready := &s.probes[Live], &s.probes[Ready]
	switch {
	case s.verdict.Is(Down, Silent):
	case live.failing != 0:
		lasted, alone := d.compare(s, Live)
		detail := fmt.Sprintf("no answer to a ping in %v", (d.now - live.since).Round(10*time.Millisecond))
		if lasted >= confirm {
			d.fall(s, Verdict{Down, Silent, detail})
		} else if alone && s.verdict.State < Suspect && d.reached(d.grace) {
			d.fall(s, Verdict{Suspect, Late, detail})
		}
	case s.verdict.State == Suspect:
		d.release(s)
	case ready.fault == Unready && s.verdict.State < Down:
		// An old answer may be from a time when all were unready.
		if lasted, _ := d.compare(s, Ready); lasted > 0 && d.now-ready.answered < retry {
			d.fall(s, Verdict{Down, Unready, ready.detail})
		}
	case ready.failing != 0 && (ready.fault == None || ready.fault == NoStorage) && (s.verdict.State < Down || s.verdict.Fault < NoStorage):
		// No answer may mean a dead connection, unless a Live ping has passed meanwhile.
		if lasted, _ := d.compare(s, Ready); lasted >= confirm && (ready.fault == NoStorage || live.to >= ready.since) {
			d.fall(s, Verdict{Down, NoStorage, cmp.Or(ready.detail, "/readyz is not answered")})
		}
	}
	if s.verdict.State == Avoided && d.reached(s.until) {
		s.verdict = Verdict{}
	}
}

// await notes when a probe has waited too long, and keeps the steps coming until it has waited for long.
func (d *Detector) await(p *probe, timeout time.Duration) {
	if p.since != 0 && p.waited >= timeout {
		p.failing = cmp.Or(p.failing, d.now)
	}
	if p.since != 0 && p.waited < Stalled {
		d.reached(d.now + Tick)
	}
}

// compare is the one rule for when all look bad: a server's trouble counts only
// while another passes the same test. If none does, the cause is this machine,
// its network or etcd, and moving would only add to it.
//
// It reports whether another has passed since this one began to fail, and for
// how long. It asks the others in turn, going on only past one that fails too.
func (d *Detector) compare(s *Server, q Question) (lasted time.Duration, alone bool) {
	own := &s.probes[q]
	for _, other := range d.servers {
		p := &other.probes[q]
		refuses := other.verdict.State == Down && !other.probes[Ready].fault.Answered()
		if other == s || !other.Listed || refuses || p.failing != 0 {
			continue
		}
		alone = p.to >= own.failing
		if alone {
			// The verdict must rest on a recent failure.
			lasted, own.gap = p.to-max(p.from, own.failing), retry
		}
		if !p.open && (p.sent < own.failing || d.reached(p.sent+retry)) {
			d.ping(other, q, false)
		}
		return lasted, alone
	}
	return 0, false
}

// fall makes a server Suspect or Down.
func (d *Detector) fall(s *Server, v Verdict) {
	if s.verdict.State < Suspect {
		s.flaps.Fall(d.now)
	}
	if !s.verdict.Is(v.State, v.Fault) {
		s.verdict, s.probes[Ready].gap = v, 0
	}
}

// clear takes a Ready ping's pass.
func (d *Detector) clear(s *Server) {
	if s.verdict.State == Down {
		s.probes[Live].doubt = doubt{}
		d.release(s)
	}
}

// release ends Suspect or Down. The server must then stay well for a time, which is longer if it flaps.
func (d *Detector) release(s *Server) {
	s.verdict.State, s.verdict.Detail = Avoided, "recovering"
	s.until = max(s.until, d.now+s.flaps.Hold())
}

// excuse lifts the holds of servers that have recovered, for as long as no other is well.
func (d *Detector) excuse() {
	rival := slices.ContainsFunc(d.servers, func(s *Server) bool { return s.Sound && s.verdict.State == Up })
	for _, s := range d.servers {
		s.excused = !rival && s.verdict.State == Avoided && s.verdict.Fault != Slow
	}
}

// avoidSlow also ends the others' holds if none is Up, since one of them has just shown that it is the quicker.
func (d *Detector) avoidSlow(s *Server) {
	if s.verdict.State > Avoided {
		return
	}
	if !slices.ContainsFunc(d.servers, func(other *Server) bool { return other != s && other.Spare && other.verdict.State == Up }) {
		for _, other := range d.servers {
			other.until = 0
		}
	}
	s.verdict = Verdict{Avoided, Slow, "other servers keep answering far sooner"}
	s.until, s.lost = max(s.until, d.now+slowHold), run{}
}

package detector

import (
	"cmp"
	"time"
)

// observe takes in the server's traffic, and the time that this process has run.
func (d *Detector) observe(s *Server, ran time.Duration) {
	if s.warm == 0 {
		s.warm = d.now + time.Duration(d.random.Int64N(int64(keepWarm)))
	}
	if fresh := s.Traffic.Messages - s.messages; fresh > 0 {
		s.messages, s.owed, s.unchecked = s.Traffic.Messages, max(s.owed-fresh, 0), s.unchecked+fresh
		s.gaps.Add(s.Traffic.Heard - cmp.Or(s.spoke, s.Traffic.Heard))
		s.spoke, s.probes[Live].gap = s.Traffic.Heard, 0
	}
	d.hear(s, s.Traffic.Heard)
	for q := range s.probes {
		if p := &s.probes[q]; p.since != 0 {
			p.waited += ran
		}
	}
}

// hear ends any doubt that the server is alive. The wait for a ping that is still open starts again.
func (d *Detector) hear(s *Server, at Time) {
	live := &s.probes[Live]
	if at <= s.heard {
		return
	}
	before := s.heard
	s.heard, s.missed = at, false
	if live.since == 0 || at < live.since {
		return
	}
	if s.verdict.State < Suspect {
		// A backlog is worked off in no fair order, so this one's own delay counts twice.
		d.grace = max(d.grace, d.now+min(d.now-d.stallBegan(live.since, before)+d.now-live.since-2*s.RTT(), confirm))
	}
	live.doubt = (doubt{})
	if live.open {
		live.since = at
	}
}

// stallBegan returns since when two servers have been silent together, unless one was heard meanwhile, or else the start of its own silence.
// The cause may be a pause of this process or of all the servers, so the others get as long again to follow the first out of it.
func (d *Detector) stallBegan(own, heard Time) Time {
	first, second := own, own
	for _, s := range d.servers {
		if since := s.probes[Live].since; since != 0 && s.verdict.State < Suspect {
			first, second = min(first, since), min(second, max(first, since))
		}
	}
	if heard > second {
		return own
	}
	return second
}

func (d *Detector) apply(e Event) {
	s := e.Server
	switch e.Kind {
	case Pinged:
		d.pinged(s, e)
	case Skipped:
		// Only time can clear a server that cannot be asked.
		s.probes[e.Question].open, s.probes[e.Question].doubt = false, doubt{}
		if e.Question == Ready {
			d.clear(s)
		}
	case Checked:
		if e.Fault == None && e.Question == Ready {
			s.probes[Ready].doubt = doubt{}
			d.clear(s)
		} else if e.Fault.Failed() && e.Fault != Silent {
			d.fault(s, e)
		}
	case Failed:
		s.unchecked = perPing
		if e.Fault == Silent {
			s.missed = true
		} else if e.Fault != None {
			d.fault(s, e)
		}
	case HedgeLost:
		s.missed = true
		good := s.Traffic.Served
		if e.Stored {
			// A server that has lost etcd still answers from its cache.
			good = s.Traffic.Stored
		}
		if !s.timed {
			// It may be only far away. Being in use, it is timed now.
			s.unchecked = perPing
			return
		}
		// Reads that one pause held up together are one piece of evidence, and a silent server is not slow.
		if s.lost.add(d.now, good) && d.now-s.lost.first >= s.timeout() && s.probes[Live].since == 0 {
			d.avoidSlow(s)
		}
	}
}

func (d *Detector) pinged(s *Server, e Event) {
	p := &s.probes[e.Question]
	wasFailing := p.failing != 0
	p.open = false
	if e.Fault.Answered() {
		d.hear(s, d.now)
	}
	if e.Fault == None || e.Question != Ready && e.Fault.Answered() {
		// A ping that a silence prompted is likely behind a lost packet, and one stall must not make a server seem far away.
		if e.Question == Live && p.routine {
			s.rtt.Add(min(d.now-p.sent, s.timeout()))
		}
		if wasFailing || p.sent-p.to > 2*retry+s.RTT() {
			p.from = d.now
		}
		p.to, p.doubt = p.sent, doubt{}
	}
	switch {
	case e.Fault == Silent && p.failing == 0:
		// It may be only the connection, so try another soon.
		p.gap = 0
	case e.Fault == Silent:
	case e.Fault.Failed():
		d.fault(s, e)
	case e.Question != Ready:
	case e.Fault == None:
		d.clear(s)
	default:
		// It is no pass to compare another with, and clears only what any answer disproves.
		p.doubt = doubt{}
		if s.verdict.Fault != NoStorage {
			d.clear(s)
		}
	}
}

// fault takes a definite no. One that all servers may share must still be compared with another's answer.
func (d *Detector) fault(s *Server, e Event) {
	ready := &s.probes[Ready]
	ready.since, ready.failing = cmp.Or(ready.since, d.now), cmp.Or(ready.failing, d.now)
	ready.fault, ready.detail, ready.answered = e.Fault, e.Detail, d.now
	if e.Kind != Pinged && s.verdict.State != Down {
		// It is as good as a ping's answer.
		ready.sent = d.now
	}
	if !e.Fault.Answered() {
		s.probes[Live].doubt = doubt{}
	}
	if !e.Fault.Answered() || s.verdict.State == Down && (e.Fault == Unready || s.verdict.Fault == Silent) {
		d.fall(s, Verdict{Down, e.Fault, e.Detail})
	}
}

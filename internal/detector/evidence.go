package detector

import (
	"cmp"
	"slices"
	"time"
)

// observe takes in the server's traffic, and the time that this process has run.
func (d *Detector) observe(s *Server, ran time.Duration) {
	if s.warm == 0 {
		s.warm = d.now + time.Duration(d.random.Int64N(int64(keepWarm)))
	}
	if fresh := s.Traffic.Messages - s.messages; fresh > 0 {
		s.messages, s.credit, s.unchecked = s.Traffic.Messages, min(s.credit+fresh, strikes*perPing), s.unchecked+fresh
		s.probes[Live].gap = 0
	}
	s.hear(s.Traffic.Heard)
	for q := range s.probes {
		if p := &s.probes[q]; p.since != 0 {
			p.waited += ran
		}
	}
}

// hear ends any doubt that the server is alive. The wait for a ping that is still open starts again.
func (s *Server) hear(at Time) {
	if live := &s.probes[Live]; at > s.heard {
		if s.heard, s.missed = at, false; at >= live.since {
			if live.doubt = (doubt{}); live.open {
				live.since = at
			}
		}
	}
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
		} else if e.Fault != None && e.Fault != Silent {
			d.fault(s, e)
		}
	case Failed:
		if s.unchecked = perPing; e.Fault == Silent {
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
		// Reads that one pause held up together are one piece of evidence, and a silent server is not slow.
		if s.lost.add(d.now, good) && d.now-s.lost.first >= s.timeout() && s.probes[Live].since == 0 {
			d.avoid(s, Slow, "other servers keep answering far sooner")
		}
	case Shed:
		if s.sheds.add(d.now, s.Traffic.Served) {
			d.avoid(s, Shedding, "it keeps answering 429")
		}
	}
}

func (d *Detector) pinged(s *Server, e Event) {
	p := &s.probes[e.Question]
	p.open = false
	if e.Fault == None || e.Question != Ready && e.Fault.Answered() {
		if e.Question == Live {
			d.grace = max(d.grace, d.now+min(d.now-d.stallBegan(p)-s.RTT(), confirm))
			// One stall must not make a server seem far away.
			s.rtt.Add(min(d.now-p.sent, s.timeout()))
		}
		if p.failing != 0 || p.sent-p.to > 2*retry+s.RTT() {
			p.from = d.now
		}
		p.to, p.doubt = p.sent, doubt{}
	}
	if e.Fault.Answered() {
		s.hear(d.now)
	}
	switch {
	case e.Fault == Silent && p.failing == 0:
		// It may be only the connection, so try another soon.
		p.gap = 0
	case e.Fault == Silent:
	case e.Fault != None:
		d.fault(s, e)
	case e.Question == Ready:
		d.clear(s)
	}
}

// stallBegan returns since when two servers have been unanswered together, or else when the given ping was sent.
// That shows a pause of this process or of all the servers, so the others get as long again to follow the first out of it.
func (d *Detector) stallBegan(answered *probe) Time {
	waits := []Time{answered.sent, answered.sent}
	for _, s := range d.servers {
		if since := s.probes[Live].since; since != 0 && s.verdict.State < Suspect {
			waits = append(waits, since)
		}
	}
	slices.Sort(waits)
	return waits[1]
}

// fault takes a definite no. One that all servers may share must still be compared with another's answer.
func (d *Detector) fault(s *Server, e Event) {
	ready := &s.probes[Ready]
	ready.since, ready.failing = cmp.Or(ready.since, d.now), cmp.Or(ready.failing, d.now)
	ready.fault, ready.detail = e.Fault, e.Detail
	if !e.Fault.Answered() {
		s.probes[Live].doubt = doubt{}
	}
	if !e.Fault.Answered() || s.verdict.State == Down && (e.Fault == Unready || s.verdict.Fault == Silent) {
		d.fall(s, Verdict{Down, e.Fault, e.Detail})
	}
}

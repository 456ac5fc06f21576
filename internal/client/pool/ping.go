package pool

import (
	"context"

	"github.com/apilb/apilb/internal/detector"
)

// Pinger puts a question to a server, which need not be that of the user who
// made it. It returns Silent if there was no answer before ctx ended.
type Pinger func(ctx context.Context, s *Server, q detector.Question) (fault detector.Fault, detail string)

// send starts one of the detector's pings.
func (p *Pool) send(s *Server, ping detector.Ping) {
	e := detector.Event{Server: ping.Server, Kind: detector.Skipped, Question: ping.Question}
	pinger, ctx := s.pinger(), s.pinging
	if pinger == nil || ping.Routine && p.config.SkipRoutinePings {
		s.queue(e)
		return
	}
	p.running.Go(func() {
		e.Kind = detector.Pinged
		e.Fault, e.Detail = s.ping(ctx, pinger, ping.Question)
		p.do(func() {
			s.queue(e)
			if ping.Question == detector.Redial && e.Fault.Answered() {
				// The others wait on the old connection.
				s.endPings()
				s.pinging, s.endPings = context.WithCancel(p.ctx)
			}
		})
	})
}

type keptPinger struct {
	Pinger
	made detector.Time
}

// keepPinger takes a user's pinger now and then, since making one has a cost.
func (p *Pool) keepPinger(u User, now detector.Time) {
	if kept := p.pinger.Load(); kept == nil || now-kept.made > detector.Quiet {
		if pinger := u.Pinger(); pinger != nil {
			p.pinger.Store(&keptPinger{pinger, now})
		}
	}
}

// pinger prefers the server's newest user: its connection is the one that
// matters, and its credentials are the least likely to have expired.
func (s *Server) pinger() Pinger {
	s.mu.Lock()
	defer s.mu.Unlock()
	var newest User
	for u, use := range s.users {
		if use.since > s.users[newest].since {
			newest = u
		}
	}
	var pinger Pinger
	if newest != nil {
		pinger = newest.Pinger()
	}
	if kept := s.pool.pinger.Load(); pinger == nil && kept != nil {
		return kept.Pinger
	}
	return pinger
}

func (s *Server) ping(ctx context.Context, pinger Pinger, q detector.Question) (detector.Fault, string) {
	ctx, cancel := context.WithTimeout(ctx, detector.Routine)
	defer cancel()
	s.pings.Add(1)
	fault, detail := pinger(ctx, s, q)
	if fault != detector.Silent {
		s.ready.Store(fault == detector.None)
	}
	return fault, detail
}

// Ask pings the server for a user that needs to know now.
func (s *Server) Ask(ctx context.Context, pinger Pinger, q detector.Question) detector.Fault {
	if q != detector.Redial {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, detector.Stalled)
		defer cancel()
	}
	fault, detail := s.ping(ctx, pinger, q)
	s.report(detector.Event{Kind: detector.Checked, Question: q, Fault: fault, Detail: detail})
	return fault
}

// KnownReady reports whether the last ping that the server answered passed, and has had no new connection since.
func (s *Server) KnownReady() bool { return s.ready.Load() }

// Reconnected records a new connection, behind which the server may have restarted.
func (s *Server) Reconnected() { s.ready.Store(false) }

// Epoch changes whenever the server has been found down, and so may have restarted.
func (s *Server) Epoch() uint64 { return s.epoch.Load() }

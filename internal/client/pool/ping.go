package pool

import (
	"cmp"
	"context"
	"slices"

	"github.com/apilb/apilb/internal/detector"
)

// Pinger puts a question to a server, which need not be that of the user who
// made it. It returns Silent if there was no answer before ctx ended.
type Pinger func(ctx context.Context, s *Server, q detector.Question) (fault detector.Fault, detail string)

// send starts one of the detector's pings.
func (p *Pool) send(s *Server, ping detector.Ping) {
	e := detector.Event{Server: ping.Server, Kind: detector.Skipped, Question: ping.Question}
	pinger, ctx := p.pingerFor(s, ping.Routine), s.pinging
	if pinger == nil {
		p.events = append(p.events, e)
		return
	}
	p.running.Go(func() {
		e.Kind = detector.Pinged
		e.Fault, e.Detail = s.ping(ctx, pinger, ping.Question)
		p.do(func() {
			if p.events = append(p.events, e); ping.Question == detector.Redial && e.Fault.Answered() {
				// The others wait on the old connection.
				s.endPings()
				s.pinging, s.endPings = context.WithCancel(p.ctx)
			}
		})
	})
}

// pingerFor prefers a user of the server itself, whose connection is the one that matters, and then the most recent.
func (p *Pool) pingerFor(s *Server, routine bool) Pinger {
	_, newest := s.traffic()
	users := []User{newest}
	for _, other := range slices.SortedFunc(slices.Values(p.view.Load().ranked), func(a, b *Server) int { return cmp.Compare(b.used.Load(), a.used.Load()) }) {
		_, newest := other.traffic()
		other.mu.Lock()
		users = append(users, newest, other.latest)
		other.mu.Unlock()
	}
	for _, u := range users {
		if u == nil {
			continue
		}
		if pinger := u.Pinger(routine); pinger != nil {
			return pinger
		}
	}
	return nil
}

func (s *Server) ping(ctx context.Context, pinger Pinger, q detector.Question) (detector.Fault, string) {
	ctx, cancel := context.WithTimeout(ctx, detector.Routine)
	defer cancel()
	s.pings.Add(1)
	fault, detail := pinger(ctx, s, q)
	s.ready.Store(fault == detector.None)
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

// KnownReady reports whether the server passed its last ping, and has had no new connection since.
func (s *Server) KnownReady() bool { return s.ready.Load() }

// Reconnected records a new connection, behind which the server may have restarted.
func (s *Server) Reconnected() { s.ready.Store(false) }

package pool

import (
	"context"
	"sync/atomic"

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

// keptPinger takes a user's pinger now and then, since making one has a cost.
type keptPinger struct {
	pinger atomic.Pointer[Pinger]
	made   atomic.Int64
}

func (k *keptPinger) keep(u User, now detector.Time) {
	if now-detector.Time(k.made.Load()) <= detector.Quiet {
		return
	}
	if pinger := u.Pinger(); pinger != nil {
		k.made.Store(int64(now))
		k.pinger.Store(new(pinger))
	}
}

// get returns nil if none has been kept.
func (k *keptPinger) get() Pinger {
	if kept := k.pinger.Load(); kept != nil {
		return *kept
	}
	return nil
}

// Accepted records that the server has taken the user's credentials.
func (s *Server) Accepted(u User) { s.pool.acceptedPinger.keep(u, s.pool.now()) }

// pinger prefers the server's newest user, whose connection is the one that matters.
func (s *Server) pinger() Pinger {
	s.mu.Lock()
	newest, stream := useOf(s.requests.Back()), useOf(s.streams.Back())
	s.mu.Unlock()
	if stream.since > newest.since {
		newest = stream
	}
	if newest.user != nil {
		if pinger := newest.user.Pinger(); pinger != nil {
			return pinger
		}
	}
	return s.pool.recentPinger.get()
}

func (s *Server) ping(ctx context.Context, pinger Pinger, q detector.Question) (detector.Fault, string) {
	ctx, cancel := context.WithTimeout(ctx, detector.Routine)
	defer cancel()
	s.pings.Add(1)
	fault, detail := pinger(ctx, s, q)
	// One caller's credentials must decide nothing for the others, and a 403 reads as Unready.
	turnedAway := q == detector.Ready && fault == detector.Inconclusive || q != detector.Redial && fault == detector.Unready
	if accepted := s.pool.acceptedPinger.get(); turnedAway && accepted != nil {
		s.pings.Add(1)
		return accepted(ctx, s, q)
	}
	return fault, detail
}

// Ask pings the server for a user that needs to know now. After Close, the result is Silent.
func (s *Server) Ask(pinger Pinger, q detector.Question) detector.Fault {
	ctx := s.pool.ctx
	if q != detector.Redial {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, detector.Stalled)
		defer cancel()
	}
	fault, detail := s.ping(ctx, pinger, q)
	s.report(detector.Event{Kind: detector.Checked, Question: q, Fault: fault, Detail: detail})
	return fault
}

package session

import (
	"cmp"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// This many 429s in a row, or a 401 that another server overrules, keep a caller away for avoidFor.
	shedStrikes, avoidFor = 3, 30 * time.Second
	// A server that half works is tried again after avoidFor. Each further time that it fails within twice maxAvoid doubles that, up to maxAvoid.
	maxAvoid = 8 * time.Minute
)

// Avoidance is what one caller holds against a server that may be good for others.
type Avoidance struct {
	Server Server
	// Cause is one of a few fixed words, and Detail is for people.
	Cause, Detail string
	// Request is the kind that the server failed, if the cause is about one.
	Request string
	rank    balancer.Health
	lasts   time.Duration
	until   time.Time
}

// Avoided returns what the caller holds against the server now, if anything. Nothing is held against one that may have restarted since.
func (s *Session) Avoided(now time.Time, server Server) (_ Avoidance, avoided bool) {
	if p := s.peers[server]; p != nil && now.Before(p.hold.until) && p.epoch == server.Epoch() && !s.toleratesNow(now, p) {
		return p.hold, true
	}
	return Avoidance{}, false
}

// Rank returns the worse of the pool's rank and the caller's own.
func (s *Session) Rank(now time.Time, server Server) balancer.Health {
	hold, _ := s.Avoided(now, server)
	return max(server.Health(), hold.rank)
}

// Pick returns the best server that skip does not report, or nil. One that is preferred wins over affinity, but not over rank.
func (s *Session) Pick(now time.Time, servers Servers, preferred Server, skip func(Server) bool) Server {
	best := servers.Pick(skip)
	for best != nil && s.Rank(now, best) > best.Health() {
		rank := s.Rank(now, best)
		better := servers.Pick(func(other Server) bool { return skip(other) || s.Rank(now, other) >= rank })
		if better == nil {
			break
		}
		best = better
	}
	if preferred == nil || best == nil || s.Rank(now, preferred) > s.Rank(now, best) || preferred.Action() != detector.Keep {
		return best
	}
	// This call may not be able to reach it.
	return cmp.Or(servers.Pick(func(other Server) bool { return other != preferred || skip(other) }), best)
}

// LearnSource takes where an answer came from. Priority and fairness sheds one user at a time, so a 429 moves nobody else.
func (s *Session) LearnSource(now time.Time, server Server, source apirequest.Source) {
	p := s.peer(server)
	if source != apirequest.OwnLoad {
		p.sheds = 0
		return
	}
	p.sheds++
	if p.sheds >= shedStrikes {
		p.sheds = 0
		s.avoid(now, Avoidance{Server: server, Cause: "shedding", Detail: "it keeps answering 429", lasts: avoidFor})
	}
}

// LearnRejection takes a 401 that another server has overruled. If the same process
// took these credentials before, they have run out, and it is only the first to know.
func (s *Session) LearnRejection(now time.Time, server Server, subject Subject) {
	if s.peer(server).process.user != subject[apirequest.Authentication] {
		s.avoid(now, Avoidance{Server: server, Cause: "rejecting", Detail: "it rejects credentials that another server accepts", lasts: avoidFor})
	}
}

// avoidHalfWorking keeps the caller away for longer each time, since no ping shows that such a server is well again.
func (s *Session) avoidHalfWorking(now time.Time, server Server, req *apirequest.Request, cause, detail string) {
	last, lasts := s.peer(server).hold, avoidFor
	if now.Before(last.until) {
		return
	}
	if now.Sub(last.until) < 2*maxAvoid {
		lasts = min(max(2*last.lasts, avoidFor), maxAvoid)
	}
	request := req.Describe()
	s.avoid(now, Avoidance{Server: server, Cause: cause, Detail: detail + ": " + request, Request: request, lasts: lasts})
}

func (s *Session) avoid(now time.Time, hold Avoidance) {
	p := s.peer(hold.Server)
	hold.rank, hold.until = balancer.Degraded, now.Add(hold.lasts)
	if !now.Before(p.hold.until) {
		s.avoidances = append(s.avoidances, hold)
	}
	p.hold = hold
}

// TakeAvoidances returns the servers that the caller has begun to avoid since the last call.
func (s *Session) TakeAvoidances() []Avoidance {
	taken := s.avoidances
	s.avoidances = nil
	return taken
}

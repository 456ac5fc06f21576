package pool

import (
	"cmp"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// recentUse is how lately a server must have been used for leaving it to be a failover.
	recentUse = time.Minute
	// maxFailovers bounds those that wait for the log, and those that wait for TakeFailovers.
	maxFailovers = 64
)

// Failover is the leaving of a server that was in use.
type Failover struct {
	Time time.Time
	// From is that server, and To the one that the client prefers now. Each is the address that the control plane gave, if it gave one.
	From, To string
	// Cause is one of a few fixed words. Request is the kind that the server failed, if the cause is about one.
	Cause, Request string
}

// departure is a failover as the log tells it.
type departure struct {
	from, to               *standing
	cause, detail, request string
	users                  int
}

func (s *standing) address() string { return cmp.Or(s.member.Address, s.target.HostPort) }

// announce tells the server's users of its standing, and the log if that is a failover.
func (p *Pool) announce(s *Server, was *standing) {
	now, users := s.standing.Load(), s.Users()
	for _, u := range users {
		u.Reconsider(now.action)
	}
	inUse := len(users) > 0 || p.now()-detector.Time(s.used.Load()) < recentUse
	// Going from the configured server to the advertised ones is how a client starts.
	starting := now.health == balancer.Standby && was.member.Address == ""
	if was.action == detector.Keep && now.action != detector.Keep && inUse && !starting && p.ctx.Err() == nil {
		cause, detail := now.cause()
		// Work leaves a server only for a better one, so there is a home.
		p.recordFailover(departure{now, p.Home().standing.Load(), cause, detail, "", len(users)})
	}
}

// CallerLeft records the failover of one caller, with so many users, from a server that may be good for the others.
func (p *Pool) CallerLeft(from, to *Server, cause, detail, request string, users int) {
	p.do(func() {
		p.recordFailover(departure{from.standing.Load(), to.standing.Load(), cause, detail, request, users})
	})
}

func (p *Pool) recordFailover(d departure) {
	if p.config.OnFailover != nil {
		p.config.OnFailover(d.from.target.HostPort, d.cause)
	}
	p.recentMu.Lock()
	p.recent = append(p.recent[max(len(p.recent)-maxFailovers+1, 0):], Failover{Time: time.Now(), From: d.from.address(), To: d.to.address(), Cause: d.cause, Request: d.request})
	p.recentMu.Unlock()
	select {
	case p.failovers <- d:
	default: // The log is stuck.
	}
}

// TakeFailovers returns those since the last call, the oldest first.
func (p *Pool) TakeFailovers() []Failover {
	p.recentMu.Lock()
	defer p.recentMu.Unlock()
	taken := slices.Clip(p.recent)
	p.recent = nil
	return taken
}

func (p *Pool) logFailovers() {
	for d := range p.failovers {
		message := "Failing over"
		if d.cause == balancer.Draining.String() {
			message = "Leaving a drained server"
		}
		p.config.Log.Info(message, "server", d.from.target.HostPort, "cause", d.cause, "detail", d.detail, "to", d.to.target.HostPort, "open", d.users)
	}
}

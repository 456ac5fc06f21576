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
	// Cause is one of a few fixed words.
	Cause string
}

// departure is a failover as the log tells it.
type departure struct {
	from, to *standing
	users    int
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
	if was.action != Keep || now.action == Keep || !inUse || starting || p.ctx.Err() != nil {
		return
	}
	cause, _ := now.cause()
	if p.config.OnFailover != nil {
		p.config.OnFailover(now.target.HostPort, cause)
	}
	// Work leaves a server only for a better one, so there is a home.
	to := p.Home().standing.Load()
	p.recentMu.Lock()
	p.recent = append(p.recent[max(len(p.recent)-maxFailovers+1, 0):], Failover{Time: time.Now(), From: now.address(), To: to.address(), Cause: cause})
	p.recentMu.Unlock()
	select {
	case p.failovers <- departure{now, to, len(users)}:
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
		cause, detail := d.from.cause()
		if cause == balancer.Draining.String() {
			message = "Leaving a drained server"
		}
		p.config.Log.Info(message, "server", d.from.target.HostPort, "cause", cause, "detail", detail, "to", d.to.target.HostPort, "open", d.users)
	}
}

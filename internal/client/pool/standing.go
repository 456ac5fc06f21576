package pool

import (
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

// Standing tells a server's users what to do, from least to most urgent.
type Standing uint8

const (
	// Keep means that no server is better, even if this one looks bad: a wrong
	// verdict must never cause an outage.
	Keep Standing = iota
	// Leave means that the server works, but streams should go soon.
	Leave
	// Flee means that reads and streams should go now. Writes may yet finish.
	Flee
	// Abandon means that the server has lost its storage. Stop waiting for answers.
	Abandon
	// Gone means that the server is confirmed silent. Its connections are dead too.
	Gone
)

// recentUse is how lately a server must have been used for leaving it to be a failover.
const recentUse = time.Minute

// healthLocked merges the control plane's rank with the client's verdict.
func (s *Server) healthLocked() balancer.Health {
	pushed := s.listing.Load().member.Health
	switch {
	case s.fault == None:
		return pushed
	case s.fault == Slow || s.fault == Shedding:
		return max(pushed, balancer.Degraded)
	case s.fault >= Unreachable || pushed >= balancer.Standby:
		return balancer.Dead
	default:
		return balancer.Unhealthy
	}
}

func (s *Server) standingLocked(best balancer.Health) Standing {
	pushed := s.listing.Load().member.Health
	switch {
	case s.Health() <= best && (s.withdrawn == 0 || best >= balancer.Unhealthy):
		return Keep
	case s.fault == Silent:
		return Gone
	case s.fault == NoStorage:
		return Abandon
	case s.fault != None && s.fault != Shedding, pushed == balancer.Degraded, pushed >= balancer.Unhealthy:
		return Flee
	default:
		return Leave
	}
}

// AbandonedSince reports whether the server's work was given up at any time from
// just before start. Its connections may have been closed under other work too.
func (s *Server) AbandonedSince(start time.Time) bool {
	return s.Standing() >= Abandon || time.Duration(s.abandoned.Load()) > start.Sub(s.pool.epoch)-time.Second
}

// standLocked sets the server's standing, and tells its users.
func (s *Server) standLocked(best balancer.Health) {
	now := s.standingLocked(best)
	was := Standing(s.standing.Swap(uint32(now))) //nolint:gosec // Stored from a Standing.
	if max(was, now) >= Abandon {
		s.abandoned.Store(int64(s.pool.now()))
	}

	s.usersMu.Lock()
	inUse := len(s.users) > 0 || s.pool.now()-time.Duration(s.used.Load()) < recentUse
	for u := range s.users {
		u.Reconsider(now)
	}
	s.usersMu.Unlock()

	// Going from the configured server to the advertised ones is how a client starts.
	starting := s.Health() == balancer.Standby && !s.advertised
	s.advertised = s.listing.Load().member.Address != ""
	if was == Keep && now != Keep && inUse && !starting && s.pool.ctx.Err() == nil {
		cause, detail := s.causeLocked()
		server := s.Target().HostPort
		s.pool.config.Log.Info("Failing over", "server", server, "cause", cause, "detail", detail)
		if s.pool.config.OnFailover != nil {
			s.pool.config.OnFailover(server, cause)
		}
	}
}

// causeLocked returns one of a few fixed words for what is against the server, and more for people.
func (s *Server) causeLocked() (cause, detail string) {
	member := s.listing.Load().member
	switch {
	case s.fault != None:
		return s.fault.String(), s.detail
	case s.withdrawn != 0 || member.Health == balancer.Standby:
		return "withdrawn", "not advertised by the control plane"
	case member.Health != balancer.Healthy:
		return member.Health.String(), "control plane: " + member.Reason
	default:
		return "", ""
	}
}

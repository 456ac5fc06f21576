package pool

import (
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// standing is all that is held of a server at one moment. It is immutable.
type standing struct {
	listing
	withdrawn bool
	verdict   detector.Verdict
	health    balancer.Health
	action    detector.Action
}

// rank merges the control plane's word with the client's verdict.
func rank(pushed balancer.Health, v detector.Verdict) balancer.Health {
	switch {
	case v.State == detector.Up:
		return pushed
	case v.State == detector.Avoided:
		return max(pushed, balancer.Degraded)
	case v.Fault >= detector.Unreachable || pushed >= balancer.Standby:
		return balancer.Dead
	default:
		return balancer.Unhealthy
	}
}

// choose returns the action, given the rank of the best server.
func (s *standing) choose(best balancer.Health) detector.Action {
	switch pushed := s.member.Health; {
	case s.health <= best && (!s.withdrawn || best >= balancer.Unhealthy):
		return detector.Keep
	case s.verdict.Is(detector.Down, detector.Silent):
		return detector.CloseConns
	case s.verdict.Is(detector.Down, detector.NoStorage):
		return detector.FailWrites
	case s.health >= balancer.Unhealthy, s.verdict.Fault == detector.Slow, pushed == balancer.Degraded:
		return detector.MoveReads
	case s.verdict.Fault > detector.Slow && pushed <= best && !s.withdrawn:
		// It is recovering, and what has not left may stay.
		return detector.Keep
	default:
		return detector.Leave
	}
}

// cause returns one of a few fixed words for what is against the server, and more for people.
func (s *standing) cause() (cause, detail string) {
	switch {
	case s.verdict.State != detector.Up:
		return s.verdict.Fault.String(), s.verdict.Detail
	case s.withdrawn || s.member.Health == balancer.Standby:
		return "withdrawn", "not advertised by the control plane"
	case s.member.Health != balancer.Healthy:
		return s.member.Health.String(), "control plane: " + s.member.Reason
	default:
		return "", ""
	}
}

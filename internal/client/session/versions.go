package session

import (
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// tooOldFor is how long a server that is too old is passed over. It may be upgraded at any time.
	tooOldFor = 10 * time.Second
	// TooOld is the rank of such a server, below all that may be used.
	TooOld = balancer.Dead + 1
)

// LearnTooOld takes a server that is older than the caller asks for, and the others that the caller can reach.
func (s *Session) LearnTooOld(now time.Time, server Server, all ...Server) {
	for _, other := range all {
		s.peer(other)
	}
	p := s.peer(server)
	p.older = true
	if !s.ToleratesOlder || s.HasNewer(now, server, nil) {
		p.hold = Avoidance{Server: server, Cause: "too_old", Detail: "it is older than this client may use", rank: TooOld, until: now.Add(tooOldFor)}
	}
}

// LearnNewEnough undoes LearnTooOld.
func (s *Session) LearnNewEnough(server Server) {
	p := s.peer(server)
	p.older = false
	if p.hold.rank == TooOld {
		p.hold = Avoidance{}
	}
}

// HasNewer reports whether a server that is not known to be too old ranks as well as the older one would. skip, if set, leaves some out.
func (s *Session) HasNewer(now time.Time, older Server, skip func(Server) bool) bool {
	for server, p := range s.peers {
		switch {
		case server == older, server.Forgotten(), p.older && p.epoch == server.Epoch(), skip != nil && skip(server):
		case s.Rank(now, server) <= older.Health():
			return true
		}
	}
	return false
}

// toleratesNow reports whether all that is held against a server is its version, while there is none to prefer to it.
func (s *Session) toleratesNow(now time.Time, p *peer) bool {
	return s.ToleratesOlder && p.hold.rank == TooOld && !s.HasNewer(now, p.hold.Server, nil)
}

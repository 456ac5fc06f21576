package session

import (
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
)

const (
	// DoubtFor is how long a write in doubt holds later ones back. Plain client-go keeps its order by staying
	// on a silent server for this long. The server's own deadline is no proof, since a paused machine's clock may stop.
	DoubtFor = 45 * time.Second
	// lateFor is how long writes avoid a server on which one is late. It outlasts the detector's verdict on a lost etcd.
	lateFor = 10 * time.Second
)

// Doubt is a write that may yet be applied, though its caller has been told that it failed.
type Doubt struct {
	Server Server
	// Awaited means that its answer may still come. If not, a later write may follow it to the same server, as in plain client-go.
	Awaited bool
	change  apirequest.Change
	until   time.Time
}

// Settle ends the doubt: the write has been answered, or its server's process is gone.
func (d *Doubt) Settle() { d.until = time.Time{} }

// Open reports whether it still holds later writes back.
func (d *Doubt) Open(now time.Time) bool { return now.Before(d.until) }

// doubts are never forgotten before their time.
type doubts struct {
	byTarget map[apirequest.Target][]*Doubt
	// all has the oldest first.
	all []*Doubt
}

// LearnDoubt takes a write that may have reached the server, and has not been answered for good.
func (s *Session) LearnDoubt(now time.Time, server Server, change apirequest.Change) *Doubt {
	if !s.HasDoubts(now) {
		s.byTarget = map[apirequest.Target][]*Doubt{}
	}
	d := &Doubt{Server: server, change: change, until: now.Add(DoubtFor)}
	s.all, s.byTarget[change.Target] = append(s.all, d), append(s.byTarget[change.Target], d)
	return d
}

// HasDoubts reports whether it is worth finding out what a write changes.
func (s *Session) HasDoubts(now time.Time) bool {
	for len(s.all) > 0 && !s.all[0].Open(now) {
		target := s.all[0].change.Target
		s.all, s.byTarget[target] = s.all[1:], s.byTarget[target][1:]
		if len(s.byTarget[target]) == 0 {
			delete(s.byTarget, target)
		}
	}
	return len(s.all) > 0
}

// Ahead returns the writes in doubt that a change must not overtake.
func (s *Session) Ahead(change apirequest.Change) []*Doubt {
	candidates, collection := s.all, change.Target
	if change.Name != "" {
		collection.Name = ""
		candidates = slices.Concat(s.byTarget[change.Target], s.byTarget[collection])
	}
	return slices.DeleteFunc(slices.Clone(candidates), func(d *Doubt) bool { return !d.change.CouldUndo(change) })
}

// Asks is whether a server asks for a body that is withheld. An apiserver does, and a gateway before it may not.
type Asks uint8

// A server has to show which it is.
const (
	MayAsk Asks = iota
	// HasNotAsked is for one that has had its chance.
	HasNotAsked
	AlwaysAsks
	NeverAsks
)

// Asks returns what is known of the server. One that did not ask gets another chance after a time, since it may only have been slow.
func (s *Session) Asks(now time.Time, server Server) Asks {
	p := s.peer(server)
	if p.asks == NeverAsks && now.Sub(p.asksAt) >= standsFor {
		return HasNotAsked
	}
	return p.asks
}

// LearnAsks takes what a write has shown.
func (s *Session) LearnAsks(now time.Time, server Server, asks Asks) {
	p := s.peer(server)
	p.asks, p.asksAt = asks, now
}

// LearnLateWrite takes a write that the server has had whole, and has not answered in time. It may have
// lost etcd, and would then go on asking for bodies. Any answer from its storage ends that suspicion.
func (s *Session) LearnLateWrite(now time.Time, server Server) {
	s.peer(server).lateUntil = now.Add(lateFor)
}

// WritesAreLate reports whether a new write is safer elsewhere.
func (s *Session) WritesAreLate(now time.Time, server Server) bool {
	return now.Before(s.peer(server).lateUntil)
}

package session

import (
	"hash/maphash"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
)

const (
	// aheadFor is how long after a server's answer it may still know more than the others.
	aheadFor = 10 * time.Second
	// standsFor is how long the outcome of a recheck stands before the servers are compared again.
	standsFor = time.Minute
)

// Subject is what each stage's decision depends on. It is hashed, so that no credential is kept.
type Subject [apirequest.Stages]uint64

var seed = maphash.MakeSeed()

// SubjectOf describes a request. The certificate is any number that tells one client certificate from another.
func SubjectOf(req *apirequest.Request, header http.Header, certificate uint64) (s Subject) {
	type user struct {
		certificate uint64
		token       string
	}
	type permission struct {
		user, as uint64
		class    apirequest.Class
		// A field selector may name the object, and an authorizer may look at either selector.
		method, path, fields, labels string
	}
	var as uint64
	for name, values := range header {
		for _, value := range values {
			if strings.HasPrefix(name, "Impersonate-") {
				as += maphash.Comparable(seed, [...]string{name, value})
			}
		}
	}
	s[apirequest.Authentication] = maphash.Comparable(seed, user{certificate, header.Get("Authorization")})
	s[apirequest.Authorization] = maphash.Comparable(seed, permission{
		s[apirequest.Authentication], as, req.Class, req.Method, req.Path, req.Query.Get("fieldSelector"), req.Query.Get("labelSelector"),
	})
	s[apirequest.Routing] = maphash.Comparable(seed, [...]string{req.Resource, req.Version, req.Subresource})
	if req.Resource == "" {
		s[apirequest.Routing] = maphash.String(seed, req.Path)
	}
	return s
}

// denials remembers which server last let a subject pass each stage, or denied it there.
// A denial carries no version, so this is all that can keep a move from taking back an answer.
type denials struct {
	decisions [apirequest.Stages]recent[uint64, decision]
	// grantedAt is when a denial last turned into a grant. That may have granted more, and other servers may not know yet.
	grantedAt [apirequest.Stages]time.Time
}

// decision is what the caller was last told.
type decision struct {
	server  Server
	process *process
	at      time.Time
	denied  bool
	// checked is when the servers were last compared. For a time, such requests go straight to this one.
	checked time.Time
}

// last returns the zero value if the caller has been told nothing. A later grant outdates all but who said what.
func (d *denials) last(subject Subject, stage apirequest.Stage) decision {
	last, _ := d.decisions[stage].get(subject[stage])
	if last.at.Before(d.grantedAt[stage]) {
		last.process, last.checked = nil, time.Time{}
	}
	return last
}

// Preferred returns the server whose word stood at the last recheck, or nil.
func (s *Session) Preferred(now time.Time, subject Subject) Server {
	for stage := apirequest.Stages; stage > 0; stage-- {
		if last := s.last(subject, stage-1); now.Sub(last.checked) < standsFor {
			return last.server
		}
	}
	return nil
}

// Recheck is how to check one denial.
type Recheck struct {
	// Candidates could rightly overrule it. The likeliest is first.
	Candidates []Server
	// Paid means that asking them costs budget.
	Paid bool
	// Granter last let the subject pass this stage, at GrantedAt. It is nil if none did, or if the caller has been denied since.
	Granter   Server
	GrantedAt time.Time
}

// PlanRecheck returns who may know better than the server that denied the subject at that stage.
func (s *Session) PlanRecheck(now time.Time, subject Subject, stage apirequest.Stage, denier Server, all []Server) (r Recheck) {
	last := s.last(subject, stage)
	if !last.denied && slices.Contains(all, last.server) {
		r.Granter, r.GrantedAt = last.server, last.at
	}
	switch {
	case last.denied && now.Sub(last.checked) < standsFor, s.Revoked(subject, stage, denier):
		// This denial was expected. Only a server that has since taken a write or answered discovery can know of a change.
		r.Paid = true
		r.Candidates = slices.DeleteFunc(all, func(other Server) bool {
			promised := s.peer(other).promised
			return !promised.After(last.at) || now.Sub(promised) > aheadFor
		})
	case stage == apirequest.Authorization:
		// Every server comes to the same rules, so one that the caller has not just heard from has nothing to add.
		r.Candidates = slices.DeleteFunc(all, func(other Server) bool { return now.Sub(s.AnsweredAt(other)) > aheadFor })
	default:
		// Keys and versions may differ for good.
		r.Candidates = all
	}
	if r.Granter != nil {
		r.Candidates = append([]Server{last.server}, r.Candidates...)
	}
	return r
}

// Revoked reports whether a denial is from the very process that allowed the subject before. Its caches only move forward.
func (s *Session) Revoked(subject Subject, stage apirequest.Stage, denier Server) bool {
	last := s.last(subject, stage)
	return !last.denied && last.process == s.peer(denier).process
}

// AnsweredAt returns when the server last let a request through.
func (s *Session) AnsweredAt(server Server) time.Time { return s.peer(server).answered }

// Decided is the answer that a caller gets.
type Decided struct {
	Server Server
	// Reached is the stage that denied it, and Overruled the one at which another server had. Each is Stages if there is none.
	Reached, Overruled apirequest.Stage
}

// LearnDecision takes the answer that the caller gets.
func (s *Session) LearnDecision(now time.Time, req *apirequest.Request, subject Subject, d Decided) {
	p := s.peer(d.Server)
	for stage := range min(d.Reached+1, apirequest.Stages) {
		last, denied := s.last(subject, stage), stage == d.Reached
		if last.denied && !denied {
			s.grantedAt[stage] = now
		}
		next := decision{server: d.Server, process: p.process, at: now, denied: denied}
		switch {
		case stage == d.Overruled, denied && (!last.denied || now.Sub(last.checked) >= standsFor):
			next.checked = now
		case denied, !last.denied && last.server == d.Server:
			next.checked = last.checked
		}
		s.decisions[stage].put(subject[stage], next)
	}
	if d.Reached != apirequest.Stages {
		return
	}
	p.answered, p.process.user = now, subject[apirequest.Authentication]
	if req.Class == apirequest.Write || req.Discovery() {
		p.promised = now
	}
}

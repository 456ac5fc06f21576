package transport

import (
	"hash/maphash"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/utils/lru"

	"github.com/apilb/apilb/internal/client/budget"
	"github.com/apilb/apilb/internal/client/pool"
)

const (
	// recent is how long after a server's answer it may still know more than the others.
	recent = 10 * time.Second
	// standsFor is how long the outcome of a check stands before the servers are compared again.
	standsFor   = time.Minute
	maxOpinions = 4096
)

// hurdle is one of the things that a server decides from its own caches, in the order that it does.
type hurdle uint8

const (
	authentication hurdle = iota
	authorization
	routing
	// hurdles is their number, and stands for a request that took them all.
	hurdles
)

// stoppedAt returns the hurdle that an answer fell at.
func stoppedAt(out outcome) hurdle {
	switch {
	case out.source != ownCaches:
		return hurdles
	case out.resp.StatusCode == http.StatusUnauthorized:
		return authentication
	case out.resp.StatusCode == http.StatusForbidden:
		return authorization
	}
	return routing
}

// subject is what each hurdle's decision depends on. It is hashed, so that no credential is kept.
type subject [hurdles]uint64

var seed = maphash.MakeSeed()

func (c *call) subject() (s subject) {
	type user struct {
		route *route // It holds the client certificate.
		token string
	}
	type permission struct {
		user, as     uint64
		class        class
		method, path string
	}
	var as uint64
	for _, name := range slices.Concat(c.req.Header["Impersonate-User"], c.req.Header["Impersonate-Group"]) {
		as += maphash.String(seed, name)
	}
	s[authentication] = maphash.Comparable(seed, user{c.route, c.req.Header.Get("Authorization")})
	s[authorization] = maphash.Comparable(seed, permission{s[authentication], as, c.class, c.req.Method, c.path})
	if s[routing] = maphash.Comparable(seed, [...]string{c.resource, c.version, c.subresource}); c.resource == "" {
		s[routing] = maphash.String(seed, c.path)
	}
	return s
}

// opinions remembers which server last let a kind of request pass each hurdle, or stopped it there.
// A refusal carries no version, so this is all that can keep a move from taking back an answer.
type opinions struct {
	// budget pays for checks of refusals that have been checked before.
	budget budget.Budget
	// checked is the latest of any opinion, or nil.
	checked atomic.Pointer[time.Time]

	runs *runs

	mu       sync.Mutex
	told     [hurdles]*lru.Cache // of *opinion, by subject
	contacts map[*pool.Server]contact
	// relented is when a refusal last turned into a grant. That may have granted more, and other servers may not know yet.
	relented [hurdles]time.Time
}

// opinion is what the caller was last told.
type opinion struct {
	server  *pool.Server
	epoch   uint64
	at      time.Time
	refused bool
	// outdated opinions are from before a refusal turned into a grant.
	outdated bool
	// checked is when the servers were last compared. For a time, such requests go straight to this one.
	checked time.Time
}

// contact is when a server last gave the caller a good answer, and when one that makes it expect more: to a write, or of discovery.
type contact struct {
	answered, promised time.Time
	// user is whom it answered, in which epoch.
	user, epoch uint64
}

func newOpinions(r *runs) *opinions {
	o := &opinions{runs: r, contacts: map[*pool.Server]contact{}}
	for h := range o.told {
		o.told[h] = lru.New(maxOpinions)
	}
	return o
}

// lastLocked returns nil if the caller has been told nothing.
func (o *opinions) lastLocked(s subject, h hurdle) *opinion {
	found, _ := o.told[h].Get(s[h])
	last, _ := found.(*opinion)
	return last
}

// last returns the zero value if the caller has been told nothing.
func (o *opinions) last(s subject, h hurdle) opinion {
	o.mu.Lock()
	defer o.mu.Unlock()
	last := o.lastLocked(s, h)
	switch {
	case last == nil:
		return opinion{}
	case last.at.Before(o.relented[h]):
		return opinion{server: last.server, at: last.at, refused: last.refused, outdated: true}
	}
	return *last
}

// accepted reports whether the server's present process has taken these credentials. If so, they have run out, and it is only the first to know.
func (o *opinions) accepted(s subject, server *pool.Server) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.contacts[server].user == s[authentication] && o.contacts[server].epoch == o.runs.of(server)
}

// preferred returns the server whose word stood at the last check, or nil.
func (o *opinions) preferred(s subject) *pool.Server {
	if checked := o.checked.Load(); checked == nil || time.Since(*checked) > standsFor {
		return nil
	}
	for h := hurdles; h > 0; h-- {
		if last := o.last(s, h-1); time.Since(last.checked) < standsFor {
			return last.server
		}
	}
	return nil
}

// witnesses returns the servers that could rightly overrule a refusal, likeliest first, and whether asking them costs budget.
func (o *opinions) witnesses(s subject, h hurdle, refuser *pool.Server, all []*pool.Server) (servers []*pool.Server, paid bool) {
	last := o.last(s, h)
	o.mu.Lock()
	defer o.mu.Unlock()
	since := func(from time.Time, when func(contact) time.Time) []*pool.Server {
		return slices.DeleteFunc(all, func(s *pool.Server) bool {
			at := when(o.contacts[s])
			return !at.After(from) || time.Since(at) > recent
		})
	}
	switch {
	case last.refused && time.Since(last.checked) < standsFor, o.withdrawn(last, refuser):
		// The refusal is no surprise, unless another server has raised hopes since.
		servers, paid = since(last.at, func(c contact) time.Time { return c.promised }), true
	case h == authorization:
		// Every server comes to the same rules, so one that the caller never heard from has nothing to add.
		servers = since(time.Time{}, func(c contact) time.Time { return c.answered })
	default:
		servers = all
	}
	if last.server != nil && !last.refused {
		servers = append([]*pool.Server{last.server}, servers...)
	}
	return servers, paid
}

// withdrawn reports whether a refusal is from the very process that allowed it before. Its caches only move forward.
func (o *opinions) withdrawn(last opinion, refuser *pool.Server) bool {
	return !last.refused && !last.outdated && last.server == refuser && last.epoch == o.runs.of(refuser)
}

// answeredAt returns when the server last gave a good answer.
func (o *opinions) answeredAt(s *pool.Server) time.Time {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.contacts[s].answered
}

// record notes the answer that the caller gets. contested is the hurdle at which another server stopped the request, if one did.
func (o *opinions) record(c *call, s subject, out outcome, contested hurdle) {
	server, stopped, now := out.attempt.server, stoppedAt(out), time.Now()
	o.mu.Lock()
	defer o.mu.Unlock()
	for h := range min(stopped+1, hurdles) {
		last := o.lastLocked(s, h)
		switch {
		case last == nil:
			last = &opinion{}
			o.told[h].Add(s[h], last)
		case last.refused && h != stopped:
			o.relented[h], last.checked = now, time.Time{}
		case last.at.Before(o.relented[h]):
			last.checked = time.Time{}
		}
		if h == contested || h == stopped && (!last.refused || now.Sub(last.checked) >= standsFor) {
			last.checked = now
			o.checked.Store(new(now))
		} else if h != stopped && last.server != server {
			last.checked = time.Time{}
		}
		last.server, last.epoch, last.at, last.refused = server, o.runs.of(server), now, h == stopped
	}
	if stopped != hurdles {
		return
	}
	met, known := o.contacts[server]
	if !known {
		maps.DeleteFunc(o.contacts, func(s *pool.Server, _ contact) bool { return s.Forgotten() })
	}
	if met.answered, met.user, met.epoch = now, s[authentication], o.runs.of(server); c.class == classOnce || c.discovery() {
		met.promised = now
	}
	o.contacts[server] = met
}

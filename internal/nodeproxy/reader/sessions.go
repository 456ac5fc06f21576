package reader

import (
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"
)

// keepFor is how long after its last request an accepted token keeps its place. It outlasts
// a write in doubt, and bounds how many closed connections a stream of new tokens can leave in memory.
const keepFor = time.Minute

// errUnauthorized has the apiserver's own words.
var errUnauthorized = errors.New("Unauthorized")

// sessions is safe for concurrent use.
type sessions struct {
	config  Config
	unsent  func(error)
	checker *tokenChecker

	mu       sync.Mutex
	byCaller map[caller]*session
	// tokens counts the callers that have one. There are only as many others as the proxy has identities.
	tokens int
}

func newSessions(config Config, unsent func(error)) *sessions {
	return &sessions{config: config, unsent: unsent, checker: newTokenChecker(config), byCaller: map[caller]*session{}}
}

// acquire returns the caller's session, which must be released. Only a caller with a token can be refused.
func (all *sessions) acquire(req *http.Request, c caller) (*session, error) {
	if s := all.known(c); s != nil {
		return s, nil
	}
	var checked standing
	if c.hasToken() {
		checked = all.checker.check(req, c)
	}
	if checked == rejected {
		return nil, errUnauthorized
	}
	if err := req.Context().Err(); err != nil {
		return nil, err
	}
	return all.admit(c, checked)
}

// known returns nil if the caller is new, or its token must be checked again.
func (all *sessions) known(c caller) *session {
	all.mu.Lock()
	defer all.mu.Unlock()
	s := all.byCaller[c]
	if s == nil || c.hasToken() && s.standing() == rejected {
		return nil
	}
	s.open++
	return s
}

func (all *sessions) admit(c caller, checked standing) (*session, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	s := all.byCaller[c]
	if s == nil {
		switch {
		case !c.hasToken():
			all.forgetExpiredLocked()
		case all.tokens < all.config.MaxCallers || all.evictLocked():
			all.tokens++
		default:
			return nil, fmt.Errorf("apilb proxy is at its limit of %d tokens in use: try again later, or raise --max-callers", all.config.MaxCallers)
		}
		s = newSession(all.config, c, all.unsent)
		all.byCaller[c] = s
	}
	s.stand(checked)
	s.open++
	return s, nil
}

// evictLocked forgets the token that has been idle for longest, of those that may go, and reports whether there was one.
func (all *sessions) evictLocked() bool {
	var oldest *session
	now := time.Now()
	for c, s := range all.byCaller {
		mayGo := c.hasToken() && s.open == 0 && (s.standing() != accepted || now.Sub(s.used) >= keepFor)
		if mayGo && (oldest == nil || s.used.Before(oldest.used)) {
			oldest = s
		}
	}
	if oldest != nil {
		all.forgetLocked(oldest)
	}
	return oldest != nil
}

// forgetExpiredLocked keeps each rotation of an identity from leaving a session behind for good.
func (all *sessions) forgetExpiredLocked() {
	for c, s := range all.byCaller {
		if c.certificate != nil && s.open == 0 && time.Now().After(c.certificate.Leaf.NotAfter) {
			all.forgetLocked(s)
		}
	}
}

func (all *sessions) forgetLocked(s *session) {
	delete(all.byCaller, s.caller)
	if s.caller.hasToken() {
		all.tokens--
	}
	// A TLS goodbye could block.
	go s.closeIdleConnections()
}

func (all *sessions) release(s *session) {
	all.mu.Lock()
	defer all.mu.Unlock()
	s.open--
	s.used = time.Now()
}

func (all *sessions) close() {
	all.checker.session.closeIdleConnections()
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, s := range all.byCaller {
		s.closeIdleConnections()
	}
}

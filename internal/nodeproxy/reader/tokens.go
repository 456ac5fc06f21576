package reader

import (
	"context"
	"net/http"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	// maxChecks is how many tokens are checked at once, and so bounds the connections that checks open.
	maxChecks = 16
	// checkTimeout is when a check is given up. The caller's own request then shows what is wrong.
	checkTimeout = 3 * time.Second
)

// standing is what the apiservers last said of a caller's credentials.
type standing uint32

const (
	unchecked standing = iota
	accepted
	rejected
)

func standingOf(resp *http.Response) standing {
	if resp.StatusCode == http.StatusUnauthorized {
		return rejected
	}
	return accepted
}

// tokenChecker asks whether the apiservers know a token, before that gets a session and connections of its own.
// An apiserver closes an HTTP/2 connection after a 401, and net/http keeps a closed one in memory for 90 s. So all
// checks share HTTP/1.1 connections, with no client certificate. Passing gives no rights: each request is still authenticated.
type tokenChecker struct {
	session *session
	places  chan struct{}
	checks  singleflight.Group
}

func newTokenChecker(config Config) *tokenChecker {
	// The metrics count callers' requests alone.
	config.Counters = nil
	return &tokenChecker{session: newSession(config, caller{}, nil), places: make(chan struct{}, maxChecks)}
}

// check waits its turn for as long as the request does. Requests that bring one token at the same time share a check.
func (t *tokenChecker) check(req *http.Request, c caller) standing {
	select {
	case t.places <- struct{}{}:
		defer func() { <-t.places }()
	case <-req.Context().Done():
		return unchecked
	}
	result, _, _ := t.checks.Do(string(c.token[:]), func() (any, error) {
		// Cancelling it with the request would close its connection.
		ctx, cancel := context.WithTimeout(context.Background(), checkTimeout)
		defer cancel()
		ask, err := http.NewRequestWithContext(ctx, http.MethodGet, origin.JoinPath("version").String(), nil)
		if err != nil {
			return unchecked, err
		}
		ask.Header = http.Header{"Authorization": {req.Header.Get("Authorization")}, "User-Agent": {req.UserAgent()}}
		resp, err := t.session.balanced().RoundTrip(ask)
		if err != nil {
			return unchecked, err
		}
		defer resp.Body.Close()
		return standingOf(resp), nil
	})
	return result.(standing)
}

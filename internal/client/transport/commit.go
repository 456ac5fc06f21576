package transport

import (
	"io"
	"net/http"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
)

// commit lets the attempt take effect, if its machine allows that, and else ends it. It reports which.
func (a *attempt) commit() bool {
	c, allowed := a.call, true
	if c.Class == apirequest.Write {
		x := a.exchange.Load()
		allowed = x != nil && x.commit(a)
	}
	if !allowed {
		a.cancel(errHedgeLost)
		return false
	}
	a.withheld.Store(false)
	body := a.body.Load()
	if body == nil {
		return true
	}
	content, err := a.call.body.open()
	if err != nil {
		a.cancel(err)
		return false
	}
	body.release(content)
	return true
}

// commit asks the machine. While the attempt is committed, its connection is not closed under it.
func (x *exchange) commit(a *attempt) (allowed bool) {
	x.step(func(now time.Time) {
		allowed = a.ctx.Err() == nil && x.machine.Commit(now, a.Attempt)
		if allowed {
			a.sent.Store(true)
			a.pinned.Swap(a.conn.Load().pin()).unpin(false)
		}
	})
	if a.ended.Load() {
		a.pinned.Swap(nil).unpin(false)
	}
	return allowed
}

// uncommit follows net/http's asking for another connection or body. It does that only when it knows
// that the server did not process the request, as after a GOAWAY.
func (a *attempt) uncommit() {
	if x := a.exchange.Load(); x != nil && a.sent.Load() && a.call.route.Traced() && !replayedByNetHTTP(a.call.req) {
		x.step(func(time.Time) {
			a.sent.Store(false)
			a.Committed = false
		})
	}
}

// replayedByNetHTTP reports whether it would send the request again by itself even though it may have been processed.
func replayedByNetHTTP(req *http.Request) bool {
	switch req.Method {
	case http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete:
		return req.Header["Idempotency-Key"] != nil || req.Header["X-Idempotency-Key"] != nil
	}
	return true
}

// newBody is the request's GetBody, so that net/http's own second try is held back like its first.
func (a *attempt) newBody() (io.ReadCloser, error) {
	if a.body.Load() != nil {
		a.uncommit()
	}
	if a.call.body.usedUp() {
		return nil, errNotRepeatable
	}
	body := &withheldBody{ctx: a.ctx, decided: make(chan struct{})}
	a.body.Store(body)
	return body, nil
}

// asked takes the server's 100 Continue.
func (a *attempt) asked() {
	a.wasAsked.Store(true)
	a.sendBody()
}

func (a *attempt) sendBody() {
	if a.withheld.Swap(false) {
		a.commit()
	}
}

// probe finds out why a server has not asked for the body. If it is alive, it may be a gateway that never will, and gets the body as it would without us.
func (a *attempt) probe() {
	if a.conn.Load() == nil || !a.withheld.Load() {
		return
	}
	switch fault := a.path.ask(a.ctx, a.Pinger(), detector.Live); {
	case fault == detector.Silent:
	case fault.Answered() && a.conn.Load().shared:
		a.sendBody()
	case a.withheld.Swap(false):
		// Over HTTP/1.1, net/http waits for the body before it reports that the connection is gone. So the write starts again.
		if fault.Answered() {
			a.call.balancer.locked(func(now time.Time) { a.call.balancer.session.LearnAsks(now, a.server, session.NeverAsks) })
		}
		a.cancel(errConnDead)
	}
}

// learnAsks takes the answer to a write that expected to be asked for its body.
func (a *attempt) learnAsks(code int) {
	b := a.call.balancer
	b.locked(func(now time.Time) {
		// An apiserver may turn a write away before it reads the body. That says nothing against one that has asked before.
		excused := code >= http.StatusBadRequest && b.session.Asks(now, a.server) == session.AlwaysAsks
		if a.wasAsked.Load() {
			b.session.LearnAsks(now, a.server, session.AlwaysAsks)
		} else if code == http.StatusExpectationFailed || a.sent.Load() && !excused {
			b.session.LearnAsks(now, a.server, session.NeverAsks)
		}
	})
}

package retry

import (
	"net/http"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
)

// Outcome is how an attempt ended. Later ones serve the caller better.
type Outcome uint8

const (
	// Running attempts have not ended.
	Running Outcome = iota
	// Dropped means that this client gave up the connection. The server may well answer on another.
	Dropped
	// Unsent requests provably never reached the server.
	Unsent
	// Refused is Unsent, for a connection that was refused.
	Refused
	// Lost means that the connection ended before the answer did.
	Lost
	// Reset means that the server broke off its answer, and so is alive.
	Reset
	// Declined means that this server cannot serve the call, though another may.
	Declined
	// Shed is a 429.
	Shed
	// Failed is a 5xx.
	Failed
	// Denied is a 401, 403 or 404 from the server's own caches.
	Denied
	// Answered is any other error. No other server is asked after it.
	Answered
	// Succeeded is any other answer.
	Succeeded
)

// free reports whether the attempt is no sign of a cluster in trouble, so that the next costs nothing.
func (o Outcome) free() bool {
	return o == Dropped || o == Unsent || o == Refused || o == Declined || o == Denied
}

// broken reports whether the request may have arrived, and had no whole answer.
func (o Outcome) broken() bool { return o == Dropped || o == Lost || o == Reset }

// Ending describes the end of an attempt.
type Ending struct {
	Outcome Outcome
	// Stage is the one that denied it.
	Stage apirequest.Stage
	// Obstacle is set if it Failed before it could have any effect.
	Obstacle apirequest.Obstacle
	// Last means that the request cannot be sent again, as when its body is used up.
	Last bool
}

// Purpose is why an attempt is made.
type Purpose uint8

const (
	// First is the caller's own request.
	First Purpose = iota
	// Repeat follows an attempt that failed.
	Repeat
	// Hedge runs beside a read that is late, or a write that is not yet committed.
	Hedge
	// Copy is a write of which another attempt may have been applied. The driver must first make sure that it is conditional.
	Copy
	// Recheck follows a denial.
	Recheck
)

// Attempt is one call on one server.
type Attempt struct {
	// ID counts from zero.
	ID      int
	Server  session.Server
	Purpose Purpose
	// Overrules is the denial that a Recheck is for.
	Overrules *Attempt
	// Usual is how long it may take before it is overdue.
	Usual time.Duration
	// Withhold means that a write's body is to wait until the server asks for it.
	Withhold bool
	// Committed is true once a write may take effect. It is cleared if the server is known to have ignored the request, or to have met an obstacle.
	Committed bool
	// Progress is set by the driver, if it can tell.
	Progress interface {
		// Connecting reports whether the attempt is known to have no connection yet.
		Connecting() bool
	}
	Ending

	start, ended time.Time
	// patience is how long until it may be hedged, unless it is committed. timed is whether there was a usual time to go by.
	patience time.Duration
	timed    bool
	probeAt  time.Time
	// action is what the server's users were told when it began.
	action detector.Action
	// past attempts stand for a Break. excused ones do not count against the budget. One that yielded was cut for another's sake.
	past, excused, cut, yielded, pinged, late bool
}

// due is when it may be hedged.
func (a *Attempt) due() time.Time {
	if a.Committed {
		return a.start.Add(max(a.Usual, copyAfter))
	}
	return a.start.Add(a.patience)
}

// inDoubt reports whether a write may have been applied, though it did not succeed.
func (a *Attempt) inDoubt() bool { return a.Committed && (a.Outcome.broken() || a.Outcome == Failed) }

// condemned reports whether the server has come to that action, or a graver one, since the attempt began.
func (a *Attempt) condemned(action detector.Action) bool {
	now := a.Server.Action()
	return now >= action && now > a.action
}

// EndingOf sorts a whole answer.
func EndingOf(req *apirequest.Request, code int, source apirequest.Source, body apirequest.Body) Ending {
	switch {
	case code < http.StatusBadRequest:
		return Ending{Outcome: Succeeded}
	case source == apirequest.OwnCaches:
		return Ending{Outcome: Denied, Stage: apirequest.DeniedAt(code)}
	case source == apirequest.Admission:
		return Ending{Outcome: Answered}
	case req.Class == apirequest.Stream && req.Resource == "":
		// A failing /readyz is the answer, and no reason to ask elsewhere.
		return Ending{Outcome: Answered}
	case code >= http.StatusInternalServerError:
		return Ending{Outcome: Failed, Obstacle: req.ObstacleIn(body.Message())}
	case code == http.StatusTooManyRequests && (req.Class != apirequest.Write || source == apirequest.OwnLoad):
		return Ending{Outcome: Shed}
	}
	return Ending{Outcome: Answered}
}

package session

import (
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
)

// A server may pass /readyz, and yet fail one kind of request. That is its own failure until another fails in the same way.

const (
	// failureStrikes is how many of a kind in a row must fail on a server, and be served by another, for the caller to leave.
	failureStrikes = 3
	// sharedFor is how long after its own failure a server's success is no evidence against another. A webhook that is flaky for all then moves nobody.
	sharedFor = 5 * time.Minute
)

// operation is a kind of request, whatever object it is for.
type operation struct {
	class  apirequest.Class
	method string
	route  uint64
}

func operationOf(req *apirequest.Request, subject Subject) operation {
	return operation{req.Class, req.Method, subject[apirequest.Routing]}
}

// failures are those of one operation on one server.
type failures struct {
	last    time.Time
	strikes int
}

// Failure is a server's 5xx.
type Failure struct {
	Server   Server
	Obstacle apirequest.Obstacle
}

// LearnFailures takes the end of a call: who failed it, and who served it, which is nil if none did.
func (s *Session) LearnFailures(now time.Time, req *apirequest.Request, subject Subject, failed []Failure, served Server) {
	op, witnessed := operationOf(req, subject), false
	if served != nil {
		record := &s.peer(served).failures
		own, known := record.get(op)
		if known {
			record.put(op, failures{last: own.last})
		}
		witnessed = now.Sub(own.last) >= sharedFor
	}
	for _, f := range failed {
		record := &s.peer(f.Server).failures
		own, _ := record.get(op)
		own.last = now
		if witnessed {
			own.strikes++
		}
		record.put(op, own)
		switch {
		case !witnessed || own.strikes < failureStrikes:
		case f.Obstacle == apirequest.Webhook:
			s.avoidHalfWorking(now, f.Server, req, "webhook", "it cannot call an admission webhook that another server can")
		default:
			s.avoidHalfWorking(now, f.Server, req, "failing", "it keeps failing a request that another server serves")
		}
	}
}

package transport

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
)

// Why the balancer ended an attempt.
var (
	errHedgeLost  = errors.New("another server answered first")
	errServerDown = errors.New("the server is down")
	errConnDead   = errors.New("the connection is dead")
	errExpired    = errors.New("the credentials have expired")
	errNoServer   = errors.New("apilb: no apiserver to send to")
)

// exchange drives one retry machine. A read's first attempt runs on the caller's goroutine, and each other on its own.
type exchange struct {
	call *call
	ctx  context.Context
	// try makes one attempt. It ends the attempt unless the response's body needs it.
	try  func(*attempt) reply
	done chan struct{}

	// The balancer's lock guards these.
	machine *retry.Machine
	// replies are by the attempts' IDs. One that runs has only its attempt.
	replies []reply
	timer   *time.Timer
	result  *retry.Result
	// etcdDown means that it was abandoned because no server has etcd.
	etcdDown bool
}

// run makes the attempts that the policy calls for, and returns the caller's reply. The exchange must then be closed.
func (c *call) run(ctx context.Context, policy retry.Policy, try func(*attempt) reply) (*exchange, reply) {
	b, x := c.balancer, &exchange{call: c, ctx: ctx, try: try, done: make(chan struct{})}
	policy.Request, policy.Servers, policy.Subject = &c.Request, c, session.SubjectOf(&c.Request, c.req.Header, c.route.id)
	var first *attempt
	b.locked(func(now time.Time) {
		x.machine = retry.New(now, &b.session, policy)
		first = x.stepLocked(now)
	})
	if first != nil && c.Class == apirequest.Write {
		// It may outlive the call.
		go x.make(first)
	} else if first != nil {
		x.make(first)
	}
	select {
	case <-x.done:
	case <-ctx.Done():
		x.step(nil)
	case <-c.req.Cancel: //nolint:staticcheck // As in givenUp.
		x.step(nil)
	}
	<-x.done
	return x, x.conclude()
}

// close settles the budget, once the response is over.
func (x *exchange) close(whole bool) {
	x.call.balancer.locked(func(time.Time) { x.machine.Close(whole) })
}

func (x *exchange) make(a *attempt) {
	a.begin()
	r := x.try(a)
	r.attempt = a
	var late bool
	x.step(func(now time.Time) {
		late = x.result != nil
		if a.ending != nil {
			a.ending <- r.Ending
		}
		if !late {
			x.replies[a.ID] = r
			x.machine.End(now, a.Attempt, r.Ending)
		}
	})
	if late {
		r.discard()
	}
}

// step gives the machine what has happened, which may be nil, and does what it says.
func (x *exchange) step(happened func(now time.Time)) {
	x.call.balancer.locked(func(now time.Time) {
		if happened != nil {
			happened(now)
		}
		if next := x.stepLocked(now); next != nil {
			go x.make(next)
		}
	})
}

// stepLocked returns the attempt to make, or nil.
func (x *exchange) stepLocked(now time.Time) (next *attempt) {
	if x.result != nil {
		return nil
	}
	// One that has been given up before its first attempt still makes that, to fail as it would in net/http.
	givenUp := (len(x.replies) > 0 || len(x.machine.Ahead) > 0) && (x.ctx.Err() != nil || x.call.givenUp())
	if givenUp {
		x.machine.Abandon()
	}
	step := x.machine.Step(now)
	for _, cut := range step.Cut {
		switch a := x.replies[cut.ID].attempt; {
		case givenUp:
			// net/http ends it, with the error that the caller expects.
		case cut.Committed && !a.call.upgrader:
			x.giveUpLocked(now, a, errServerDown)
			go x.wake()
		default:
			a.cancel(errServerDown)
		}
	}
	for _, p := range step.Probe {
		go x.replies[p.ID].attempt.probe()
	}
	for _, s := range step.Ping {
		go pooled(s).Failed(detector.Silent, "")
	}
	if step.CheckEtcd {
		go x.abandonWithoutEtcd()
	}
	x.timer = rearm(x.timer, step.WakeAt, x.wake)
	if step.Result != nil {
		x.finishLocked(step.Result)
	} else if step.Send != nil {
		next = x.call.newAttempt(x.ctx, x.call.pathToLocked(pooled(step.Send.Server)), step.Send)
		next.Progress = next
		next.exchange.Store(x)
		x.replies = append(x.replies, reply{attempt: next})
	}
	return next
}

// giveUpLocked stops waiting for a write, and lets it run on: only its answer can show that it will not be applied later.
func (x *exchange) giveUpLocked(now time.Time, a *attempt, why error) {
	if x.result == nil && a.Outcome == retry.Running {
		x.replies[a.ID] = reply{Ending: retry.Ending{Outcome: howBroken(why)}, err: why, attempt: a}
		x.machine.End(now, a.Attempt, x.replies[a.ID].Ending)
	}
}

func (x *exchange) wake() { x.step(nil) }

// rearm returns a timer that calls f at the given time, or never if that is zero. The one that it takes may be nil.
func rearm(timer *time.Timer, at time.Time, f func()) *time.Timer {
	switch {
	case timer == nil && !at.IsZero():
		return time.AfterFunc(time.Until(at), f)
	case timer == nil:
	case at.IsZero():
		timer.Stop()
	default:
		timer.Reset(time.Until(at))
	}
	return timer
}

func (x *exchange) finishLocked(result *retry.Result) {
	x.result = result
	for _, r := range x.replies {
		r.attempt.exchange.Store(nil)
		if r.attempt.Attempt != result.Attempt {
			r.attempt.cancel(errHedgeLost)
		}
	}
	close(x.done)
}

func (x *exchange) abandonWithoutEtcd() {
	if x.call.etcdIsDown() {
		x.step(func(time.Time) {
			if x.result == nil {
				x.etcdDown = true
				x.machine.Abandon()
			}
		})
	}
}

// conclude reports what the attempts have shown of the servers, and returns the caller's reply. Nothing else changes the exchange any more.
func (x *exchange) conclude() reply {
	c, b := x.call, x.call.balancer
	won := reply{err: errNoServer}
	for _, r := range x.replies {
		if r.attempt.Attempt == x.result.Attempt {
			won = r
		} else {
			r.discard()
		}
	}
	for _, s := range x.result.Outrun {
		pooled(s).HedgeLost(x.machine.Kind.NeedsEtcd)
		b.options.Log.V(1).Info("Hedged a request", "server", pooled(s).Target().HostPort, "cause", "slow", "detail", "another server answered first")
	}
	if c.Class == apirequest.Get && x.result.Took != 0 {
		won.attempt.server.Load.Observe(x.result.Took)
	}
	var avoided []session.Avoidance
	b.locked(func(time.Time) { avoided = b.session.TakeAvoidances() })
	for _, a := range avoided {
		b.leave(a)
	}
	if s := x.result.Behind; s != nil {
		won = reply{err: fmt.Errorf("%w, through apiserver %s; try again later", ErrHeld, pooled(s).Target().HostPort)}
	}
	if s := x.result.Unavailable; s != nil {
		won.discard()
		return c.ownAnswer(http.StatusServiceUnavailable, metav1.StatusReasonServiceUnavailable,
			fmt.Sprintf("apiserver %s served this resource and does not answer now, and the others do not serve it; try again later", pooled(s).Target().HostPort))
	}
	if won.err != nil && x.ctx.Err() != nil && !errors.Is(won.err, context.Cause(x.ctx)) {
		won.err = x.ctx.Err()
	}
	return won
}

package transport

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
)

// Pinger implements pool.User.
func (a *attempt) Pinger() pool.Pinger {
	if own, cancel := a.server, a.cancel; a.call.Class == apirequest.Watch {
		// A watch outlives its token, but then nothing can be learned of its
		// server. Ending it makes the caller open it again with a new one.
		return a.call.pinger(func(s *pool.Server) {
			if s == own {
				cancel(errExpired)
			}
		})
	}
	return a.call.pinger(nil)
}

// pinger sends a GET of /readyz, which every user may read, with a call's
// credentials and over its connection. An HTTP/2 PING would be cheaper, but
// could not tell that the server is unready.
type pinger struct {
	*roundTripper
	header http.Header
	// expired, if set, is called after a 401.
	expired func(*pool.Server)
}

func (c *call) pinger(expired func(*pool.Server)) pool.Pinger {
	if c.upgrader {
		return nil
	}
	p := pinger{c.roundTripper, credentials(c.req.Header, "Impersonate-"), expired}
	return func(ctx context.Context, s *pool.Server, q detector.Question) (detector.Fault, string) {
		if q == detector.Redial {
			return p.redial(ctx, s)
		}
		return p.send(ctx, s, q, nil)
	}
}

// send sends one ping. If retire is set, the ping is its connection's last
// request, and an old connection is passed to retire once net/http knows that.
func (p pinger) send(ctx context.Context, s *pool.Server, q detector.Question, retire func(*connection)) (detector.Fault, string) {
	var got, old atomic.Pointer[connection]
	trace := httptrace.ClientTrace{WroteHeaders: func() {
		if conn := old.Load(); retire != nil && conn != nil {
			retire(conn)
		}
	}}
	gotConn := func(conn *connection, reused bool) {
		got.Store(conn)
		if reused {
			old.Store(conn)
		}
	}
	path := p.pathTo(s)
	resp, err := path.roundTrip(ctx, &trace, gotConn, func(ctx context.Context, target trust.Target) (*http.Request, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String()+readyz.Path(q), nil)
		if err == nil {
			req.Header, req.Close = p.header, retire != nil
		}
		return req, err
	})
	if err != nil {
		return path.fault(ctx, err, got.Load() == nil && p.route.Traced()), err.Error()
	}
	got.Load().hear()
	if resp.StatusCode == http.StatusUnauthorized && p.expired != nil {
		p.expired(s)
	}
	fault, detail := p.balancer.readyz.Fault(resp)
	path.ready.Store(!fault.Failed())
	return fault, detail
}

// redial retires the present connection, and pings on a new one. That ends
// nothing, so it is safe when all the servers are merely paused. If only the new one works, reads and
// watches leave the old one. Writes get until its ping runs out, since TCP may yet bring their answers.
func (p pinger) redial(ctx context.Context, s *pool.Server) (fault detector.Fault, detail string) {
	var (
		start          = time.Now()
		retired, ended = make(chan struct{}), make(chan struct{})
		old            atomic.Pointer[connection]
		oldFault       detector.Fault
		oldDetail      string
		replaced       atomic.Bool
	)
	silent := func() bool { return old.Load() != nil && old.Load().heard.Load().Before(start) }
	leave := func(lastCall bool) {
		for _, u := range s.Users() {
			if a, ours := u.(*attempt); ours {
				a.leave(old.Load(), lastCall)
			}
		}
	}
	p.balancer.pool.Go(func(ctx context.Context) {
		defer close(ended)
		ctx, cancel := context.WithTimeout(ctx, detector.Routine)
		defer cancel()
		oldFault, oldDetail = p.send(ctx, s, detector.Live, func(conn *connection) {
			if old.CompareAndSwap(nil, conn) {
				close(retired)
			}
		})
		// No later ping can take this connection, so nothing else would show that it is dead.
		if !errors.Is(ctx.Err(), context.Canceled) && silent() && (replaced.Load() || s.Health() == balancer.Dead && s.Action() >= detector.MoveReads) {
			leave(true)
			old.Load().abort()
		}
	})
	select {
	case <-retired:
	case <-ended:
		return oldFault, oldDetail
	case <-ctx.Done():
		return detector.Silent, ""
	}
	fault, detail = p.send(ctx, s, detector.Live, nil)
	if !fault.Answered() {
		return fault, detail
	}
	select {
	case <-ended:
	case <-time.After(detector.Quiet):
	}
	replaced.Store(true)
	if silent() {
		leave(false)
	}
	return fault, detail
}

// ask pings for a call that needs to know now. Calls that ask at the same time share one ping.
func (p *path) ask(ctx context.Context, pinger pool.Pinger, q detector.Question) detector.Fault {
	select {
	case result := <-p.pings.DoChan(strconv.Itoa(int(q)), func() (any, error) { return p.server.Ask(pinger, q), nil }):
		return result.Val.(detector.Fault)
	case <-ctx.Done():
		return detector.Silent
	}
}

// etcdIsDown reports whether some server is alive, and none is ready.
func (c *call) etcdIsDown() (down bool) {
	b := c.balancer
	known := func() bool {
		b.locked(func(now time.Time) { down = b.session.EtcdDown(now) })
		return down
	}
	if !known() {
		select {
		case <-c.req.Context().Done():
		case <-b.etcdCheck.DoChan("", func() (any, error) {
			if !c.anyPasses(detector.Ready) && c.anyPasses(detector.Live) {
				b.locked(b.session.LearnEtcdDown)
			}
			return nil, nil
		}):
		}
	}
	return known()
}

func (c *call) anyPasses(q detector.Question) bool {
	untilPassed, pass := context.WithCancel(context.Background())
	defer pass()
	var pings sync.WaitGroup
	for i, s := range c.All() {
		pings.Go(func() {
			// Nearly always, the first is enough.
			if (i == 0 || sleep(untilPassed, detector.Quiet)) && !c.pathTo(pooled(s)).ask(untilPassed, c.pinger(nil), q).Failed() {
				pass()
			}
		})
	}
	pings.Wait()
	return untilPassed.Err() != nil
}

package transport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
)

// quietConnection is how long a watch's connection may bring nothing. The
// detector's pings come sooner, so it passes only if they take another connection.
const quietConnection = 2 * detector.Routine

// Pinger implements pool.User.
func (a *attempt) Pinger() pool.Pinger {
	if cancel := a.cancel; a.class == classWatch {
		// A watch outlives its token, but then nothing can be learned of its
		// server. Ending it makes the caller open it again with a new one.
		return a.pinger(func(s *pool.Server) {
			if s == a.server {
				cancel(errExpired)
			}
		})
	}
	return a.pinger(nil)
}

// pinger sends a GET of /readyz, which every user may read, with a call's
// credentials and over its connection. An HTTP/2 PING would be cheaper, but
// could not tell that the server is unready.
type pinger struct {
	balancer *Balancer
	route    *route
	header   http.Header
	// expired, if set, is called after a 401.
	expired func(*pool.Server)
}

func (c *call) pinger(expired func(*pool.Server)) pool.Pinger {
	if c.upgrader {
		return nil
	}
	p := pinger{c.balancer, c.route, credentials(c.req.Header, "Impersonate-"), expired}
	return func(ctx context.Context, s *pool.Server, q detector.Question) (detector.Fault, string) {
		if q == detector.Redial {
			return p.redial(ctx, s)
		}
		return p.send(ctx, s, q, nil)
	}
}

// send sends one ping. If retire is set, the ping is its connection's last
// request, and an old connection is passed to retire once net/http knows that.
func (p pinger) send(ctx context.Context, s *pool.Server, q detector.Question, retire func(net.Conn)) (detector.Fault, string) {
	var got atomic.Pointer[httptrace.GotConnInfo]
	path := p.route.pathTo(s)
	trace := path.hooks
	trace.GotConn = func(info httptrace.GotConnInfo) {
		got.Store(&info)
		path.gotConn(info)
	}
	trace.WroteHeaders = func() {
		if info := got.Load(); retire != nil && info != nil && info.Reused {
			retire(info.Conn)
		}
	}
	ctx = httptrace.WithClientTrace(ctx, &trace)
	resp, err := path.roundTrip(ctx, func(target trust.Target) (*http.Request, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String()+readyz.Path(q), nil)
		if err == nil {
			req.Header, req.Close = p.header, retire != nil
		}
		return req, err
	})
	if err != nil {
		return path.fault(ctx, err, got.Load() == nil && p.route.Traced()), err.Error()
	}
	if info := got.Load(); info != nil {
		path.hear(info.Conn)
	}
	if resp.StatusCode == http.StatusUnauthorized && p.expired != nil {
		p.expired(s)
	}
	return p.balancer.readyz.Fault(resp)
}

// redial retires the present connection, and pings on a new one. That ends
// nothing, so it is safe when all the servers are merely paused. If only the new one works, reads and
// watches leave the old one. Writes get until its ping runs out, since TCP may yet bring their answers.
func (p pinger) redial(ctx context.Context, s *pool.Server) (fault detector.Fault, detail string) {
	var (
		start          = time.Now()
		retired, ended = make(chan struct{}), make(chan struct{})
		old            atomic.Pointer[net.Conn]
		oldFault       detector.Fault
		oldDetail      string
		replaced       atomic.Bool
	)
	silent := func() bool { return old.Load() != nil && p.route.pathTo(s).lastHeard(*old.Load()).Before(start) }
	p.balancer.pool.Go(func(ctx context.Context) {
		defer close(ended)
		ctx, cancel := context.WithTimeout(ctx, detector.Routine)
		defer cancel()
		oldFault, oldDetail = p.send(ctx, s, detector.Live, func(conn net.Conn) {
			if old.CompareAndSwap(nil, &conn) {
				close(retired)
			}
		})
		// No later ping can take this connection, so nothing else would show that it is dead.
		if !errors.Is(ctx.Err(), context.Canceled) && silent() && (replaced.Load() || s.Health() == balancer.Dead && s.Action() >= pool.MoveReads) {
			closeDead(*old.Load())
		}
	})
	select {
	case <-retired:
	case <-ended:
		return oldFault, oldDetail
	case <-ctx.Done():
		return detector.Silent, ""
	}
	if fault, detail = p.send(ctx, s, detector.Live, nil); !fault.Answered() {
		return fault, detail
	}
	select {
	case <-ended:
	case <-time.After(detector.Quiet):
	}
	if replaced.Store(true); silent() {
		for _, u := range s.Users() {
			if a, ours := u.(*attempt); ours {
				a.leave(*old.Load())
			}
		}
	}
	return fault, detail
}

// check pings along the path, for the sake of one of its connections. The result is a detector.Fault.
func (p *path) check(ctx context.Context, conn net.Conn, pinger pool.Pinger) <-chan singleflight.Result {
	return p.checks.DoChan(fmt.Sprintf("%p", conn), func() (any, error) {
		fault := p.server.Ask(ctx, pinger, detector.Live)
		if fault == detector.Silent && ctx.Err() == nil {
			fault = p.server.Ask(ctx, pinger, detector.Redial)
		}
		return fault, nil
	})
}

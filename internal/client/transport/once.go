package transport

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
)

// connectTimeout is how long a write waits for a connection while there is another server to try.
// It may be only a SYN that was lost, so nothing is held against the server.
const connectTimeout = time.Second

// once sends a request to a second server only if it provably never reached the first.
func (c *call) once() (*http.Response, error) {
	body := &replayBody{req: c.req}
	defer body.finish()
	var tried []*pool.Server
	var firstErr error
	// dropped is a server that was only slow to connect. It gets a last, patient try.
	var dropped *pool.Server
	for s := c.pick(nil); s != nil; {
		tried = append(tried, s)
		known := slices.Clone(tried)
		untried := func() *pool.Server { return c.pick(func(s *pool.Server) bool { return slices.Contains(known, s) }) }

		a := c.newAttempt(c.req.Context(), s)
		resp, err := a.sendOnce(body, untried)
		if err == nil || c.givenUp() {
			return resp, err
		}
		if !a.unsent(err) {
			return nil, a.unknown(err)
		}
		if firstErr == nil || errors.Is(firstErr, errServerDown) {
			firstErr = err
		}
		if errors.Is(err, errServerDown) && len(tried) == 1 {
			dropped = s
		}
		if s = untried(); s == nil {
			s, dropped = dropped, nil
		}
		if s == nil || !body.replayable() {
			return nil, firstErr
		}
		c.balancer.Counters.Retries.Add(1)
	}
	return nil, errNoServer
}

func (a *attempt) sendOnce(body *replayBody, untried func() *pool.Server) (*http.Response, error) {
	kind := a.kind(true)
	limit, _ := a.balancer.usual.overdue(kind, a.server.RTT())
	a.begin(limit, func(action pool.Action) {
		if action >= pool.FailWrites || action == pool.MoveReads && a.unsent(nil) {
			a.cancel(errServerDown)
		}
	})
	stalled := time.AfterFunc(connectTimeout, func() {
		if a.unsent(nil) && untried() != nil {
			a.cancel(errServerDown)
		}
	})
	resp, err := a.send(nil, body.next)
	stalled.Stop()
	if err != nil {
		if errors.Is(context.Cause(a.ctx), errServerDown) {
			err = errServerDown
		} else if !a.upgrader || a.unsent(err) {
			// An upgrader also reports a server's refusal as an error.
			a.report(err)
		}
		a.end()
		return nil, err
	}
	a.balancer.usual.observe(kind, time.Since(a.start), a.server.RTT(), false)
	a.note(resp.StatusCode, a.stored(a.query))
	if a.upgrader || resp.StatusCode == http.StatusSwitchingProtocols {
		// The connection now belongs to the caller.
		a.end()
	} else {
		resp.Body = &onceBody{ReadCloser: a.streamBody(resp.Body), attempt: a}
	}
	return resp, nil
}

// unknown describes a failure after the request may have been sent.
func (a *attempt) unknown(err error) error {
	if a.upgrader {
		// client-go inspects these to fall back from WebSocket to SPDY.
		return err
	}
	if a.req.Method == http.MethodGet {
		// client-go would send a GET again if it recognised the cause.
		err = errors.New("the connection was lost")
	}
	a.balancer.Counters.OutcomesUnknown.Add(1)
	if describe := a.balancer.options.OutcomeUnknown; describe != nil {
		return describe(a.req.Method, a.server.Target().HostPort, err)
	}
	return err
}

// onceBody marks an answer that breaks off, since client-go drops its status
// and advises the caller to try again.
type onceBody struct {
	io.ReadCloser
	attempt *attempt
}

func (b *onceBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && !errors.Is(err, io.EOF) && !b.attempt.givenUp() && b.attempt.req.Method != http.MethodGet {
		err = b.attempt.unknown(err)
	}
	return n, err
}

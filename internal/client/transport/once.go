package transport

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/pkg/balancer"
)

// connectTimeout is how long a write waits for a connection while there is another server to try.
// It may be only a SYN that was lost, so nothing is held against the server.
const connectTimeout = time.Second

// write answers a request that may have an effect.
func (c *call) write() (*http.Response, error) {
	c.body = &replayBody{req: c.req}
	defer c.body.finish()
	out := c.answer()
	if out.mayHaveApplied {
		out = c.balancer.floors.sawWrite(c, out)
	}
	if out.err != nil && out.mayHaveApplied && !c.givenUp() {
		return nil, out.attempt.unknown(out.err)
	}
	if out.resp != nil && out.mayHaveApplied && !c.upgrader && out.resp.StatusCode != http.StatusSwitchingProtocols {
		out.resp.Body = &onceBody{ReadCloser: out.resp.Body, attempt: out.attempt}
	}
	return out.resp, out.err
}

// once sends a request to a second server only if it provably never reached the first, or is conditional.
func (c *call) once() outcome {
	var tried []*pool.Server
	first := outcome{err: errNoServer}
	// dropped is a server that was only slow to connect. It gets a last, patient try.
	var dropped *pool.Server
	for s := c.pick(nil); s != nil; {
		tried = append(tried, s)
		known := slices.Clone(tried)
		untried := func() *pool.Server { return c.pick(func(s *pool.Server) bool { return slices.Contains(known, s) }) }

		a := c.newAttempt(c.req.Context(), s)
		twin := newTwin(a)
		out := twin.finish(a.sendOnce(twin, untried))
		if out.err == nil || out.mayHaveApplied || c.givenUp() {
			return out
		}
		if first.attempt == nil || errors.Is(first.err, errServerDown) {
			first = out
		}
		if errors.Is(out.err, errServerDown) && len(tried) == 1 && !c.secondary() {
			dropped = s
		}
		if s = untried(); s == nil {
			s, dropped = dropped, nil
		}
		if s == nil || !c.body.replayable() {
			break
		}
		c.balancer.Counters.Retries.Add(1)
	}
	return first
}

// secondary reports whether the call is a check or a second copy, for which the caller should not wait long.
func (c *call) secondary() bool { return c.only != nil || len(c.except) > 0 }

func (a *attempt) sendOnce(twin *twin, untried func() *pool.Server) outcome {
	kind := a.kind(true)
	limit, _ := a.balancer.usual.overdue(kind, a.server.RTT())
	a.begin(limit, func(action pool.Action) {
		if twin.reconsider(action); action >= pool.FailWrites || action == pool.MoveReads && a.unsent(nil) && untried() != nil {
			a.cancel(errServerDown)
		}
	})
	defer time.AfterFunc(connectTimeout, func() {
		if a.unsent(nil) && (a.secondary() || untried() != nil) {
			a.cancel(errServerDown)
		}
	}).Stop()
	if twin != nil {
		defer time.AfterFunc(max(limit, twinAfter), func() { twin.send(max(a.server.Health(), balancer.Draining), true) }).Stop()
	}
	resp, err := a.send(nil, a.body.next)
	// A refusal is read here, to be sorted. What comes from a pod or opens a session is the caller's alone.
	handOver := err == nil && (a.upgrader || resp.StatusCode == http.StatusSwitchingProtocols)
	var head []byte
	if err == nil && !handOver && !a.proxied() && resp.StatusCode >= http.StatusBadRequest {
		head, err = readWhole(resp)
	}
	if err != nil {
		if errors.Is(context.Cause(a.ctx), errServerDown) {
			err = errServerDown
		} else if !a.upgrader || a.unsent(err) {
			// An upgrader also reports a server's refusal as an error.
			a.report(err)
		}
		a.end()
		return outcome{attempt: a, err: err, mayHaveApplied: !a.unsent(err)}
	}
	out := outcome{attempt: a, resp: resp, source: a.sourceOf(resp, head)}
	out.mayHaveApplied = resp.StatusCode < http.StatusBadRequest || resp.StatusCode >= http.StatusInternalServerError
	a.balancer.usual.observe(kind, time.Since(a.start), a.server.RTT(), false)
	a.note(out.source, a.query)
	if handOver || head != nil {
		a.end()
	} else {
		resp.Body = a.streamBody(resp.Body)
	}
	return out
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
	return &OutcomeUnknownError{Method: a.req.Method, Server: a.server.Target().HostPort, Err: err}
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

package transport

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"net/url"

	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/detector"
)

// maxHead is how much of a response is read before client-go sees any of it.
// One that ends within it can be repeated freely. A longer one is streamed.
const maxHead = 256 << 10

// read answers a GET that is not a watch.
func (c *call) read() (*http.Response, error) {
	guard := c.balancer.floors.guard(c)
	out := c.raceRead(guard)
	if out.resp != nil && out.resp.StatusCode == http.StatusGatewayTimeout && guard.floor != "" {
		// The cache did not reach the floor, and no other server was asked.
		guard = c.balancer.floors.guard(c)
		out = c.raceRead(guard)
	}
	return out.resp, out.err
}

func (c *call) raceRead(guard guard) outcome {
	r := &race{call: c, ctx: c.req.Context(), kind: c.kind(c.stored(c.query) || guard.consistent())}
	r.try = func(a *attempt, first bool) outcome {
		if c.class == classStream {
			return a.open(nil)
		}
		return a.fetch(guard.query(first), guard)
	}
	return r.run()
}

// open sends the request and grades the response by its headers. A good
// response's body is left to stream; any other is read whole.
func (a *attempt) open(query url.Values) outcome {
	resp, err := a.send(query, nil)
	if err != nil {
		return a.fail(err)
	}
	if query == nil {
		query = a.query
	}
	a.note(resp.StatusCode, a.stored(query))
	if resp.StatusCode < http.StatusBadRequest {
		if a.class == classStream {
			resp.Body = a.streamBody(resp.Body)
		}
		return outcome{grade: answered, resp: resp}
	}

	// client-go itself reads only the start of an error.
	head, _, err := readHead(resp)
	resp.Body.Close()
	if err != nil {
		return a.fail(err)
	}
	defer a.end()
	resp.Body = io.NopCloser(bytes.NewReader(head))
	if a.class == classStream && a.resource == "" {
		// A failing /readyz is the answer, and no reason to ask elsewhere.
		return outcome{grade: answered, resp: resp}
	}
	unsure, fault := !a.server.KnownReady() && a.balancer.pool.Len() > 1, detector.None
	if unsure {
		fault = a.server.Ask(a.ctx, a.Pinger(), detector.Live)
	}
	switch {
	case fault != detector.None && fault != detector.Silent:
		// Until it is ready, a server answers 403 and 404 to good requests.
		return outcome{grade: failed, resp: resp}
	case fault == detector.Silent, unsure && resp.StatusCode == http.StatusForbidden:
		// It may be unready still, or have become ready between the answer and the ping.
		return outcome{grade: refused, resp: resp}
	case resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode >= http.StatusInternalServerError:
		return outcome{grade: refused, resp: resp}
	}
	return outcome{grade: answered, resp: resp}
}

func (a *attempt) fail(err error) outcome {
	a.report(err)
	a.end()
	return outcome{grade: failed, err: err}
}

// fetch is open for a response that ends. It reads the head, and raises the
// resource's floor before the caller can see the data.
func (a *attempt) fetch(query url.Values, guard guard) outcome {
	out := a.open(query)
	if out.resp == nil {
		return out
	}
	resp := out.resp
	if resp.StatusCode >= http.StatusBadRequest {
		guard.sawStatus(resp.StatusCode, query)
		return out
	}
	head, whole, err := readHead(resp)
	if err != nil {
		resp.Body.Close()
		return a.fail(err)
	}
	format := formatOf(resp)
	guard.sawData(format, head, query)
	if whole {
		resp.Body.Close()
		a.end()
		resp.Body = io.NopCloser(bytes.NewReader(head))
		return out
	}
	if query == nil {
		query = a.query
	}
	resp.Body = newResumingBody(a, resp.Body, head, format, maps.Clone(query))
	return out
}

// readHead reads up to maxHead bytes, and reports whether that was all.
func readHead(resp *http.Response) (head []byte, whole bool, err error) {
	head, err = io.ReadAll(io.LimitReader(resp.Body, maxHead))
	return head, len(head) < maxHead, err
}

// formatOf returns nil if the body cannot be looked into, as when the caller asked for compression itself.
func formatOf(resp *http.Response) wire.Format {
	if resp.Header.Get("Content-Encoding") != "" {
		return nil
	}
	return wire.For(resp.Header.Get("Content-Type"))
}

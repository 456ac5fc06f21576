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
func (c *call) read() outcome {
	guard := c.guard()
	out := c.raceRead(guard)
	switch {
	case out.resp != nil && out.resp.StatusCode == http.StatusGatewayTimeout && c.listsAhead(out.attempt.server):
		out = c.gone()
	case out.resp == nil || !guard.cached:
	case out.resp.StatusCode == http.StatusGatewayTimeout && guard.floor != "":
		// The cache did not reach the floor, and no other server was asked.
		out = c.raceRead(c.guard())
	case out.resp.StatusCode == http.StatusTooManyRequests && out.source != ownLoad && c.query.Has("limit"):
		// A cache that is starting passes a list on to etcd only if it has a limit.
		guard.floor, guard.paged = "", true
		out = c.raceRead(guard)
	}
	return out
}

func (c *call) raceRead(guard guard) outcome {
	r := &race{call: c, ctx: c.req.Context(), kind: c.kind(c.stored(c.query) || guard.consistent())}
	r.try = func(a *attempt, first bool) outcome {
		if c.class == classStream {
			return a.open(nil)
		}
		return a.fetch(guard.query(first), guard)
	}
	if !guard.cached {
		return r.run()
	}
	out, done := r.runGuarded()
	if !done {
		return c.raceRead(guard.unguarded())
	}
	return out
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
	if resp.StatusCode < http.StatusBadRequest {
		out := outcome{grade: answered, resp: resp, source: a.sourceOf(resp, nil)}
		if a.note(out.source, query); a.class == classStream {
			resp.Body = a.streamBody(resp.Body)
		}
		return out
	}

	body, err := readWhole(resp)
	if err != nil {
		return a.fail(err)
	}
	defer a.end()
	out := outcome{grade: answered, resp: resp, source: a.sourceOf(resp, body)}
	a.note(out.source, query)
	switch {
	case out.source == ownCaches:
		out.grade = opined
	case a.class == classStream && a.resource == "":
		// A failing /readyz is the answer, and no reason to ask elsewhere.
		return out
	case resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode >= http.StatusInternalServerError:
		out.grade = refused
	default:
		return out
	}
	if !a.server.KnownReady() && a.balancer.pool.Len() > 1 {
		if fault := a.server.Ask(a.ctx, a.Pinger(), detector.Live); fault != detector.None && fault != detector.Silent {
			// Until it is ready, a server answers 403 and 404 to good requests.
			out.grade, out.source = failed, unclear
		}
	}
	return out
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
	if guard.sawData(format, head, query); a.class == classList && format != nil {
		a.noteReached(a.server, number(format.Version(head)))
	}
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

// readWhole puts a small response in memory, and returns its body.
func readWhole(resp *http.Response) ([]byte, error) {
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, 2*maxObject))
	resp.Body = io.NopCloser(bytes.NewReader(body))
	return body, err
}

// formatOf returns nil if the body cannot be looked into, as when the caller asked for compression itself.
func formatOf(resp *http.Response) wire.Format {
	if resp.Header.Get("Content-Encoding") != "" {
		return nil
	}
	return wire.For(resp.Header.Get("Content-Type"))
}

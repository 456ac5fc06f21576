package transport

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/detector"
)

// maxHead is how much of a response is read before client-go sees any of it.
// One that ends within it can be repeated freely. A longer one is streamed.
const maxHead = 256 << 10

// send sends the request with the given query, and sorts the answer.
func (a *attempt) send(query url.Values) reply {
	c := a.call
	if a.Purpose == retry.Hedge {
		c.balancer.Counters.Hedges.Add(1)
	} else if a.Purpose != retry.First {
		c.balancer.Counters.Retries.Add(1)
	}
	resp, err := a.roundTrip(query)
	if err != nil {
		return a.fail(err)
	}
	r := reply{resp: resp}
	a.pinned.Swap(nil).unpin(true)
	switch {
	case c.upgrader && resp.StatusCode < http.StatusInternalServerError:
		// The session is the upgrader's alone.
		defer a.end()
	case resp.StatusCode == http.StatusSwitchingProtocols:
		defer a.end()
		if conn, is := resp.Body.(io.ReadWriteCloser); is {
			resp.Body = a.follow(conn)
		}
	case !c.readsHead(resp):
		resp.Body = &attemptBody{Reader: resp.Body, closer: resp.Body, attempt: a}
	default:
		r.head, err = io.ReadAll(io.LimitReader(resp.Body, maxHead))
		if err != nil {
			return a.brokeOff(r, err)
		}
		r.whole = len(r.head) < maxHead
		if r.whole {
			defer a.end()
			resp.Body.Close()
			resp.Body = io.NopCloser(bytes.NewReader(r.head))
		} else {
			resp.Body = &attemptBody{Reader: io.MultiReader(bytes.NewReader(r.head), resp.Body), closer: resp.Body, attempt: a}
		}
	}
	r.source = c.SourceOf(resp, r.head)
	r.Ending = retry.EndingOf(&c.Request, resp.StatusCode, r.source, r.content())
	a.learn(r, query)
	if r.Outcome >= retry.Shed && r.Outcome <= retry.Denied && c.Class != apirequest.Write && a.starting() {
		r.Outcome = retry.Declined
	}
	return r
}

// readsHead reports whether a response is sure to end soon. What comes from a pod may not.
func (c *call) readsHead(resp *http.Response) bool {
	switch {
	case resp.StatusCode >= http.StatusBadRequest:
		return !c.Proxied()
	case c.Class == apirequest.Write:
		return c.AnswersWithObject() && c.Method != http.MethodGet
	default:
		return !c.LongLived()
	}
}

// brokeOff is fail for a response whose body broke. If no server does better, a reader gets that very
// response, since client-go would send its request ten more times after the same error from RoundTrip.
func (a *attempt) brokeOff(partial reply, err error) reply {
	partial.resp.Body.Close()
	own := a.ctx.Err() != nil
	r := a.fail(err)
	if !own && a.call.Class != apirequest.Write {
		r.resp, r.err = partial.resp, nil
		r.resp.Body = io.NopCloser(io.MultiReader(bytes.NewReader(partial.head), failingReader{err}))
	}
	return r
}

type failingReader struct{ err error }

func (r failingReader) Read([]byte) (int, error) { return 0, r.err }

// learn tells the session and the pool what an answer says of the server. The query is the one that was sent.
func (a *attempt) learn(r reply, query url.Values) {
	b, stored := a.call.balancer, r.source == apirequest.OwnStorage && a.call.NeedsEtcd(query)
	b.locked(func(now time.Time) {
		b.session.LearnSource(now, a.server, r.source)
		if stored {
			b.session.LearnEtcdUp(a.server)
		}
	})
	if r.Outcome == retry.Succeeded {
		a.server.Accepted(a)
	}
	switch {
	case r.source == apirequest.Unclear:
		a.server.Heard()
		a.server.Failed(detector.None, "")
	case r.source == apirequest.OwnLoad || time.Since(a.start) > a.Usual:
		a.server.Heard()
	default:
		a.server.Served(stored)
	}
}

// starting reports whether the server has yet to be ready. Until it is, it answers 403 and 404 to good requests.
func (a *attempt) starting() bool {
	if a.path.ready.Load() || !a.call.Several() {
		return false
	}
	fault := a.path.ask(a.ctx, a.Pinger(), detector.Live)
	return fault.Failed() && fault != detector.Silent
}

// attemptBody ends its attempt when the response does.
type attemptBody struct {
	io.Reader
	closer  io.Closer
	attempt *attempt
	// broke is how it broke, or Running. It belongs to the reader.
	broke retry.Outcome
}

func (b *attemptBody) Read(p []byte) (int, error) {
	a := b.attempt
	n, err := b.Reader.Read(p)
	if n > 0 {
		a.server.Heard()
		a.conn.Load().hear()
	}
	if errors.Is(err, io.EOF) {
		a.end()
	} else if err != nil {
		r := a.fail(err)
		b.broke = r.Outcome
		if errors.Is(r.err, errServerDown) {
			// As a connection that is cut reads, and unlike a caller's own cancellation.
			err = io.ErrUnexpectedEOF
		}
	}
	return n, err
}

func (b *attemptBody) Close() error {
	// Closing makes a concurrent Read fail, which is not the server's fault.
	b.attempt.end()
	return b.closer.Close()
}

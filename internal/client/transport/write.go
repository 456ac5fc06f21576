package transport

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/client/wire"
)

// maxObject is the largest request that an apiserver takes.
const maxObject = 3 << 20

var errNotRepeatable = errors.New("apilb: the write cannot be sent again")

// write answers a request that may have an effect.
func (c *call) write() reply {
	b := c.balancer
	policy := retry.Policy{
		Kind: session.KindOf(&c.Request, c.Query), Conditional: c.MayBeConditional() && c.req.GetBody != nil,
		Withholds: c.NeedsBody() && !c.body.empty() && c.route.Traced(), Serial: c.upgrader,
	}
	var doubts bool
	b.locked(func(now time.Time) { doubts = b.session.HasDoubts(now) })
	if doubts {
		change := c.Change(c.requestBody())
		b.locked(func(time.Time) { policy.Ahead = b.session.Ahead(change) })
	}
	x, r := c.run(c.req.Context(), policy, (*attempt).write)
	x.close(true)
	if x.result.InDoubt {
		// If a second copy of a conditional write found its condition broken, so would the first.
		harmless := slices.ContainsFunc(x.replies, func(other reply) bool {
			return other.Outcome == retry.Answered && other.attempt.Purpose == retry.Copy && other.source == apirequest.OwnStorage
		})
		r.attempt.holdLaterWrites(harmless)
	}
	if !x.result.InDoubt && r.Outcome != retry.Succeeded {
		return r
	}
	c.learnWrite(r)
	if r.err != nil && !c.givenUp() {
		r.err = r.attempt.unknown(r.err)
	} else if r.resp != nil {
		if streamed, is := r.resp.Body.(*attemptBody); is && c.Method != http.MethodGet {
			r.resp.Body = writeBody{streamed}
		}
	}
	return r
}

func (a *attempt) write() reply {
	c := a.call
	if last, err := a.mayRepeat(); err != nil {
		a.end()
		return reply{Ending: retry.Ending{Outcome: retry.Unsent, Last: last}, err: err}
	}
	var expects bool
	if a.Withhold {
		// An aggregated API may act on the headers alone.
		backend, _ := c.backend(a.ctx, a.path)
		expects = backend == apirequest.Registry
	}
	a.withheld.Store(expects)
	r := a.send(c.Query)
	a.withheld.Store(false)
	if expects && r.resp != nil {
		a.learnAsks(r.code())
	}
	if expects && r.code() == http.StatusExpectationFailed && !a.sent.Load() {
		r.Outcome = retry.Dropped
	}
	r = c.findObstacle(r)
	r.Last = c.body.usedUp() || c.upgrader && a.sent.Load() && r.Obstacle == apirequest.NoObstacle
	if a.Purpose == retry.Copy && r.code() == http.StatusConflict {
		return a.settleRenewal(r)
	}
	return r
}

// mayRepeat returns an error unless it is safe to send the write once more. last means that it never will be.
func (a *attempt) mayRepeat() (last bool, err error) {
	c := a.call
	switch {
	case a.Purpose == retry.Copy && !c.Conditional(c.requestBody()):
		return true, errNotRepeatable
	case a.Purpose == retry.Copy:
		backend, err := c.backend(a.ctx, a.path)
		if err != nil || backend == apirequest.Registry {
			return false, err
		}
		return backend == apirequest.Unknown, errNotRepeatable
	case a.Purpose == retry.Recheck && a.Overrules.Stage == apirequest.Routing:
		// An aggregated API may act, and then answer with a 404 that names no object.
		if backend, err := c.backend(a.ctx, c.pathTo(pooled(a.Overrules.Server))); err != nil || backend == apirequest.Unknown {
			return true, errNotRepeatable
		}
	}
	return false, nil
}

// requestBody returns the zero value if it cannot be read.
func (c *call) requestBody() apirequest.Body {
	if c.req.GetBody == nil {
		return apirequest.Body{}
	}
	body, err := c.req.GetBody()
	if err != nil {
		return apirequest.Body{}
	}
	defer body.Close()
	data, err := io.ReadAll(io.LimitReader(body, maxObject))
	if err != nil {
		return apirequest.Body{}
	}
	return apirequest.Body{Format: wire.For(c.req.Header.Get("Content-Type")), Data: data}
}

// settleRenewal turns the Conflict of a second copy into success, if a read shows that the first was applied.
func (a *attempt) settleRenewal(conflict reply) reply {
	c := a.call
	renewal := c.Renewal(c.requestBody())
	if renewal == nil {
		return conflict
	}
	stored, err := c.internalGet(c.req.Context(), a.path, c.Path, url.Values{}, c.req.Header.Get("Accept"))
	if err != nil || !renewal.Is(stored.content()) {
		return conflict
	}
	conflict.discard()
	return stored
}

// holdLaterWrites keeps them from overtaking this one, which is in doubt. If it still runs, its answer is awaited in the background.
func (a *attempt) holdLaterWrites(harmless bool) {
	c, b := a.call, a.call.balancer
	change := c.Change(c.requestBody())
	var doubt *session.Doubt
	if !harmless && change.Late != apirequest.Harmless {
		b.locked(func(now time.Time) {
			doubt = b.session.LearnDoubt(now, a.server, change)
			doubt.Awaited = true
		})
	}
	settle := func(ending retry.Ending) {
		b.locked(func(time.Time) {
			doubt.Awaited = false
			b.session.LearnWrite(&c.Request, "")
			if ending.Outcome > retry.Failed || ending.Outcome == retry.Shed || ending.Obstacle != apirequest.NoObstacle {
				doubt.Settle()
			}
		})
	}
	select {
	case ending := <-a.ending:
		if doubt != nil {
			settle(ending)
		}
		return
	default:
	}
	if doubt == nil {
		a.end()
		return
	}
	if a.detach != nil {
		a.detach()
	}
	a.server.End(a)
	go func() {
		ctx, cancel := context.WithTimeout(b.pool.Context(), session.DoubtFor)
		defer cancel()
		defer context.AfterFunc(ctx, a.end)()
		settle(<-a.ending)
	}()
}

// learnWrite raises the resource's floor before the caller hears of the write.
func (c *call) learnWrite(r reply) {
	b := c.balancer
	var wanted bool
	b.locked(func(time.Time) { wanted = b.session.HasFloor(&c.Request) })
	if !wanted {
		return
	}
	var version string
	if r.Outcome == retry.Succeeded {
		version = c.WrittenVersion(r.content())
	}
	b.locked(func(time.Time) { b.session.LearnWrite(&c.Request, version) })
}

// unknown describes a failure after the request may have been sent.
func (a *attempt) unknown(err error) error {
	c := a.call
	if c.upgrader {
		// client-go inspects these to fall back from WebSocket to SPDY.
		return err
	}
	if c.Method == http.MethodGet {
		// client-go would send a GET again if it recognised the cause.
		err = errors.New("the connection was lost")
	}
	c.balancer.Counters.OutcomesUnknown.Add(1)
	return &OutcomeUnknownError{Method: c.Method, Server: a.server.Target().HostPort, Err: err}
}

// writeBody marks an answer that breaks off, since client-go drops its status and advises the caller to try again.
type writeBody struct{ *attemptBody }

func (b writeBody) Read(p []byte) (int, error) {
	n, err := b.attemptBody.Read(p)
	if err != nil && !errors.Is(err, io.EOF) && !b.attempt.call.givenUp() {
		err = b.attempt.unknown(err)
	}
	return n, err
}

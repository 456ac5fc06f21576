package transport

import (
	"context"
	"errors"
	"hash/maphash"
	"io"
	"maps"
	"net/http"
	"net/url"
	"sync"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
)

// resumingBody streams a long response, and keeps only a hash of what it has
// passed on. If the response breaks off, it asks another server, and carries on
// from the same offset if that answer starts with the same bytes. The caller
// then holds exactly the second answer, so the splice cannot be wrong.
type resumingBody struct {
	ctx    context.Context
	cancel context.CancelFunc
	// queries are the requests that may give the same bytes again, likeliest first.
	queries []url.Values
	hash    maphash.Hash
	offset  int64
	breaks  []retry.Break

	mu       sync.Mutex // guards these against Close
	exchange *exchange
	body     *attemptBody
}

func newResumingBody(x *exchange, r reply, query url.Values) *resumingBody {
	c, b := x.call, &resumingBody{exchange: x, body: r.resp.Body.(*attemptBody), queries: []url.Values{query}}
	b.ctx, b.cancel = context.WithCancel(c.req.Context())
	format := apirequest.FormatOf(r.resp.Header)
	if c.Class != apirequest.List || format == nil || query.Has("continue") {
		return b
	}
	// A list names its version at the start, and the cluster may have moved on.
	if version := format.Version(r.head); version != "" {
		exact := maps.Clone(query)
		if c.Cached() && c.CacheIgnoresLimit() {
			exact.Del("limit")
		}
		exact.Set("resourceVersion", version)
		exact.Set("resourceVersionMatch", "Exact")
		b.queries = []url.Values{exact, query}
	}
	return b
}

func (b *resumingBody) Read(p []byte) (int, error) {
	for {
		n, err := b.body.Read(p)
		_, _ = b.hash.Write(p[:n])
		b.offset += int64(n)
		if err == nil {
			return n, nil
		}
		whole := errors.Is(err, io.EOF)
		b.exchange.close(whole)
		if whole || !b.resume() {
			return n, err
		}
		if n > 0 {
			return n, nil
		}
	}
}

// resume replaces the broken body, and reports whether it could.
func (b *resumingBody) resume() bool {
	c, had := b.exchange.call, prefix{b.hash.Seed(), b.hash.Sum64(), b.offset}
	b.breaks = append(b.breaks, retry.Break{Server: b.body.attempt.server, Outcome: b.body.broke})
	policy := retry.Policy{Goal: retry.Resume, Kind: b.exchange.machine.Kind, Breaks: b.breaks}
	for _, query := range b.queries {
		if b.ctx.Err() != nil {
			break
		}
		x, r := c.run(b.ctx, policy, func(a *attempt) reply { return a.readPast(had, query) })
		if r.Outcome == retry.Succeeded && b.swap(x, r) {
			return true
		}
		x.close(false)
		r.discard()
		if r.source == 0 {
			// No server answered, so the query is not why.
			break
		}
	}
	b.cancel()
	return false
}

func (b *resumingBody) swap(x *exchange, r reply) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		return false
	}
	b.body.Close()
	b.exchange, b.body = x, r.resp.Body.(*attemptBody)
	return true
}

// prefix describes the bytes that the caller has had.
type prefix struct {
	seed   maphash.Seed
	sum    uint64
	length int64
}

// readPast succeeds only if the answer starts with the prefix, and leaves the rest to be read.
func (a *attempt) readPast(p prefix, query url.Values) reply {
	r := a.send(query)
	if r.Outcome != retry.Succeeded {
		return r
	}
	r.Outcome = retry.Answered
	body, long := r.resp.Body.(*attemptBody)
	if !long || r.code() != http.StatusOK {
		return r
	}
	var again maphash.Hash
	again.SetSeed(p.seed)
	if _, err := io.CopyN(&again, body, p.length); err == nil && again.Sum64() == p.sum {
		r.Outcome = retry.Succeeded
	} else if body.broke != retry.Running {
		r.Outcome, r.source = body.broke, 0
	}
	return r
}

func (b *resumingBody) Close() error {
	b.cancel()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.exchange.close(true)
	return b.body.Close()
}

package transport

import (
	"context"
	"errors"
	"hash/maphash"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"sync"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/wire"
)

// resumingBody streams a long response, and keeps only a hash of what it has
// passed on. If the response breaks off, it asks another server, and carries on
// from the same offset if that answer starts with the same bytes. The caller
// then holds exactly the second answer, so the splice cannot be wrong.
type resumingBody struct {
	call   *call
	ctx    context.Context
	cancel context.CancelFunc
	// queries are the requests that may give the same bytes again, likeliest first.
	queries []url.Values
	head    []byte
	hash    maphash.Hash
	offset  int64
	// broken lists the servers on which the response broke off, in this round.
	broken []*pool.Server
	rounds int

	mu   sync.Mutex // guards body against Close
	body io.ReadCloser
}

func newResumingBody(a *attempt, body io.ReadCloser, head []byte, format wire.Format, query url.Values) *resumingBody {
	b := &resumingBody{
		call: a.call, body: a.streamBody(body), broken: []*pool.Server{a.server},
		head: head, offset: int64(len(head)), queries: []url.Values{query},
	}
	b.ctx, b.cancel = context.WithCancel(a.req.Context())
	_, _ = b.hash.Write(head)
	if a.class != classList || format == nil || query.Has("continue") {
		return b
	}
	// A list names its version at the start, and the cluster may have moved on.
	if version := format.Version(head); version != "" {
		exact := maps.Clone(query)
		if a.cached() && !pagesCachedLists(a.resource) {
			exact.Del("limit")
		}
		exact.Set("resourceVersion", version)
		exact.Set("resourceVersionMatch", "Exact")
		b.queries = []url.Values{exact, query}
	}
	return b
}

func (b *resumingBody) Read(p []byte) (int, error) {
	if len(b.head) > 0 {
		n := copy(p, b.head)
		b.head = b.head[n:]
		return n, nil
	}
	for {
		n, err := b.body.Read(p)
		_, _ = b.hash.Write(p[:n])
		b.offset += int64(n)
		if err == nil || errors.Is(err, io.EOF) || !b.resume() {
			return n, err
		}
		if n > 0 {
			return n, nil
		}
	}
}

// resume replaces the broken body, and reports whether it could.
func (b *resumingBody) resume() bool {
	for queries := b.queries; len(queries) > 0 && b.ctx.Err() == nil; {
		r := &race{
			call: b.call, ctx: b.ctx, kind: b.call.kind(true),
			try:  func(a *attempt, _ bool) outcome { return a.open(queries[0]) },
			skip: func(s *pool.Server) bool { return slices.Contains(b.broken, s) },
		}
		out := r.run()
		if out.resp == nil && b.rounds < extraRounds {
			// No other server answers, and it may be only a connection that broke.
			b.broken, b.rounds = nil, b.rounds+1
			continue
		} else if out.resp == nil {
			return false
		}
		if out.resp.StatusCode != http.StatusOK {
			out.attempt.end()
			queries = queries[1:]
			continue
		}
		body := out.attempt.streamBody(out.resp.Body)
		var again maphash.Hash
		again.SetSeed(b.hash.Seed())
		_, err := io.CopyN(&again, body, b.offset)
		if err == nil && again.Sum64() == b.hash.Sum64() {
			b.broken = append(b.broken, out.attempt.server)
			b.call.balancer.Counters.Retries.Add(1)
			return b.swap(body)
		}
		body.Close()
		if err == nil || errors.Is(err, io.EOF) {
			queries = queries[1:]
		} else {
			b.broken = append(b.broken, out.attempt.server)
		}
	}
	return false
}

func (b *resumingBody) swap(body io.ReadCloser) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		body.Close()
		return false
	}
	b.body.Close()
	b.body = body
	return true
}

func (b *resumingBody) Close() error {
	b.cancel()
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.body.Close()
}

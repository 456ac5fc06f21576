package transport

import (
	"context"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
)

// requestBody hands a request's body to its attempts. Without GetBody, only one can have it.
type requestBody struct {
	req    *http.Request
	opened atomic.Bool
}

func (b *requestBody) empty() bool { return b.req.Body == nil || b.req.Body == http.NoBody }

func (b *requestBody) open() (io.ReadCloser, error) {
	switch {
	case !b.opened.Swap(true):
		return b.req.Body, nil
	case b.req.GetBody == nil:
		return nil, errNotRepeatable
	}
	return b.req.GetBody()
}

func (b *requestBody) usedUp() bool { return b.opened.Load() && b.req.GetBody == nil }

// finish closes the caller's body, unless net/http has it.
func (b *requestBody) finish() {
	if !b.empty() && !b.opened.Swap(true) {
		b.req.Body.Close()
	}
}

// withheldBody is what net/http is given in place of a request's body. It yields nothing until it is released.
type withheldBody struct {
	ctx     context.Context
	decide  sync.Once
	decided chan struct{}
	// content stays nil if it was closed first.
	content io.ReadCloser
}

func (b *withheldBody) release(content io.ReadCloser) {
	b.decide.Do(func() {
		b.content, content = content, nil
		close(b.decided)
	})
	if content != nil {
		content.Close()
	}
}

// Read never gives io.EOF for a body that was not released, since a server would act on an empty one.
func (b *withheldBody) Read(p []byte) (int, error) {
	select {
	case <-b.decided:
	case <-b.ctx.Done():
		return 0, b.ctx.Err()
	}
	if b.content == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	return b.content.Read(p)
}

func (b *withheldBody) Close() error {
	b.release(nil)
	if b.content == nil {
		return nil
	}
	return b.content.Close()
}

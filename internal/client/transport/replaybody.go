package transport

import (
	"io"
	"net/http"
	"sync"
)

// replayBody hands a request's body to one attempt after another. Without
// GetBody, that is possible only until an attempt has read from it.
type replayBody struct {
	req *http.Request

	mu sync.Mutex
	// lent counts the attempts. Only the last may read.
	lent           int
	read, returned bool
	done           bool
}

func (b *replayBody) next() (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.read {
		return nil, errNotRepeatable
	}
	b.lent++
	b.returned = false
	switch {
	case b.req.Body == nil || b.req.Body == http.NoBody, b.req.GetBody != nil && b.lent == 1:
		return b.req.Body, nil
	case b.req.GetBody != nil:
		return b.req.GetBody()
	default:
		return &lentBody{owner: b, turn: b.lent}, nil
	}
}

func (b *replayBody) replayable() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return !b.read
}

// finish closes the caller's body, now or when the last attempt is done with it.
func (b *replayBody) finish() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.done = true
	if b.req.Body != nil && (b.lent == 0 || b.returned) {
		b.req.Body.Close()
	}
}

type lentBody struct {
	owner *replayBody
	turn  int
}

func (l *lentBody) Read(p []byte) (int, error) {
	b := l.owner
	b.mu.Lock()
	mine := l.turn == b.lent
	b.read = b.read || mine
	b.mu.Unlock()
	if !mine {
		return 0, http.ErrBodyReadAfterClose
	}
	return b.req.Body.Read(p)
}

func (l *lentBody) Close() error {
	b := l.owner
	b.mu.Lock()
	defer b.mu.Unlock()
	if l.turn != b.lent || b.returned {
		return nil
	}
	if !b.done && !b.read {
		b.returned = true
		return nil
	}
	// No other attempt can use it, and net/http relies on Close to end a blocked Read.
	l.turn = -1
	return b.req.Body.Close()
}

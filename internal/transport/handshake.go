package transport

import (
	"context"
	"crypto/tls"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/pool"
)

// adoption is how long net/http gets to put a new connection in its pool, if
// the request that it was opened for has gone and so cannot tell.
const adoption = 20 * time.Millisecond

// handshake makes requests to one server wait for the TLS handshake that is under
// way. net/http would start one more for each, and keep only the first. A busy
// server would then spend on those the time that it needs to recover.
type handshake struct {
	// ended is closed when the handshake is over, and is nil if there is none.
	ended atomic.Pointer[chan struct{}]
	// unshared means HTTP/1.1, where each request does need a connection.
	unshared atomic.Bool
}

// handshakes holds a *handshake for each address.
type handshakes struct{ sync.Map }

func (all *handshakes) with(s *pool.Server) *handshake {
	address := s.Target().HostPort
	h, found := all.Load(address)
	if !found {
		h, _ = all.LoadOrStore(address, &handshake{})
	}
	return h.(*handshake)
}

// follow adds hooks to a trace, whose GotConn must call end.
func (h *handshake) follow(trace *httptrace.ClientTrace) {
	trace.TLSHandshakeStart, trace.TLSHandshakeDone = h.start, h.done
}

func (h *handshake) start() {
	if !h.unshared.Load() {
		h.ended.CompareAndSwap(nil, new(make(chan struct{})))
	}
}

func (h *handshake) done(state tls.ConnectionState, err error) {
	if err == nil {
		h.unshared.Store(state.NegotiatedProtocol != "h2")
	}
	if err != nil || h.unshared.Load() {
		h.end()
		return
	}
	time.AfterFunc(adoption, h.end)
}

func (h *handshake) end() {
	if ended := h.ended.Load(); ended != nil && h.ended.CompareAndSwap(ended, nil) {
		close(*ended)
	}
}

// await returns when the present handshake is over, or ctx has ended.
func (h *handshake) await(ctx context.Context) {
	if ended := h.ended.Load(); ended != nil {
		select {
		case <-*ended:
		case <-ctx.Done():
		}
	}
}

package transport

import (
	"context"
	"crypto/tls"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

const (
	// adoption is how long net/http gets to put a new connection in its pool, if
	// the request that it was opened for has gone and so cannot tell.
	adoption = 20 * time.Millisecond
	// handshakePatience is how long one handshake may hold others up. Its packets may be the only ones lost.
	handshakePatience = 3 * time.Second
	// youth is how long a new connection that is silent counts as busy, and not as dead.
	youth = 6 * time.Second
)

// handshake makes requests to one server wait for the TLS handshake that is under
// way. net/http would start one more for each, and keep only the first. A busy
// server would then spend on those the time that it needs to recover.
type handshake struct {
	// ended is closed when the handshake is over, and is nil if there is none.
	ended atomic.Pointer[chan struct{}]
	// unshared means HTTP/1.1, where each request does need a connection.
	unshared atomic.Bool
	// succeeded is when one last did, or nil.
	succeeded atomic.Pointer[time.Time]
	// hooks is the start of each request's trace, whose GotConn must call end.
	hooks httptrace.ClientTrace
}

// handshakes holds a *handshake for each address.
type handshakes struct{ sync.Map }

func (all *handshakes) with(s *pool.Server) *handshake {
	address := s.Target().HostPort
	h, found := all.Load(address)
	if !found {
		first := &handshake{}
		first.hooks = httptrace.ClientTrace{TLSHandshakeStart: first.start, TLSHandshakeDone: first.done}
		h, _ = all.LoadOrStore(address, first)
	}
	return h.(*handshake)
}

func (h *handshake) start() {
	if ended := new(make(chan struct{})); !h.unshared.Load() && h.ended.CompareAndSwap(nil, ended) {
		time.AfterFunc(handshakePatience, func() { h.release(ended) })
	}
}

func (h *handshake) done(state tls.ConnectionState, err error) {
	if err == nil {
		h.succeeded.Store(new(time.Now()))
		h.unshared.Store(state.NegotiatedProtocol != "h2")
	}
	if err != nil || h.unshared.Load() {
		h.end()
		return
	}
	time.AfterFunc(adoption, h.end)
}

// recent reports whether the server has shaken hands lately.
func (h *handshake) recent() bool {
	at := h.succeeded.Load()
	return at != nil && time.Since(*at) < youth
}

func (h *handshake) end() { h.release(h.ended.Load()) }

func (h *handshake) release(ended *chan struct{}) {
	if ended != nil && h.ended.CompareAndSwap(ended, nil) {
		close(*ended)
	}
}

// await returns when the present handshake is over, or ctx has ended. It does
// not wait for the config's own server, which may be a gateway to several.
func (h *handshake) await(ctx context.Context, target trust.Target) {
	if ended := h.ended.Load(); ended != nil && target.Source != trust.Primary {
		select {
		case <-*ended:
		case <-ctx.Done():
		}
	}
}

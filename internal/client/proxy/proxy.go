// Package proxy passes TLS connections through to the servers of a pool. It
// sees only bytes, so it can choose a server and close a connection, but cannot
// repeat a request. Connections that ask for one name can be handed to another server instead.
package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/program/ratelog"
)

const (
	// answerTimeout is how long a server has to accept a connection, and then to answer its hello, before the next is tried.
	answerTimeout = 2 * time.Second
	// handshakeTimeout is client-go's. A client has as long to say hello, and the last server to answer.
	handshakeTimeout = 10 * time.Second
	// stopTimeout is how long a connection has to come to a lull when the proxy stops.
	stopTimeout = time.Second
)

// Proxy is configured by its fields.
type Proxy struct {
	Pool *pool.Pool
	// TLS verifies servers for pings. Without it, each ping leaves a line in the
	// apiserver's log, so the pool should skip the routine ones.
	TLS *tls.Config
	// Credentials, if set, follow a rotation of the CA in TLS.
	Credentials *trust.Credentials
	// Dial is nil for TCP. Its connections, and the listener's, must have a CloseWrite.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Rebalance is the time over which connections return to the preferred server. Zero means never.
	Rebalance time.Duration
	Log       logr.Logger
	// Own, if set, takes the connections that ask for OwnName, with their hello still to be read, and must close them.
	Own     func(net.Conn)
	OwnName string

	cannotAccept, refusing, cutting func(error)
	counters                        counters
	pings                           trust.Transport
	readyz                          readyz.Reader
}

// halfCloser is a connection whose directions end one at a time.
type halfCloser interface {
	net.Conn
	CloseWrite() error
}

// Port is a listener, and how its connections are treated.
type Port struct {
	net.Listener
	// PassOnly passes every connection through, whatever name it asks for.
	PassOnly bool
	// OwnOnly hands every connection to Own, which must be set.
	OwnOnly bool
	Limits  Limits
}

// Serve accepts connections until ctx ends, then closes each at a lull and returns.
func (p *Proxy) Serve(ctx context.Context, ports ...Port) {
	ctx = klog.NewContext(ctx, p.Log)
	p.cannotAccept = ratelog.New(ctx, "Cannot accept a connection")
	p.refusing = ratelog.New(ctx, "Refusing connections")
	p.cutting = ratelog.New(ctx, "Closing connections")
	if p.Dial == nil {
		p.Dial = (&net.Dialer{
			ControlContext:  controlSocket,
			KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 3 * time.Second, Interval: time.Second, Count: 3},
		}).DialContext
	}
	p.pings = p.Credentials.Renewing(&http.Transport{TLSClientConfig: p.TLS, DialContext: p.Dial, TLSHandshakeTimeout: handshakeTimeout, IdleConnTimeout: 90 * time.Second})
	defer p.pings.CloseIdleConnections()
	var serving sync.WaitGroup
	defer serving.Wait()
	for _, port := range ports {
		serving.Go(func() { p.serve(ctx, port) })
	}
}

func (p *Proxy) serve(ctx context.Context, port Port) {
	var open sync.WaitGroup
	defer open.Wait()
	// Connections that are being opened outlast ctx a little.
	opening, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	context.AfterFunc(ctx, func() {
		port.Close()
		time.AfterFunc(stopTimeout, giveUp)
	})
	limits := newLimiter(port.Limits)
	for {
		client, err := port.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			// The whole machine is out of files, most likely. Open connections carry on, and some will end.
			p.cannotAccept(err)
			time.Sleep(20 * time.Millisecond)
			continue
		}
		release, err := limits.admit(client)
		if err != nil {
			p.refuse(err)
			reset(client)
			continue
		}
		open.Go(func() {
			l, dialled := p.route(opening, client, port)
			if l == nil {
				release(dialled)
				return
			}
			// On new goroutines, which leave behind the stack that dialling grew.
			open.Add(1)
			l.start(ctx, func() { release(dialled); open.Done() })
		})
	}
}

// route returns a link to a server, or nil if it has handed the connection over or reset it, and whether it tried any server.
func (p *Proxy) route(ctx context.Context, client net.Conn, port Port) (l *link, dialled bool) {
	stop := context.AfterFunc(ctx, func() { client.Close() })
	defer stop()
	// A liveness probe connects and hangs up. An apiserver that was dialled for it would count a failed handshake.
	if hello, err := readHello(client); err == nil {
		if port.OwnOnly || p.Own != nil && !port.PassOnly && strings.EqualFold(serverName(ctx, hello), p.OwnName) {
			p.Own(&replayConn{Conn: client, unread: hello})
			return nil, false
		}
		dialled = true
		if l = p.connect(ctx, client.(halfCloser), hello); l != nil {
			return l, dialled
		}
	}
	// A kubelet waits for a connection that hangs before it starts static pods.
	reset(client)
	return nil, dialled
}

// reset ends a connection so that its peer knows at once, and drops what is unsent.
func reset(conn net.Conn) {
	tcp, is := conn.(interface{ SetLinger(seconds int) error })
	if is {
		_ = tcp.SetLinger(0)
	}
	conn.Close()
}

func (p *Proxy) refuse(problem error) {
	p.counters.refused.Add(1)
	p.refusing(problem)
}

// forClient marks the context of a dial that must leave the spare files alone.
type forClient struct{}

func controlSocket(ctx context.Context, _, _ string, raw syscall.RawConn) error {
	if ctx.Value(forClient{}) != nil {
		if err := affordable(raw); err != nil {
			return err
		}
	}
	return prepareSocket(raw)
}

// connect offers the client's first bytes to one server after another, until
// one answers. They are only a ClientHello, so sending them again is harmless.
func (p *Proxy) connect(ctx context.Context, client halfCloser, hello []byte) *link {
	stream := rand.Uint64() | 1 //nolint:gosec // Spreads load; guards nothing.
	var tried []*pool.Server
	problem := errors.New("no apiserver is known: start xds-server, or give --apiserver-endpoints")
	// paused accepted a connection and did not answer. All may be as slow, so it gets a last, patient try.
	var paused *pool.Server
	for timeout := answerTimeout; timeout == answerTimeout; {
		s := p.Pool.Pick(pool.Choice{Stream: stream, Skip: func(s *pool.Server) bool { return slices.Contains(tried, s) }})
		if s == nil {
			s, timeout = paused, handshakeTimeout
			if s == nil {
				break
			}
		}
		tried = append(tried, s)
		l := &link{proxy: p, server: s, client: client, stream: stream}
		switch problem = l.open(ctx, hello, timeout); {
		case problem == nil:
			return l
		case errors.Is(problem, errClient):
			return nil
		case l.upstream != nil && errors.Is(problem, os.ErrDeadlineExceeded):
			paused = cmp.Or(paused, s)
		}
	}
	p.refuse(problem)
	return nil
}

package serving

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc/credentials"

	"github.com/apilb/apilb/internal/server/authn"
)

// greetingTimeout bounds the TLS handshake and the wait for the first bytes, and then the wait for credentials.
const greetingTimeout = 10 * time.Second

// split hands each connection to gRPC if it starts as HTTP/2 does, and to the
// HTTP server if not. It ends when the listener is closed.
func (s *server) split(ctx context.Context, listener net.Listener, toGRPC, toHTTP *queue) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			// Out of file descriptors, most likely. Some will come free.
			time.Sleep(50 * time.Millisecond)
			continue
		}
		go func() {
			greeted, err := greet(ctx, conn, s.TLS)
			if err == nil && s.Auth != nil {
				// Strangers must not be able to keep all the connections there are.
				greeted.expiry = time.AfterFunc(greetingTimeout, func() { conn.Close() })
			}
			switch {
			case err != nil:
				conn.Close()
			case string(greeted.first) == "PRI":
				toGRPC.put(greeted)
			default:
				toHTTP.put(greeted)
			}
		}()
	}
}

// greetedConn is a connection whose first bytes have been read, and are read again.
type greetedConn struct {
	net.Conn
	first []byte
	// expiry closes the connection unless it authenticates. It is nil if it need not.
	expiry *time.Timer
}

// authenticate checks a request on this connection.
func (c *greetedConn) authenticate(ctx context.Context, auth *authn.Authenticator, authorization string) error {
	host, _, _ := net.SplitHostPort(c.RemoteAddr().String())
	err := auth.Check(ctx, authn.Request{Host: host, TLS: c.tlsState(), Authorization: authorization})
	if err == nil && c.expiry != nil {
		c.expiry.Stop()
	}
	return err
}

func greet(ctx context.Context, conn net.Conn, config *tls.Config) (*greetedConn, error) {
	if err := conn.SetDeadline(time.Now().Add(greetingTimeout)); err != nil {
		return nil, err
	}
	if config != nil {
		secure := tls.Server(conn, config)
		if err := secure.HandshakeContext(ctx); err != nil {
			return nil, err
		}
		conn = secure
	}
	first := make([]byte, 3)
	if _, err := io.ReadFull(conn, first); err != nil {
		return nil, err
	}
	return &greetedConn{Conn: conn, first: first}, conn.SetDeadline(time.Time{})
}

func (c *greetedConn) Read(p []byte) (int, error) {
	if len(c.first) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.first)
	c.first = c.first[n:]
	return n, nil
}

// tlsState returns nil for plaintext.
func (c *greetedConn) tlsState() *tls.ConnectionState {
	if secure, is := c.Conn.(*tls.Conn); is {
		return new(secure.ConnectionState())
	}
	return nil
}

// AuthType makes the connection a credentials.AuthInfo, which is how a gRPC handler finds it.
func (*greetedConn) AuthType() string { return "apilb" }

// handshaken tells gRPC that greet has done the handshake.
type handshaken struct {
	credentials.TransportCredentials
}

func (handshaken) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return conn, conn.(*greetedConn), nil
}

// queue is a listener for connections that were accepted elsewhere.
type queue struct {
	addr   net.Addr
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newQueue(addr net.Addr) *queue {
	return &queue{addr: addr, conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (q *queue) put(conn net.Conn) {
	select {
	case q.conns <- conn:
	case <-q.closed:
		conn.Close()
	}
}

func (q *queue) Accept() (net.Conn, error) {
	select {
	case conn := <-q.conns:
		return conn, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

func (q *queue) Close() error {
	q.once.Do(func() { close(q.closed) })
	return nil
}

func (q *queue) Addr() net.Addr { return q.addr }

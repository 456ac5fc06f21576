package serving

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/soheilhy/cmux"
	"google.golang.org/grpc/credentials"

	"github.com/apilb/apilb/internal/server/authn"
)

// greetingTimeout bounds the TLS handshake and the wait for the first bytes, and then the wait for credentials.
const greetingTimeout = 10 * time.Second

// split hands each connection to gRPC if it starts as HTTP/2 does, and to the
// HTTP server if it starts as HTTP/1 does. Closing either listener closes the port.
func (s *server) split() (toGRPC, toHTTP net.Listener) {
	var listener net.Listener = &limited{Listener: s.Listener, server: s}
	if s.TLS != nil {
		listener = tls.NewListener(listener, s.TLS)
	}
	mux := cmux.New(listener)
	mux.SetReadTimeout(greetingTimeout)
	toGRPC, toHTTP = mux.Match(cmux.PrefixMatcher("PRI")), mux.Match(cmux.HTTP1Fast("PATCH"))
	// Serve outlasts the port until silent connections time out, so a shutdown does not wait for it.
	go func() { _ = mux.Serve() }()
	return toGRPC, toHTTP
}

// caller is who is at the other end of a connection from split.
type caller struct {
	conn    net.Conn
	server  *server
	streams atomic.Int32
	// expiry closes the connection unless it authenticates. It is nil if it need not.
	expiry *time.Timer
}

func (s *server) newCaller(conn net.Conn) *caller {
	c := &caller{conn: conn.(*cmux.MuxConn).Conn, server: s}
	if s.Auth != nil {
		// Strangers must not be able to keep all the connections there are.
		c.expiry = time.AfterFunc(greetingTimeout, func() { conn.Close() })
	}
	return c
}

// authenticate checks a request on this connection, and returns its context with the user.
func (c *caller) authenticate(ctx context.Context, authorization string) (context.Context, error) {
	r := authn.Request{Authorization: authorization}
	r.Host, _, _ = net.SplitHostPort(c.conn.RemoteAddr().String())
	if secure, is := c.conn.(*tls.Conn); is {
		r.TLS = new(secure.ConnectionState())
	}
	user, err := c.server.Auth.Check(ctx, r)
	if errors.Is(err, authn.ErrTooMany) {
		c.server.refused(c.conn.RemoteAddr(), err)
	}
	if err == nil && c.expiry != nil {
		c.expiry.Stop()
	}
	return authn.WithUser(ctx, user), err
}

// AuthType makes a caller a credentials.AuthInfo, which is how a gRPC handler finds it.
func (*caller) AuthType() string { return "apilb" }

// handshaken tells gRPC that split has done the handshake.
type handshaken struct {
	credentials.TransportCredentials
	server *server
}

func (h handshaken) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return conn, h.server.newCaller(conn), nil
}

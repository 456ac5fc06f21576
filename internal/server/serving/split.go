package serving

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"time"

	"github.com/soheilhy/cmux"
	"golang.org/x/net/netutil"
	"google.golang.org/grpc/credentials"

	"github.com/apilb/apilb/internal/server/authn"
)

// greetingTimeout bounds the TLS handshake and the wait for the first bytes, and then the wait for credentials.
const greetingTimeout = 10 * time.Second

// split hands each connection to gRPC if it starts as HTTP/2 does, and to the
// HTTP server if it starts as HTTP/1 does. Closing either listener closes the port.
func (s *server) split() (toGRPC, toHTTP net.Listener) {
	listener := netutil.LimitListener(retrying{s.Listener}, s.MaxConnections)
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

// retrying hides failures to accept, on which cmux would spin or stop for good.
type retrying struct{ net.Listener }

func (l retrying) Accept() (net.Conn, error) {
	for {
		if conn, err := l.Listener.Accept(); err == nil || errors.Is(err, net.ErrClosed) {
			return conn, err
		}
		// Out of file descriptors, most likely. Some will come free.
		time.Sleep(50 * time.Millisecond)
	}
}

// caller is who is at the other end of a connection from split.
type caller struct {
	conn net.Conn
	auth *authn.Authenticator
	// expiry closes the connection unless it authenticates. It is nil if it need not.
	expiry *time.Timer
}

func newCaller(conn net.Conn, auth *authn.Authenticator) *caller {
	c := &caller{conn: conn.(*cmux.MuxConn).Conn, auth: auth}
	if auth != nil {
		// Strangers must not be able to keep all the connections there are.
		c.expiry = time.AfterFunc(greetingTimeout, func() { conn.Close() })
	}
	return c
}

// authenticate checks a request on this connection.
func (c *caller) authenticate(ctx context.Context, authorization string) error {
	r := authn.Request{Authorization: authorization}
	r.Host, _, _ = net.SplitHostPort(c.conn.RemoteAddr().String())
	if secure, is := c.conn.(*tls.Conn); is {
		r.TLS = new(secure.ConnectionState())
	}
	err := c.auth.Check(ctx, r)
	if err == nil && c.expiry != nil {
		c.expiry.Stop()
	}
	return err
}

// AuthType makes a caller a credentials.AuthInfo, which is how a gRPC handler finds it.
func (*caller) AuthType() string { return "apilb" }

// handshaken tells gRPC that split has done the handshake.
type handshaken struct {
	credentials.TransportCredentials
	auth *authn.Authenticator
}

func (h handshaken) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return conn, newCaller(conn, h.auth), nil
}

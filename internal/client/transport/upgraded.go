package transport

import (
	"errors"
	"io"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
)

// errServerEnded takes the place of io.EOF, after which a ReverseProxy would leave the caller's half of the connection open.
var errServerEnded = errors.New("the server has ended the session")

// upgradedConn is an exec, attach or port-forward session that ends when its server does. It is the server's user until it is closed.
type upgradedConn struct {
	io.ReadWriteCloser
	attempt *attempt
}

func (a *attempt) follow(conn io.ReadWriteCloser) *upgradedConn {
	u := &upgradedConn{conn, a}
	a.server.BeginSession(u)
	return u
}

func (u *upgradedConn) Read(p []byte) (int, error) {
	n, err := u.ReadWriteCloser.Read(p)
	if n > 0 {
		u.attempt.server.Heard()
	}
	if errors.Is(err, io.EOF) {
		err = errServerEnded
	}
	return n, err
}

func (u *upgradedConn) Close() error {
	u.attempt.server.End(u)
	return u.ReadWriteCloser.Close()
}

// Reconsider implements pool.User. A session cannot move, so it stays on a server that is merely unfit.
func (u *upgradedConn) Reconsider(action detector.Action) {
	if action == detector.CloseConns {
		go u.attempt.conn.Load().abort()
	}
}

// Pinger implements pool.User.
func (u *upgradedConn) Pinger() pool.Pinger { return u.attempt.Pinger() }

package serving

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/internal/server/xdsserver"
)

func (s *server) refused(from net.Addr, why error) {
	if s.OnRefusal != nil {
		s.OnRefusal(from.String(), why)
	}
}

// countStream admits one more stream on a connection, and returns what ends it.
func (c *caller) countStream() (end func(), err error) {
	if c.streams.Add(1) > xdsserver.MaxStreamsPerConn {
		c.streams.Add(-1)
		err := fmt.Errorf("a connection may carry at most %d streams", xdsserver.MaxStreamsPerConn)
		c.server.refused(c.conn.RemoteAddr(), err)
		return nil, status.Error(codes.ResourceExhausted, err.Error())
	}
	return func() { c.streams.Add(-1) }, nil
}

// limited closes each connection past the limit, so that its client tries another replica and does not wait.
// It also hides failures to accept, on which cmux would spin or stop for good.
type limited struct {
	net.Listener
	server *server
	open   atomic.Int64
}

func (l *limited) Accept() (net.Conn, error) {
	for {
		switch conn, err := l.Listener.Accept(); {
		case errors.Is(err, net.ErrClosed):
			return nil, err
		case err != nil:
			l.server.refused(l.Addr(), err)
			// Out of file descriptors, most likely. Some will come free.
			time.Sleep(50 * time.Millisecond)
		case l.open.Load() >= int64(l.server.MaxConnections):
			l.server.refused(conn.RemoteAddr(), fmt.Errorf("this xds-server is at its limit of %d connections: add replicas, or raise --max-clients", l.server.MaxConnections))
			conn.Close()
		default:
			l.open.Add(1)
			return &counted{conn, sync.OnceFunc(func() { l.open.Add(-1) })}, nil
		}
	}
}

type counted struct {
	net.Conn
	release func()
}

func (c *counted) Close() error {
	c.release()
	return c.Conn.Close()
}

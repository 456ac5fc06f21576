package clientlb_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/test/bufconn"
)

// The fakes are on a network in memory, so that tests can run on synctest's clock. On a
// real one, a busy machine makes a good server late, and the balancer rightly leaves it.

const (
	// latency is added to each dial and each read, so that no answer takes no time.
	latency    = 50 * time.Microsecond
	bufferSize = 256 << 10
)

var (
	// listeners holds a *listener for each address. No port is used twice.
	listeners sync.Map
	lastPort  atomic.Int32
)

// simulate runs a test on a clock that moves only while all of it waits.
func simulate(t *testing.T, test func(*testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		// The clock stops with the last cleanup, and bytes may still be on their way.
		t.Cleanup(func() { time.Sleep(time.Second) })
		test(t)
	})
}

type listener struct {
	*bufconn.Listener
	address net.Addr
}

func listen() net.Listener {
	l := &listener{bufconn.Listen(bufferSize), &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1024 + int(lastPort.Add(1))}}
	listeners.Store(l.address.String(), l)
	return l
}

func (l *listener) Addr() net.Addr { return l.address }

func (l *listener) Close() error {
	listeners.Delete(l.address.String())
	return l.Listener.Close()
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	time.Sleep(latency)
	if l, found := listeners.Load(address); found {
		if conn, err := l.(*listener).DialContext(ctx); err == nil {
			return &socket{Conn: conn}, nil
		}
	}
	if ctx.Err() != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: ctx.Err()}
	}
	return nil, &net.OpError{Op: "dial", Net: network, Err: fmt.Errorf("%s: %w", address, syscall.ECONNREFUSED)}
}

// socket is the client's end of a connection. It fails with the errors of TCP, which the balancer tells apart.
type socket struct {
	net.Conn
	closed atomic.Bool
}

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if n > 0 {
		time.Sleep(latency)
	}
	return n, s.asTCP("read", err)
}

func (s *socket) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	return n, s.asTCP("write", err)
}

func (s *socket) Close() error {
	s.closed.Store(true)
	return s.Conn.Close()
}

func (s *socket) asTCP(op string, err error) error {
	switch {
	case !errors.Is(err, io.ErrClosedPipe):
		return err
	case s.closed.Load():
		return &net.OpError{Op: op, Net: "tcp", Err: net.ErrClosed}
	default:
		return &net.OpError{Op: op, Net: "tcp", Err: syscall.EPIPE}
	}
}

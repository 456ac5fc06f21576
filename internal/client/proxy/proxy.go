// Package proxy passes TLS connections through to the servers of a pool. It
// sees only bytes, so it can choose a server and close a connection, but cannot
// repeat a request.
package proxy

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/time/rate"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// helloPatience is how long a client has to start its handshake.
	helloPatience = 10 * time.Second
	// answerPatience is how long a server has to answer that, and lastPatience
	// how long one has that is known to be bad.
	answerPatience = 2 * time.Second
	lastPatience   = 300 * time.Millisecond
)

// Proxy is configured by its fields.
type Proxy struct {
	Pool *pool.Pool
	// Ping checks the server at an address. Nil means that only silence on a busy connection is checked.
	Ping func(ctx context.Context, hostPort string) (pool.Fault, string)
	// Rebalance is the time over which connections return to the preferred server. Zero means never.
	Rebalance time.Duration
	Log       logr.Logger

	complaints rate.Sometimes
	// traffic counts reads from each address since its last ping, as an *atomic.Int64.
	traffic sync.Map
}

// Serve accepts connections until ctx ends, then closes them all and returns.
func (p *Proxy) Serve(ctx context.Context, listener net.Listener) {
	p.complaints.Interval = 10 * time.Second
	var open sync.WaitGroup
	defer open.Wait()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	for {
		client, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			// Out of file descriptors, most likely. Open connections carry on, and some will end.
			p.complain(err, "Cannot accept a connection; raise the limit on open files")
			time.Sleep(20 * time.Millisecond)
			continue
		}
		open.Go(func() {
			if l := p.connect(ctx, client.(*net.TCPConn)); l != nil {
				// On new goroutines, which leave behind the stack that dialling grew.
				open.Add(1)
				l.start(ctx, open.Done)
				return
			}
			// A reset, because a kubelet waits for a connection that hangs before it starts static pods.
			_ = client.(*net.TCPConn).SetLinger(0)
			client.Close()
		})
	}
}

func (p *Proxy) complain(err error, message string) {
	p.complaints.Do(func() { p.Log.Error(err, message) })
}

// connect offers the client's first bytes to one server after another, until
// one answers. They are only a ClientHello, so sending them again is harmless.
func (p *Proxy) connect(ctx context.Context, client *net.TCPConn) *link {
	defer context.AfterFunc(ctx, func() { client.Close() })()
	stream := rand.Uint64() | 1 //nolint:gosec // Spreads load; guards nothing.
	var hello []byte
	var tried []*pool.Server
	problem := errors.New("no apiserver is known: start xds-server, or give --apiserver-endpoints")
	// All the servers that are known to be bad share one short wait.
	var giveUp time.Time
	for {
		s := p.Pool.Pick(pool.Choice{Stream: stream, Skip: func(s *pool.Server) bool { return slices.Contains(tried, s) }})
		if s == nil {
			p.complain(problem, "Refusing connections")
			return nil
		}
		tried = append(tried, s)
		patience := answerPatience
		if s.Health() >= balancer.Unhealthy {
			if giveUp.IsZero() {
				giveUp = time.Now().Add(3 * lastPatience)
			}
			patience = min(lastPatience, time.Until(giveUp))
		}
		l := p.newLink(client, s, stream)
		if problem = l.open(ctx, &hello, patience); problem == nil {
			return l
		}
		if errors.Is(problem, errClient) {
			return nil
		}
	}
}

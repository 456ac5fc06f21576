package etcdmember

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/etcd/tunnel"
)

// ErrOtherCluster means that an address answers for another etcd cluster.
var ErrOtherCluster = errors.New("it belongs to another etcd cluster")

// Conn is the channel to one address.
type Conn struct {
	*grpc.ClientConn
	endpoint Endpoint
	cluster  *Cluster
	used     atomic.Int64
	// calls counts those that are open, and pinned those of them that must stay however slow the member is.
	calls, pinned atomic.Int64
	// member is the ID that answered last.
	member atomic.Uint64
	// verified is whether the present connection is known to lead to our cluster.
	verified atomic.Bool

	mu      sync.Mutex
	socket  net.Conn
	dialErr error
}

func (c *Cluster) newConn(e Endpoint) (*Conn, error) {
	conn := &Conn{endpoint: e, cluster: c}
	var err error
	conn.ClientConn, err = grpc.NewClient("passthrough:///etcd",
		// dial does the TLS handshake, so that its errors keep their types.
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(conn.dial),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 2 * time.Second},
			MinConnectTimeout: 5 * time.Second,
		}),
	)
	return conn, err
}

func (c *Conn) dial(ctx context.Context, _ string) (net.Conn, error) {
	c.verified.Store(false)
	var socket net.Conn
	var err error
	// A tunnel ends on the pod's own loopback.
	name := "localhost"
	if e := c.endpoint; e.Name != "" {
		socket, err = tunnel.Dial(ctx, c.cluster.config.Kubernetes, e.Namespace, e.Name, e.Port)
	} else {
		name = address.HostOf(e.HostPort)
		socket, err = (&net.Dialer{}).DialContext(ctx, "tcp", e.HostPort)
	}
	conn := socket
	if err == nil && !c.cluster.plaintext {
		if conn, err = c.secure(ctx, socket, name); err != nil {
			socket.Close()
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.socket, c.dialErr = socket, err
	return conn, err
}

func (c *Conn) secure(ctx context.Context, socket net.Conn, name string) (net.Conn, error) {
	config, err := c.cluster.config.TLS(name)
	if err != nil {
		return nil, err
	}
	config = config.Clone()
	config.ServerName, config.NextProtos = cmp.Or(config.ServerName, name), []string{"h2"}
	conn := tls.Client(socket, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		return nil, fmt.Errorf("TLS handshake with etcd as %q: %w", config.ServerName, err)
	}
	return conn, nil
}

// Hold keeps the channel open for a call, until the returned function is called.
func (c *Conn) Hold(pinned bool) (release func()) {
	var pin int64
	if pinned {
		pin = 1
	}
	c.calls.Add(1)
	c.pinned.Add(pin)
	return sync.OnceFunc(func() {
		c.used.Store(time.Now().UnixNano())
		c.pinned.Add(-pin)
		c.calls.Add(-1)
	})
}

// Redial is Status on a connection of its own, which may take another tunnel. If only that works, it closes the
// present one, and the next call dials again. It spares a pinned call: a member answers no ping while it defragments.
func (c *Conn) Redial(ctx context.Context, grace time.Duration) (*pb.StatusResponse, error) {
	other, err := c.cluster.newConn(c.endpoint)
	if err != nil {
		return nil, err
	}
	defer other.Close()
	resp, err := other.Status(ctx)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	_, err = c.Status(ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil && c.socket != nil && c.pinned.Load() == 0 {
		c.socket.Close()
	}
	return resp, nil
}

// Status asks the member about itself, and checks that it is one of ours.
func (c *Conn) Status(ctx context.Context) (*pb.StatusResponse, error) {
	resp, err := pb.NewMaintenanceClient(c.ClientConn).Status(ctx, &pb.StatusRequest{})
	if err != nil {
		return nil, c.explain(ctx, err)
	}
	c.member.Store(resp.GetHeader().GetMemberId())
	if id := c.cluster.id.Load(); id != 0 {
		if resp.GetHeader().GetClusterId() != id {
			return nil, fmt.Errorf("%s: %w", c.endpoint, ErrOtherCluster)
		}
		c.verified.Store(true)
	}
	return resp, nil
}

// Connect returns nil once a connection to a member of our cluster is open.
func (c *Conn) Connect(ctx context.Context) error {
	if c.verified.Load() && c.GetState() == connectivity.Ready {
		return nil
	}
	_, err := c.Status(ctx)
	return err
}

// explain replaces gRPC's wording of a failure to connect with the cause.
func (c *Conn) explain(ctx context.Context, err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.dialErr != nil:
		err = c.dialErr
	case ctx.Err() != nil:
		err = fmt.Errorf("no answer in time; check the address, and that nothing drops its packets: %w", ctx.Err())
	case status.Code(err) == codes.Unavailable && !c.verified.Load() && !c.cluster.plaintext:
		// Under TLS 1.3, a server's refusal of our certificate comes after the handshake.
		err = fmt.Errorf("etcd closed the connection; check that it accepts the client certificate: %s", status.Convert(err).Message())
	default:
		err = errors.New(status.Convert(err).Message())
	}
	return fmt.Errorf("%s: %w", c.endpoint, err)
}

// Unfit returns why a member with this status must not be used, or "".
func Unfit(s *pb.StatusResponse) string {
	switch {
	case s.IsLearner:
		return "it is a learner"
	case s.Leader == 0:
		return "it has no leader"
	}
	return ""
}

// Package simnet is a TCP network in memory, for tests on synctest's clock. It
// has round-trip time, jitter, limited bandwidth, and loss with Linux's
// retransmission delays. A seed decides every draw.
package simnet

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Site is a place, with its link to the middle of the network. A path between
// two sites crosses both links, and one within a site crosses none.
type Site struct {
	RTT time.Duration
	// Jitter is the most that is added to one packet's way, at random.
	Jitter time.Duration
	// Loss is the share of packets lost, in each direction.
	Loss float64
	// Bandwidth is in bytes a second, for each connection. Zero means no limit.
	Bandwidth int
}

// switchRTT is part of every path, so that no answer takes no time.
const switchRTT = 100 * time.Microsecond

func between(a, b *Site) Site {
	if a == b {
		return Site{RTT: switchRTT}
	}
	path := Site{RTT: switchRTT + a.RTT + b.RTT, Jitter: a.Jitter + b.Jitter, Loss: 1 - (1-a.Loss)*(1-b.Loss), Bandwidth: min(a.Bandwidth, b.Bandwidth)}
	if path.Bandwidth == 0 {
		path.Bandwidth = max(a.Bandwidth, b.Bandwidth)
	}
	return path
}

// Network is safe for concurrent use.
type Network struct {
	seed     uint64
	dials    atomic.Uint64
	spared   atomic.Bool
	lastPort atomic.Uint32
	// listeners holds a *listener for each address. No port is used twice.
	listeners sync.Map
}

// New returns a network with no hosts.
func New(seed uint64) *Network { return &Network{seed: seed} }

// Spare ends the loss of packets by chance.
func (n *Network) Spare() { n.spared.Store(true) }

// Host is a machine on the network.
type Host struct {
	network *Network
	ip      netip.Addr
	site    *Site
	// paused and isolated are when those faults end, in Unix nanoseconds.
	paused, isolated atomic.Int64
	// generation counts the calls of Forget.
	generation atomic.Int64
}

// Host adds a machine.
func (n *Network) Host(ip string, site *Site) *Host {
	return &Host{network: n, ip: netip.MustParseAddr(ip), site: site}
}

// Pause keeps the host's programs from sending and receiving for a time, as
// SIGSTOP or a CPU limit does. Its kernel still accepts connections, and its timers still fire.
func (h *Host) Pause(d time.Duration) { h.paused.Store(time.Now().Add(d).UnixNano()) }

// AwaitResume returns once the host is not paused. A modelled program calls it before work that a pause would hold up.
func (h *Host) AwaitResume() { time.Sleep(time.Until(h.afterPause(time.Now()))) }

// Isolate drops all packets to and from the host for a time.
func (h *Host) Isolate(d time.Duration) { h.isolated.Store(time.Now().Add(d).UnixNano()) }

// Forget silently kills the connections that the host has made, as a NAT that restarts does.
func (h *Host) Forget() { h.generation.Add(1) }

// afterPause returns the first moment from t at which the host's programs run.
func (h *Host) afterPause(t time.Time) time.Time {
	if resume := time.Unix(0, h.paused.Load()); resume.After(t) {
		return resume
	}
	return t
}

func (h *Host) newAddr() *net.TCPAddr {
	return &net.TCPAddr{IP: h.ip.AsSlice(), Port: 1024 + int(h.network.lastPort.Add(1))}
}

type listener struct {
	host    *Host
	address *net.TCPAddr
	backlog chan net.Conn
	closed  chan struct{}
	once    sync.Once
}

// Listen opens a new port.
func (h *Host) Listen() net.Listener {
	l := &listener{host: h, address: h.newAddr(), backlog: make(chan net.Conn, 4096), closed: make(chan struct{})}
	h.network.listeners.Store(l.address.String(), l)
	return l
}

func (l *listener) Addr() net.Addr { return l.address }

func (l *listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.backlog:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.once.Do(func() {
		l.host.network.listeners.Delete(l.address.String())
		close(l.closed)
		for len(l.backlog) > 0 {
			select {
			case conn := <-l.backlog:
				conn.Close()
			default:
			}
		}
	})
	return nil
}

const (
	// firstSYNTimeout doubles for each SYN that is lost.
	firstSYNTimeout = time.Second
	// dialTimeout is client-go's.
	dialTimeout = 30 * time.Second
)

// Dial connects, and fails with the errors that net.Dialer gives.
func (h *Host) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	fail := func(err error) (net.Conn, error) { return nil, &net.OpError{Op: "dial", Net: network, Err: err} }
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	found, _ := h.network.listeners.Load(address)
	l, listening := found.(*listener)
	peer := h
	if listening {
		peer = l.host
	}
	draw := h.network.dials.Add(1)
	out, in := newPipe(h, peer, rand.NewPCG(h.network.seed, 2*draw)), newPipe(peer, h, rand.NewPCG(h.network.seed, 2*draw+1))
	at := h.afterPause(time.Now())
	for wait := firstSYNTimeout; wait < dialTimeout*2 && (out.blocked(at) || out.loses() || in.loses()); wait *= 2 {
		at = at.Add(wait)
	}
	select {
	case <-time.After(time.Until(at) + out.delay() + in.delay()):
	case <-ctx.Done():
		return fail(ctx.Err())
	}
	if _, still := h.network.listeners.Load(address); !listening || !still {
		return fail(syscall.ECONNREFUSED)
	}
	born, local := h.generation.Load(), h.newAddr()
	forgotten := func() bool { return h.generation.Load() != born }
	l.backlog <- &conn{in: out, out: in, local: l.address, remote: local, forgotten: forgotten}
	return &conn{in: in, out: out, local: local, remote: l.address, forgotten: forgotten}, nil
}

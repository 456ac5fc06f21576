package proxy

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"
)

// leastStay is how long even the briefest connection to a server counts against the limits. Each one that ends keeps one of this
// machine's 28,000 ports to its server for a minute, so without a bound on their rate they could take all.
const leastStay = 5 * time.Second

// Limits bound the connections that a port has open, or is opening. Zero means no bound.
type Limits struct {
	// Total is lowered, if need be, to leave half of the process's files to other ports.
	Total int
	// PerSource is for each IP address.
	PerSource int
}

// limiter counts one port's connections.
type limiter struct {
	Limits
	mu       sync.Mutex
	total    int
	bySource map[netip.Addr]int
}

func newLimiter(limits Limits) *limiter {
	const filesPerLink = 2
	limits.Total = int(min(uint64(limits.Total), maxFiles()/2/filesPerLink)) //nolint:gosec // It only gets smaller.
	return &limiter{Limits: limits, bySource: map[netip.Addr]int{}}
}

// admit counts a connection until release is called, or says why it must be refused.
// One for which no server was dialled gives up its place at once. A probe would otherwise hold places of its own, and never find the port full.
func (l *limiter) admit(client net.Conn) (release func(dialled bool), err error) {
	if tcp, is := client.(*net.TCPConn); is {
		raw, _ := tcp.SyscallConn() // It is open.
		if err := affordable(raw); err != nil {
			return nil, err
		}
	}
	if l.Limits == (Limits{}) {
		return func(bool) {}, nil
	}
	var source netip.Addr
	if tcp, is := client.RemoteAddr().(*net.TCPAddr); is {
		source = tcp.AddrPort().Addr().Unmap()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.PerSource > 0 && l.bySource[source] >= l.PerSource:
		return nil, fmt.Errorf("%s is at the limit of %d connections to %s from one address", source, l.PerSource, client.LocalAddr())
	case l.Total > 0 && l.total >= l.Total:
		return nil, fmt.Errorf("%s is at its limit of %d connections", client.LocalAddr(), l.Total)
	}
	l.total++
	l.bySource[source]++
	earliest := time.Now().Add(leastStay)
	return func(dialled bool) {
		if dialled {
			time.AfterFunc(time.Until(earliest), func() { l.release(source) })
		} else {
			l.release(source)
		}
	}, nil
}

func (l *limiter) release(source netip.Addr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.total--
	l.bySource[source]--
	if l.bySource[source] == 0 {
		delete(l.bySource, source)
	}
}

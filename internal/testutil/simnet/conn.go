package simnet

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	maxSegment = 1400
	// minRTO is what Linux adds to the round trip before it sends a segment again.
	minRTO = 200 * time.Millisecond
)

// segment is a packet on its way. One with no data is the end of the stream.
type segment struct {
	data []byte
	// losses is how many transmissions in a row are lost, from the one at sent on.
	sent       time.Time
	losses     int
	rto, delay time.Duration
}

// timeOut sends the segment again when its timer fires, which then doubles.
func (s *segment) timeOut() { s.sent, s.rto, s.losses = s.sent.Add(s.rto), 2*s.rto, s.losses-1 }

func (s segment) arrival() time.Time {
	for s.losses > 0 {
		s.timeOut()
	}
	return s.sent.Add(s.delay)
}

// overtaken sends a lost segment again as soon as a later one is acknowledged (RFC 8985).
func (s *segment) overtaken(laterSent, acknowledged time.Time) {
	for s.losses > 0 && !s.sent.Add(s.rto).After(acknowledged) {
		s.timeOut()
	}
	if s.losses > 0 && !s.sent.After(laterSent) {
		s.sent, s.losses = acknowledged, s.losses-1
	}
}

// pipe is one direction of a connection. A write never blocks, since synctest's
// clock would stop for whoever waits on the writer's mutex.
type pipe struct {
	from, to *Host
	path     Site
	changed  chan struct{}

	mu       sync.Mutex
	random   *rand.Rand
	segments []segment
	// free is when the link has sent all that it was given.
	free, deadline time.Time
	// ended and abandoned mean that the writer and the reader have closed it.
	ended, abandoned bool
}

func newPipe(from, to *Host, source rand.Source) *pipe {
	return &pipe{from: from, to: to, path: between(from.site, to.site), random: rand.New(source), changed: make(chan struct{}, 1)} //nolint:gosec // Seeded on purpose.
}

func (p *pipe) delay() time.Duration {
	return p.path.RTT/2 + time.Duration(p.random.Int64N(int64(p.path.Jitter)+1))
}

func (p *pipe) loses() bool {
	return p.random.Float64() < p.path.Loss && !p.from.network.spared.Load()
}

func (p *pipe) blocked(at time.Time) bool {
	return at.UnixNano() < max(p.from.isolated.Load(), p.to.isolated.Load())
}

// change runs f under the lock, and wakes the reader.
func (p *pipe) change(f func()) {
	p.mu.Lock()
	f()
	p.mu.Unlock()
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

func (p *pipe) sendLocked(data []byte) {
	s := segment{data: data, sent: p.from.afterPause(time.Now()), rto: minRTO + p.path.RTT, delay: p.delay()}
	if p.path.Bandwidth > 0 {
		if p.free.After(s.sent) {
			s.sent = p.free
		}
		s.sent = s.sent.Add(time.Duration(len(data)) * time.Second / time.Duration(p.path.Bandwidth))
		p.free = s.sent
	}
	for try := s; p.blocked(try.sent) || p.loses(); try.timeOut() {
		s.losses++
	}
	if s.losses == 0 && (p.path.Loss > 0 || p.from.isolated.Load()+p.to.isolated.Load() > 0) {
		for i := range p.segments {
			p.segments[i].overtaken(s.sent, s.sent.Add(2*s.delay))
		}
	}
	p.segments = append(p.segments, s)
}

// discardUnsentLocked cuts the stream at the first segment that has yet to be sent, or sent again.
func (p *pipe) discardUnsentLocked() {
	now := time.Now()
	first := slices.IndexFunc(p.segments, func(s segment) bool { return s.arrival().Add(-s.delay).After(now) })
	if first >= 0 {
		// The end of the stream is among those discarded, if it was written.
		p.segments, p.ended = p.segments[:first], false
	}
}

// take returns what has arrived in order, or else how long to wait. That is zero for a wait without end.
func (p *pipe) take(into []byte) (n int, wait time.Duration, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	switch {
	case p.abandoned:
		return 0, 0, &net.OpError{Op: "read", Net: "tcp", Err: net.ErrClosed}
	case !p.deadline.IsZero() && !p.deadline.After(now):
		return 0, 0, &net.OpError{Op: "read", Net: "tcp", Err: os.ErrDeadlineExceeded}
	}
	for len(p.segments) > 0 && n < len(into) {
		s := &p.segments[0]
		wait = max(p.to.afterPause(s.arrival()).Sub(now), 0)
		if wait > 0 || s.data == nil && n > 0 {
			break
		} else if s.data == nil {
			return 0, 0, io.EOF
		}
		copied := copy(into[n:], s.data)
		n, s.data = n+copied, s.data[copied:]
		if len(s.data) == 0 {
			p.segments = p.segments[1:]
		}
	}
	if left := p.deadline.Sub(now); left > 0 && (wait == 0 || left < wait) {
		wait = left
	}
	return n, wait, nil
}

// conn is one end of a connection. It fails with the errors of TCP, which a balancer tells apart.
type conn struct {
	in, out       *pipe
	local, remote net.Addr
	forgotten     func() bool
	aborts        atomic.Bool
}

func (c *conn) Read(into []byte) (int, error) {
	for {
		n, wait, err := c.in.take(into)
		if n > 0 || err != nil || len(into) == 0 {
			return n, err
		}
		var due <-chan time.Time
		if wait > 0 {
			due = time.After(wait)
		}
		select {
		case <-due:
		case <-c.in.changed:
		}
	}
}

func (c *conn) Write(data []byte) (n int, err error) {
	c.out.change(func() {
		switch {
		case c.out.ended:
			err = &net.OpError{Op: "write", Net: "tcp", Err: net.ErrClosed}
		case c.forgotten():
			n = len(data)
		case c.out.abandoned:
			err = &net.OpError{Op: "write", Net: "tcp", Err: syscall.EPIPE}
		default:
			for piece := range slices.Chunk(bytes.Clone(data), maxSegment) {
				c.out.sendLocked(piece)
			}
			n = len(data)
		}
	})
	return n, err
}

// CloseWrite ends one direction, as a *net.TCPConn's does.
func (c *conn) CloseWrite() error {
	c.out.change(func() {
		if !c.out.ended && !c.forgotten() {
			c.out.sendLocked(nil)
		}
		c.out.ended = true
	})
	return nil
}

// SetLinger with zero makes Close abort the connection, as a *net.TCPConn's does.
func (c *conn) SetLinger(seconds int) error {
	c.aborts.Store(seconds == 0)
	return nil
}

// Close goes on sending what was written, unless it aborts.
func (c *conn) Close() error {
	if c.aborts.Load() {
		c.out.change(c.out.discardUnsentLocked)
	}
	c.in.change(func() { c.in.abandoned = true })
	return c.CloseWrite()
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.in.change(func() { c.in.deadline = t })
	return nil
}

func (c *conn) SetDeadline(t time.Time) error  { return c.SetReadDeadline(t) }
func (*conn) SetWriteDeadline(time.Time) error { return nil }
func (c *conn) LocalAddr() net.Addr            { return c.local }
func (c *conn) RemoteAddr() net.Addr           { return c.remote }

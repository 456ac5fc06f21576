package cluster

import (
	"bytes"
	"context"
	"net"
	"regexp"
	"sync"
	"sync/atomic"
	"time"
)

// Link is a TCP forwarder that can delay or hold what passes. It needs no root.
type Link struct {
	Address string
	delay   atomic.Int64
	cut     atomic.Bool
	// cutSender, if set, cuts only the connections of one etcd member.
	cutSender atomic.Pointer[string]
}

// sender finds which etcd member made a connection. All of them dial from the same address.
var sender = regexp.MustCompile(`X-Server-From: (\w+)`)

func (l *Link) holds(from *string) bool {
	cut := l.cutSender.Load()
	return l.cut.Load() || cut != nil && from != nil && *cut == *from
}

// NewLink forwards from one address to another until the test ends.
func NewLink(t T, from, to string) *Link {
	ctx, cancel := context.WithCancel(context.Background())
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", from)
	Must(t, err)
	l := &Link{Address: listener.Addr().String()}
	var running sync.WaitGroup
	t.Cleanup(func() {
		cancel()
		listener.Close()
		running.Wait()
	})
	running.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := (&net.Dialer{}).DialContext(ctx, "tcp", to)
			if err != nil {
				near.Close()
				continue
			}
			ctx, end := context.WithCancel(ctx)
			context.AfterFunc(ctx, func() { near.Close(); far.Close() })
			var member atomic.Pointer[string]
			running.Go(func() { defer end(); l.pump(ctx, far, near, &atomic.Int64{}, &member) })
			running.Go(func() { defer end(); l.pump(ctx, near, far, &l.delay, &member) })
		}
	})
	return l
}

// Delay holds each answer back for a time, until the returned function is called.
func (l *Link) Delay(d time.Duration) (heal func()) {
	l.delay.Store(int64(d))
	return func() { l.delay.Store(0) }
}

// Cut holds everything, as a partition does, until the returned function is called.
func (l *Link) Cut() (heal func()) {
	l.cut.Store(true)
	return func() { l.cut.Store(false) }
}

func (l *Link) pump(ctx context.Context, to, from net.Conn, delay *atomic.Int64, member *atomic.Pointer[string]) {
	type chunk struct {
		data []byte
		due  time.Time
	}
	chunks := make(chan chunk, 2048)
	go func() {
		defer close(chunks)
		buffer := make([]byte, 32<<10)
		for {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			select {
			case chunks <- chunk{append([]byte(nil), buffer[:n]...), time.Now().Add(time.Duration(delay.Load()))}:
			case <-ctx.Done():
			}
		}
	}()
	for c := range chunks {
		time.Sleep(time.Until(c.due))
		if bytes.HasPrefix(c.data, []byte("GET /raft")) || bytes.HasPrefix(c.data, []byte("POST /raft")) {
			if match := sender.FindSubmatch(c.data); match != nil {
				member.Store(new(string(match[1])))
			}
		}
		for l.holds(member.Load()) && ctx.Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		if _, err := to.Write(c.data); err != nil {
			return
		}
	}
}

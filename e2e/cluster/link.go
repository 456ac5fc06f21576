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
	// cutResource, if set, cuts only the connections that an apiserver uses for one resource.
	cutResource atomic.Pointer[string]
}

// purpose is what a connection has shown of itself.
type purpose struct{ member, resource atomic.Pointer[string] }

// sender finds which etcd member made a connection. All of them dial from the same address.
var sender = regexp.MustCompile(`X-Server-From: (\w+)`)

// storageKey finds the resource in a request to etcd. An apiserver has a connection for each.
var storageKey = regexp.MustCompile(`/registry/([a-z0-9.-]+)`)

func (p *purpose) learn(data []byte) {
	if bytes.HasPrefix(data, []byte("GET /raft")) || bytes.HasPrefix(data, []byte("POST /raft")) {
		if match := sender.FindSubmatch(data); match != nil {
			p.member.Store(new(string(match[1])))
		}
	}
	if p.resource.Load() == nil {
		if match := storageKey.FindSubmatch(data); match != nil {
			p.resource.Store(new(string(match[1])))
		}
	}
}

func (l *Link) holds(p *purpose) bool {
	same := func(a, b *string) bool { return a != nil && b != nil && *a == *b }
	return l.cut.Load() || same(l.cutSender.Load(), p.member.Load()) || same(l.cutResource.Load(), p.resource.Load())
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
			var p purpose
			running.Go(func() { defer end(); l.pump(ctx, far, near, &atomic.Int64{}, &p) })
			running.Go(func() { defer end(); l.pump(ctx, near, far, &l.delay, &p) })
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

// CutResource is Cut for the connections of one resource, as etcd's keys name it. New ones are held too.
func (l *Link) CutResource(resource string) (heal func()) {
	l.cutResource.Store(&resource)
	return func() { l.cutResource.Store(nil) }
}

func (l *Link) pump(ctx context.Context, to, from net.Conn, delay *atomic.Int64, p *purpose) {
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
		p.learn(c.data)
		for l.holds(p) && ctx.Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		if _, err := to.Write(c.data); err != nil {
			return
		}
	}
}

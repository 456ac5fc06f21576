package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/testutil/simnet"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// linked is one connection through a proxy, whose two ends the test plays.
type linked struct {
	client, server net.Conn
	// publish changes what is said of the connection's server. The other is healthy.
	publish func(balancer.Health, uint32)
	// upstream is the proxy's end of server.
	upstream *lingering
}

// lingering notes whether it was first closed with a linger of zero.
type lingering struct {
	halfCloser
	closed, aborted atomic.Bool
}

func (c *lingering) SetLinger(seconds int) error {
	if !c.closed.Load() {
		c.aborted.Store(seconds == 0)
	}
	return nil
}

func (c *lingering) Close() error {
	c.closed.Store(true)
	return c.halfCloser.Close()
}

func simulateLink(t *testing.T, p *Proxy, test func(*testing.T, linked)) {
	synctest.Test(t, func(t *testing.T) {
		network := simnet.New(1)
		node, servers := network.Host("127.0.0.1", nil), network.Host("192.0.2.1", nil)
		upstream := &lingering{}
		p.Pool = pool.New(pool.Config{})
		p.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := node.Dial(ctx, network, address)
			if err != nil || ctx.Value(forClient{}) == nil {
				return conn, err
			}
			upstream.halfCloser = conn.(halfCloser)
			return upstream, nil
		}
		defer p.Pool.Close()
		listener, accepted := node.Listen(), make(chan net.Conn, 1)
		var members []snapshot.Member
		for range 2 {
			l := servers.Listen()
			defer l.Close()
			members = append(members, testxds.Member(l.Addr().String()))
			go answerHellos(l, accepted)
		}
		p.Pool.Update(snapshot.Snapshot{Members: members[:1]})
		go p.Serve(t.Context(), Port{Listener: listener})
		t.Cleanup(func() { time.Sleep(2 * time.Hour) })
		client, err := node.Dial(t.Context(), "tcp", listener.Addr().String())
		if err != nil || !echoes(client) {
			t.Fatal("no connection:", err)
		}
		test(t, linked{client, <-accepted, func(health balancer.Health, weight uint32) {
			own, other := withHealth(members[0], health), members[1]
			own.Weight, other.Weight = weight, 1<<20
			p.Pool.Update(snapshot.Snapshot{Members: []snapshot.Member{own, other}})
		}, upstream})
	})
}

// answerHellos hands over the connections that say hello, and closes those of pings.
func answerHellos(l net.Listener, accepted chan<- net.Conn) {
	for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
		first := make([]byte, len(hello))
		_, _ = io.ReadFull(conn, first)
		if string(first) != hello {
			conn.Close()
			continue
		}
		_, _ = conn.Write(first)
		accepted <- conn
	}
}

// beat is something that one end sends again and again.
type beat struct {
	fromServer   bool
	bytes        int
	first, every time.Duration
}

// lifetime plays the beats, and returns how long the connection lasts, up to the limit.
func (l linked) lifetime(limit time.Duration, beats ...beat) time.Duration {
	start := time.Now()
	for _, b := range beats {
		conn := map[bool]net.Conn{false: l.client, true: l.server}[b.fromServer]
		for at := b.first; at < limit; at += b.every {
			defer time.AfterFunc(at, func() { _, _ = conn.Write(make([]byte, b.bytes)) }).Stop()
		}
	}
	go func() { _, _ = io.Copy(io.Discard, l.server) }()
	_ = l.client.SetReadDeadline(start.Add(limit))
	_, _ = io.Copy(io.Discard, l.client)
	return time.Since(start)
}

func TestWhenAConnectionIsClosed(t *testing.T) {
	const second, limit, latest = time.Second, 5 * time.Minute, leaveSpread + lullTimeout + time.Second
	var (
		// Each write waits 3 s for its answer, and the next comes a second later.
		writes, answers = beat{false, 300, 0, 4 * second}, beat{true, 300, 3 * second, 4 * second}
		events          = beat{true, 300, second / 4, second / 2}
		// These follow each write, and each answer.
		serverControl, clientControl = beat{true, maxControl, second / 100, 4 * second}, beat{false, maxControl, 3*second + second/100, 4 * second}
	)
	for name, test := range map[string]struct {
		health    balancer.Health
		rebalance time.Duration
		beats     []beat
		from, to  time.Duration
		// betweenWrites requires it to close after an answer, and before the next write.
		betweenWrites bool
	}{
		"weights leave an idle one":           {health: balancer.Healthy, from: limit, to: limit},
		"weights leave a busy one":            {health: balancer.Healthy, beats: []beat{writes, answers}, from: limit, to: limit},
		"rebalancing moves an idle one":       {health: balancer.Healthy, rebalance: time.Minute, to: time.Minute + second},
		"rebalancing spares writes":           {health: balancer.Healthy, rebalance: time.Minute, beats: []beat{writes, answers}, to: time.Minute + lullTimeout, betweenWrites: true},
		"a drain moves an idle one":           {health: balancer.Draining, to: leaveSpread + second},
		"a drain moves a watch":               {health: balancer.Draining, beats: []beat{events, clientControl}, to: leaveSpread + second},
		"a drain spares writes":               {health: balancer.Draining, beats: []beat{writes, answers}, to: latest, betweenWrites: true},
		"a drain spares writes among events":  {health: balancer.Draining, beats: []beat{writes, answers, events, serverControl, clientControl}, to: latest, betweenWrites: true},
		"a control frame is no answer":        {health: balancer.Draining, beats: []beat{{false, 300, 0, limit}, serverControl}, from: lullTimeout, to: latest},
		"a drain waits for a slow answer":     {health: balancer.Draining, beats: []beat{{false, 300, 0, limit}, {true, 300, 30 * second, limit}}, from: 30*second + lull, to: 31 * second},
		"a drain ends one that never pauses":  {health: balancer.Draining, beats: []beat{{true, 300, 0, lull / 2}}, from: lullTimeout, to: latest},
		"a failure does not wait for answers": {health: balancer.Unhealthy, beats: []beat{writes, answers}, from: lull, to: lull + lull/2},
	} {
		t.Run(name, func(t *testing.T) {
			// The delay before the wait is random.
			for range 20 {
				simulateLink(t, &Proxy{Rebalance: test.rebalance}, func(t *testing.T, l linked) {
					// The writes are under way by the time of the change.
					const change = time.Second / 50
					time.AfterFunc(change, func() { l.publish(test.health, 1) })
					got := l.lifetime(limit, test.beats...)
					// The client learns of the close a moment later, and may just have begun its next write.
					inWrite := (got-time.Millisecond)%writes.every < answers.first
					if got < test.from || got > test.to || test.betweenWrites && inWrite {
						t.Errorf("it was closed after %v", got)
					}
				})
			}
		})
	}
}

func TestOnlyAnOrdinaryCloseLingers(t *testing.T) {
	for name, test := range map[string]struct {
		end     func(linked)
		aborted bool
	}{
		"the server fails": {func(l linked) { l.publish(balancer.Unhealthy, 1) }, true},
		"the client gives up, and then the server fails": {func(l linked) {
			l.client.Close()
			time.Sleep(time.Second)
			l.publish(balancer.Unhealthy, 1)
		}, true},
		"the client closes first": {func(l linked) {
			l.client.Close()
			time.Sleep(time.Second)
			l.server.Close()
		}, false},
		"the server closes first": {func(l linked) {
			l.server.Close()
			time.Sleep(time.Second)
			l.client.Close()
		}, false},
	} {
		simulateLink(t, &Proxy{}, func(t *testing.T, l linked) {
			test.end(l)
			time.Sleep(time.Second)
			if !l.upstream.closed.Load() || l.upstream.aborted.Load() != test.aborted {
				t.Errorf("%s: closed is %t, and aborted is %t", name, l.upstream.closed.Load(), l.upstream.aborted.Load())
			}
		})
	}
}

func TestAClientsResetIsPassedOn(t *testing.T) {
	listener, accepted := listen(t), make(chan net.Conn, 1)
	go answerHellos(listener, accepted)
	client, _ := start(t, testxds.Member(listener.Addr().String())).greet()
	server := <-accepted
	defer server.Close()
	reset(client)
	_, err := server.Read(make([]byte, 1))
	if !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the server got %v", err)
	}
}

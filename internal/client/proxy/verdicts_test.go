package proxy

import (
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/testutil/simnet"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// simulate runs a proxy on a simulated clock. Its two servers echo what they get, and are published with the given health.
func simulate(t *testing.T, health balancer.Health, test func(t *testing.T, servers *simnet.Host, publish func(balancer.Health), conn net.Conn)) {
	synctest.Test(t, func(t *testing.T) {
		network := simnet.New(1)
		node, servers := network.Host("127.0.0.1", nil), network.Host("192.0.2.1", nil)
		p, listener := &Proxy{Pool: pool.New(pool.Config{}), Dial: node.Dial}, node.Listen()
		defer p.Pool.Close()
		var members []snapshot.Member
		for range 2 {
			l := servers.Listen()
			defer l.Close()
			members = append(members, testxds.Member(l.Addr().String()))
			go func() {
				for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
					go func() { _, _ = io.Copy(conn, conn) }()
				}
			}()
		}
		publish := func(h balancer.Health) {
			p.Pool.Update(snapshot.Snapshot{Members: []snapshot.Member{withHealth(members[0], h), withHealth(members[1], h)}})
		}
		publish(health)
		go p.Serve(t.Context(), Port{Listener: listener})
		t.Cleanup(func() { time.Sleep(2 * time.Hour) })
		conn, err := node.Dial(t.Context(), "tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		test(t, servers, publish, conn)
	})
}

func withHealth(m snapshot.Member, h balancer.Health) snapshot.Member {
	m.Health = h
	return m
}

func echoes(conn net.Conn) bool {
	_, _ = io.WriteString(conn, hello)
	_, err := io.ReadFull(conn, make([]byte, len(hello)))
	return err == nil
}

func TestWithNothingBetterAVerdictClosesNothing(t *testing.T) {
	simulate(t, balancer.Healthy, func(t *testing.T, _ *simnet.Host, publish func(balancer.Health), conn net.Conn) {
		before := echoes(conn)
		publish(balancer.Unhealthy)
		time.Sleep(time.Hour)
		if !before || !echoes(conn) {
			t.Error("the connection was closed")
		}
	})
}

func TestAConnectionWaitsAsLongAsClientGoWouldAndNoLonger(t *testing.T) {
	for pause, want := range map[time.Duration]bool{500 * time.Millisecond: true, 9 * time.Second: true, time.Hour: false} {
		simulate(t, balancer.Unhealthy, func(t *testing.T, servers *simnet.Host, _ func(balancer.Health), conn net.Conn) {
			servers.Pause(pause)
			start := time.Now()
			if got := echoes(conn); got != want || time.Since(start) > 15*time.Second {
				t.Errorf("servers that look bad and pause for %v: answered is %t after %v", pause, got, time.Since(start))
			}
		})
	}
}

func TestAClientThatSaysNothingReachesNoServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node := simnet.New(1).Host("127.0.0.1", nil)
		p, listener := &Proxy{Pool: pool.New(pool.Config{})}, node.Listen()
		defer p.Pool.Close()
		p.Dial = func(_ context.Context, _, address string) (net.Conn, error) {
			t.Errorf("%s was dialled", address)
			return nil, net.ErrClosed
		}
		p.Pool.Update(snapshot.Snapshot{Members: []snapshot.Member{testxds.Member("192.0.2.1:6443")}})
		go p.Serve(t.Context(), Port{Listener: listener})
		conn, err := node.Dial(t.Context(), "tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		conn.Close()
		time.Sleep(time.Minute)
	})
}

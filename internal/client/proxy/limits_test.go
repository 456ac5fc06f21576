package proxy

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/testutil/simnet"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/pkg/snapshot"
)

func TestAPortAtItsLimitResetsAtOnceAndCrowdsOutNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		defer time.Sleep(time.Minute)
		network := simnet.New(1)
		node, a, b := network.Host("10.0.0.1", nil), network.Host("10.0.0.2", nil), network.Host("10.0.0.3", nil)
		server, kubelets, pods := node.Listen(), node.Listen(), node.Listen()
		defer server.Close()
		go func() {
			for conn, err := server.Accept(); err == nil; conn, err = server.Accept() {
				go func() {
					defer conn.Close()
					_, _ = io.Copy(conn, conn)
				}()
			}
		}()
		p := &Proxy{Pool: pool.New(pool.Config{SkipRoutinePings: true}), Dial: node.Dial}
		defer p.Pool.Close()
		p.Pool.Update(snapshot.Snapshot{Members: []snapshot.Member{testxds.Member(server.Addr().String())}})
		ctx, stop := context.WithCancel(t.Context())
		var serving sync.WaitGroup
		defer serving.Wait()
		defer stop()
		serving.Go(func() {
			p.Serve(ctx, Port{Listener: kubelets}, Port{Listener: pods, Limits: Limits{Total: 3, PerSource: 2}})
		})

		dial := func(from *simnet.Host, to net.Listener) net.Conn {
			conn, err := from.Dial(ctx, "tcp", to.Addr().String())
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { conn.Close() })
			return conn
		}
		expect := func(what string, from *simnet.Host, to net.Listener, served bool) net.Conn {
			t.Helper()
			conn, start := dial(from, to), time.Now()
			_, _ = io.WriteString(conn, hello)
			if _, err := io.ReadFull(conn, make([]byte, len(hello))); (err == nil) != served || time.Since(start) > 100*time.Millisecond {
				t.Errorf("%s: got %v after %v", what, err, time.Since(start))
			}
			return conn
		}
		for range 3 {
			// Probes, which take no place once they have hung up.
			dial(a, pods).Close()
			time.Sleep(100 * time.Millisecond)
		}
		first := expect("a pod's first", a, pods, true)
		dial(a, pods)
		expect("its third, beside one that says nothing", a, pods, false)
		expect("another pod's first", b, pods, true)
		expect("the fourth in all", b, pods, false)
		expect("the other port's", a, kubelets, true)
		first.Close()
		time.Sleep(time.Second)
		expect("one straight after the first has ended", a, pods, false)
		time.Sleep(leastStay)
		expect("one in place of the first", a, pods, true)
		time.Sleep(handshakeTimeout)
		expect("one in place of the silent one", a, pods, true)
		if got := p.counters.refused.Load(); got != 3 {
			t.Errorf("%d refusals were counted, of 3", got)
		}
	})
}

func TestALimitLeavesHalfOfTheFilesToOtherPorts(t *testing.T) {
	if got := newLimiter(Limits{Total: 1 << 30}).Total; got == 0 || 2*uint64(got) > maxFiles()/2 {
		t.Errorf("%d connections are allowed with %d files", got, maxFiles())
	}
}

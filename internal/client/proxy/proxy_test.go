package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	"go.uber.org/goleak"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// hello is one handshake message, split over two records.
const hello = "\x16\x03\x01\x00\x03\x01\x00\x00" + "\x16\x03\x01\x00\x03\x02hi"

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener
}

// backend answers a hello with its name, and sends back all that follows once the client has finished.
func backend(t *testing.T, name string, health balancer.Health) snapshot.Member {
	listener := listen(t)
	go func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				time.Sleep(time.Millisecond)
				continue
			}
			go func() {
				defer conn.Close()
				_, _ = io.ReadFull(conn, make([]byte, len(hello)))
				_, _ = io.WriteString(conn, name)
				rest, _ := io.ReadAll(conn)
				_, _ = conn.Write(rest)
			}()
		}
	}()
	m := testxds.Member(listener.Addr().String())
	m.Health = health
	return m
}

type rig struct {
	*Proxy
	t          *testing.T
	address    string
	complaints chan string
}

func start(t *testing.T, members ...snapshot.Member) *rig {
	listener := listen(t)
	r := &rig{t: t, address: listener.Addr().String(), complaints: make(chan string, 100), Proxy: &Proxy{Pool: pool.New(pool.Config{})}}
	r.Log = funcr.New(func(_, line string) { r.complaints <- line }, funcr.Options{})
	r.Pool.Update(snapshot.Snapshot{Members: members})
	ctx, cancel := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	serving.Go(func() { r.Serve(ctx, Port{Listener: listener}) })
	t.Cleanup(func() { cancel(); serving.Wait(); r.Pool.Close() })
	return r
}

// greet returns a connection, and the name of who answered or "".
func (r *rig) greet() (*net.TCPConn, string) {
	conn, err := net.Dial("tcp", r.address)
	if err != nil {
		return nil, ""
	}
	r.t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	_, _ = io.WriteString(conn, hello)
	name := make([]byte, 1)
	n, err := conn.Read(name)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		r.t.Fatal("the connection was left hanging")
	}
	return conn.(*net.TCPConn), string(name[:n])
}

func (r *rig) expectEcho(conn *net.TCPConn) {
	r.t.Helper()
	sent := strings.Repeat("0123456789", 1_000_000)
	_, _ = io.WriteString(conn, sent)
	_ = conn.CloseWrite()
	if got, err := io.ReadAll(conn); string(got) != sent {
		r.t.Errorf("after a half-close, got %d bytes back, %v", len(got), err)
	}
}

func TestPassesAHungServerAndPassesHalfClosesOn(t *testing.T) {
	r := start(t, testxds.Member(listen(t).Addr().String()), backend(t, "b", balancer.Draining))
	conn, name := r.greet()
	if name != "b" {
		t.Fatalf("%q answered", name)
	}
	r.expectEcho(conn)
}

func TestAConnectionIsAStreamAndNoRequest(t *testing.T) {
	r := start(t, backend(t, "a", balancer.Healthy))
	r.greet()
	if s := r.Pool.Status()[0]; s.Streams != 1 || s.Issued != 0 {
		t.Errorf("got %+v", s)
	}
}

func TestAPushClosesConnections(t *testing.T) {
	a, b := backend(t, "a", balancer.Healthy), backend(t, "b", balancer.Draining)
	r := start(t, a, b)
	conn, _ := r.greet()
	a.Health = balancer.Unhealthy
	r.Pool.Update(snapshot.Snapshot{Members: []snapshot.Member{a, b}})
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("got %v", err)
	}
}

func TestRefusesWithNoServer(t *testing.T) {
	for _, members := range [][]snapshot.Member{nil, {testxds.Member("127.0.0.1:1")}} {
		if _, name := start(t, members...).greet(); name != "" {
			t.Errorf("%q answered", name)
		}
	}
}

func TestOutOfFilesItResetsNewConnectionsAndKeepsTheOpenOnes(t *testing.T) {
	r := start(t, backend(t, "a", balancer.Healthy))
	open, _ := r.greet()
	var limit syscall.Rlimit
	err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)
	if err = errors.Join(err, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: limit.Max})); err != nil {
		t.Fatal(err)
	}
	restore := func() { _ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit) }
	defer restore()
	for range 200 {
		// greet fails the test if a connection hangs.
		if conn, name := r.greet(); name == "" && conn != nil {
			conn.Close()
		}
	}
	if complaint := <-r.complaints; !strings.Contains(complaint, "raise the limit of 128") || r.counters.refused.Load() < 150 {
		t.Errorf("it refused %d, and logged %s", r.counters.refused.Load(), complaint)
	}
	r.expectEcho(open)
	restore()
	if _, name := r.greet(); name != "a" {
		t.Errorf("%q answered afterwards", name)
	}
}

func FuzzReadHello(f *testing.F) {
	f.Add([]byte(hello + "more"))
	f.Fuzz(func(t *testing.T, data []byte) {
		near, far := net.Pipe()
		defer near.Close()
		go func() { _, _ = far.Write(data); far.Close() }()
		if got, err := readHello(near); err == nil && !strings.HasPrefix(string(data), string(got)) {
			t.Errorf("%q was read as %q", data, got)
		}
	})
}

func TestAPushClosesAConnectionThatIsStuckInAnUpload(t *testing.T) {
	listener := listen(t)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.WriteString(conn, "a")
			context.AfterFunc(t.Context(), func() { conn.Close() })
		}
	}()
	stuck, other := testxds.Member(listener.Addr().String()), backend(t, "b", balancer.Draining)
	r := start(t, stuck, other)
	conn, _ := r.greet()
	_ = conn.SetWriteDeadline(time.Now().Add(300 * time.Millisecond))
	if _, err := conn.Write(make([]byte, 64<<20)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the upload did not stall: %v", err)
	}
	stuck.Health = balancer.Unhealthy
	r.Pool.Update(snapshot.Snapshot{Members: []snapshot.Member{stuck, other}})
	if _, err := conn.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

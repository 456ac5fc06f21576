package clientlb_test

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
)

func TestRequestsShareAHandshakeThatIsUnderWay(t *testing.T) {
	simulate(t, func(t *testing.T) {
		var hellos atomic.Int64
		busy := make(chan struct{})
		server := newServer(reply(http.StatusOK, "ok"), "127.0.0.1")
		server.TLS.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			hellos.Add(1)
			<-busy
			return nil, nil
		}
		server.StartTLS()
		defer server.Close()
		defer server.CloseClientConnections()
		gone := newFake(t, "127.0.0.1")
		gone.kill()
		get := open(t, configFor(gone.URL), clientlb.Options{Servers: []string{server.URL}}).get

		var requests sync.WaitGroup
		for n := range 10 {
			requests.Go(func() {
				if err := get(t.Context()); err != nil {
					t.Errorf("request %d: %v", n, err)
				}
			})
			eventually(t, "the handshake has begun", func() bool { return hellos.Load() > 0 })
		}
		impatient, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		if get(impatient) == nil {
			t.Error("a request outlived its deadline")
		}
		begun := hellos.Load()
		close(busy)
		if requests.Wait(); begun != 1 {
			t.Errorf("%d handshakes were under way", begun)
		}
	})
}

// droppedConn stops sending once its generation is past, as if a NAT had forgotten it.
type droppedConn struct {
	net.Conn
	born int64
	now  *atomic.Int64
}

func (c droppedConn) Write(p []byte) (int, error) {
	if c.born != c.now.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func TestAClientRecoversWhenAllItsConnectionsDie(t *testing.T) {
	simulate(t, func(t *testing.T) {
		var generation atomic.Int64
		options := clientlb.Options{Affinity: clientlb.AffinityNone}
		var fakes []*fake
		for range 3 {
			f := newFake(t, "127.0.0.1")
			fakes, options.Servers = append(fakes, f), append(options.Servers, f.URL)
		}
		config := wrapConns(configFor(fakes[0].URL), func(conn net.Conn) net.Conn { return droppedConn{conn, generation.Load(), &generation} })
		get := open(t, config, options).get
		for range 100 {
			if err := get(t.Context()); err != nil {
				t.Fatal(err)
			}
		}
		generation.Add(1)
		// This is the limit in docs/guarantees.md. client-go alone would take 45 s.
		ctx, cancel := context.WithTimeout(t.Context(), 13*time.Second)
		defer cancel()
		if err := get(ctx); err != nil {
			t.Error(err)
		}
	})
}

// closingConn counts how often the client hangs up.
type closingConn struct {
	net.Conn
	closed *atomic.Int64
}

func (c closingConn) Close() error {
	c.closed.Add(1)
	return c.Conn.Close()
}

func TestNewConnectionsToBusyServersAreKept(t *testing.T) {
	simulate(t, func(t *testing.T) {
		var closed, givenUp atomic.Int64
		var options clientlb.Options
		var fakes []*fake
		for range 3 {
			f := newFake(t, "127.0.0.1")
			fakes, options.Servers = append(fakes, f), append(options.Servers, f.URL)
		}
		// The config's own server shares no handshake, so net/http may close a spare connection to it.
		gone := newFake(t, "127.0.0.1")
		gone.kill()
		config := wrapConns(configFor(gone.URL), func(conn net.Conn) net.Conn { return closingConn{conn, &closed} })
		r := open(t, config, options)
		if err := r.get(t.Context()); err != nil {
			t.Fatal(err)
		}
		for _, f := range fakes {
			f.set(hang)
			f.setReady(func(_ http.ResponseWriter, req *http.Request) {
				<-req.Context().Done()
				givenUp.Add(1)
			})
		}
		before := closed.Load()
		ctx, cancel := context.WithCancel(t.Context())
		var reading sync.WaitGroup
		defer reading.Wait()
		defer cancel()
		reading.Go(func() { _ = r.get(ctx) })
		eventually(t, "the ping and its witnesses have run out", func() bool { return givenUp.Load() >= 3 })
		if n := closed.Load() - before; n != 0 {
			t.Errorf("%d connections were closed", n)
		}
	})
}

func wrapConns(config *rest.Config, wrap func(net.Conn) net.Conn) *rest.Config {
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return wrap(conn), nil
	}
	return config
}

func (r *rig) get(ctx context.Context) error {
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, r.host+podPath, nil)
	resp, err := r.client.Do(req)
	if err == nil {
		resp.Body.Close()
	}
	return err
}

package clientlb_test

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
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
		requests.Wait()
		if begun != 1 {
			t.Errorf("%d handshakes were under way", begun)
		}
	})
}

// droppedConn stops sending once it is dead, as if a NAT had forgotten it.
type droppedConn struct {
	net.Conn
	dead func() bool
}

func (c droppedConn) Write(p []byte) (int, error) {
	if c.dead() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

// forgettable returns a config, and what kills the connections that it has made so far.
func forgettable(config *rest.Config) (_ *rest.Config, forget func()) {
	var generation atomic.Int64
	return wrapConns(config, func(conn net.Conn) net.Conn {
		born := generation.Load()
		return droppedConn{conn, func() bool { return born != generation.Load() }}
	}), func() { generation.Add(1) }
}

func TestAClientRecoversWhenAllItsConnectionsDie(t *testing.T) {
	simulate(t, func(t *testing.T) {
		options := clientlb.Options{Affinity: clientlb.AffinityNone}
		var fakes []*fake
		for range 3 {
			f := newFake(t, "127.0.0.1")
			fakes, options.Servers = append(fakes, f), append(options.Servers, f.URL)
		}
		config, forget := forgettable(configFor(fakes[0].URL))
		get := open(t, config, options).get
		for range 100 {
			if err := get(t.Context()); err != nil {
				t.Fatal(err)
			}
		}
		forget()
		// This is the limit in docs/guarantees.md. client-go alone would take 45 s.
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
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

func TestNoConnectionIsClosedWhileAllServersAreBusy(t *testing.T) {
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
		eventually(t, "a ping of each has run out", func() bool { return givenUp.Load() >= 3 })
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

// Two clients of one balancer may have a connection each.
func TestTrafficOnOneConnectionDoesNotHideTheDeathOfAnother(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.every(100*time.Millisecond, func() { _ = r.get(t.Context()) })
		config, forget := forgettable(r.lb.Config())
		watcher := &rig{t: t, host: r.host}
		watcher.client, _ = rest.HTTPClientFor(config)
		watcher.client.Timeout = 15 * time.Second
		r.a.set(func(w http.ResponseWriter, req *http.Request) {
			if !req.URL.Query().Has("watch") {
				return
			}
			from(then(event("ADDED", "6"), func(w http.ResponseWriter, req *http.Request) {
				time.Sleep(time.Second)
				forget()
				hang(w, req)
			}), reply(200, event("ADDED", "7")))(w, req)
		})
		watcher.expect(podsPath+"?watch=true&resourceVersion=5", event("ADDED", "6")+event("ADDED", "7"))
		if lines := r.logged("Failing over"); len(lines) > 0 {
			t.Errorf("the server was blamed: %q", lines)
		}
	})
}

func TestAQuietWatchLeavesAConnectionThatPingsNoLongerTake(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.client.Timeout = 20 * time.Second
		r.a.set(from(then(event("ADDED", "6"), hang), reply(200, event("ADDED", "7"))))
		// Go's server sends a GOAWAY for this header, as an apiserver does under --goaway-chance.
		r.a.setReady(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Connection", "close")
			r.a.setReady(reply(200, "ok"))
		})
		r.expect(podsPath+"?watch=true&resourceVersion=5", event("ADDED", "6")+event("ADDED", "7"))
		expectSeen(t, r.b)
	})
}

func TestRequestsShareAConnectionFromItsFirstPacket(t *testing.T) {
	simulate(t, func(t *testing.T) {
		var dials atomic.Int64
		f, config := newFake(t, "127.0.0.1"), configFor("https://127.0.0.1:1")
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			dials.Add(1)
			time.Sleep(30 * time.Millisecond)
			return dial(ctx, network, address)
		}
		r := open(t, config, clientlb.Options{Servers: []string{f.URL}})
		var reads sync.WaitGroup
		for range 20 {
			reads.Go(func() { r.expect(podPath, object("1")) })
		}
		reads.Wait()
		if dials.Load() != 1 {
			t.Errorf("%d dials", dials.Load())
		}
	})
}

func TestALostSYNIsNotHeldAgainstAServer(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		config := r.lb.Config()
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if address == r.a.address() {
				time.Sleep(1100 * time.Millisecond)
			}
			return dial(ctx, network, address)
		}
		r.client, _ = rest.HTTPClientFor(config)
		if _, err := r.do(http.MethodPost, podsPath, nil); err != nil {
			t.Error(err)
		}
		time.Sleep(time.Second)
		if len(r.logged("unreachable")) > 0 || slices.ContainsFunc(r.lb.Status().Servers, func(s clientlb.ServerStatus) bool { return s.Health == clientlb.Dead }) {
			t.Errorf("got %+v", r.lb.Status())
		}
	})
}

// every calls f in the background until the test ends.
func (r *rig) every(period time.Duration, f func()) {
	go wait.Until(f, period, r.t.Context().Done())
}

// A machine that has lost power is silent, until a router says that it cannot be reached.
func TestAWriteEndsWhenItsServerIsSilentAndTakesNoNewConnection(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.expect(podPath, object("1"))
		r.a.set(hang)
		r.a.setReady(hang)
		r.refuse.Store(new(r.a.address()))
		r.client.Timeout = 10 * time.Second
		if _, err := r.do(http.MethodPost, podsPath, nil); !clientlb.IsOutcomeUnknown(err) {
			t.Errorf("got %v", err)
		}
	})
}

// In a long stall of all, the balancer has retired the connections on which plain client-go would wait.
func TestAReadOutlastsHandshakesThatTimeOutEverywhere(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r, stalledUntil := newRig(t, clientlb.Options{}), time.Now().Add(20*time.Second)
		config := r.lb.Config()
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if time.Now().Before(stalledUntil) {
				unanswered, _ := net.Pipe()
				return unanswered, nil
			}
			return dial(ctx, network, address)
		}
		r.client, _ = rest.HTTPClientFor(config)
		r.expect(podPath, object("1"))
	})
}

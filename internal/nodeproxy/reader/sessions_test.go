package reader

import (
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

func TestAForgottenCallersConnectionIsClosedAfterARotation(t *testing.T) {
	simulate(t, trust.SharedName, describe, func(r *rig) {
		c := r.client(alice)
		c.expect(http.MethodGet, "200 home")
		must(0, os.WriteFile(r.caFile, slices.Concat(ca.Cert, testpki.NewCA("next").Cert), 0o600))
		time.Sleep(2 * time.Second)
		_, connection, _ := strings.Cut(c.expect(http.MethodGet, "200 home"), "from ")
		time.Sleep(time.Second)
		if _, closed := r.closed.Load(connection); closed {
			r.t.Fatal("it was closed while its caller was remembered")
		}
		for i := range maxIdle {
			r.sessions.release(r.sessions.acquire(caller{major: 2, minor: uint(i)}))
		}
		time.Sleep(time.Second)
		if _, closed := r.closed.Load(connection); !closed {
			r.t.Error("it is still open")
		}
	})
}

func TestCountsAddUpOverCallersAndOutliveThem(t *testing.T) {
	simulate(t, trust.SharedName, func(server string, w http.ResponseWriter, req *http.Request) {
		if server == "home" {
			<-req.Context().Done()
		}
		describe(server, w, req)
	}, func(r *rig) {
		r.client(alice).expect(http.MethodGet, "200 other")
		for i := range maxIdle + 1 {
			r.sessions.release(r.sessions.acquire(caller{major: 2, minor: uint(i)}))
		}
		r.client(bob).expect(http.MethodGet, "200 other")
		if got := r.config.Counters.Hedges.Load(); got != 2 {
			r.t.Errorf("%d hedges were counted, of 2", got)
		}
	})
}

// It runs on the real clock, since the simulated one stops while a goroutine waits for a mutex.
func TestANewCallersReadOfTheCAHoldsUpNoKnownCaller(t *testing.T) {
	var slow atomic.Bool
	reading, finish := make(chan struct{}), make(chan struct{})
	credentials := trust.Follow(func() rest.TLSClientConfig {
		if slow.Swap(false) {
			close(reading)
			<-finish
		}
		return rest.TLSClientConfig{CAData: ca.Cert}
	})
	p := pool.New(pool.Config{})
	defer p.Close()
	all := newSessions(Config{Pool: p, TLS: ca.Config(nil), Credentials: credentials}, nil)
	known, newcomer := caller{major: 1}, caller{major: 2}
	all.acquire(known).forwarder()

	var running sync.WaitGroup
	defer running.Wait()
	defer close(finish)
	slow.Store(true)
	running.Go(func() { all.acquire(newcomer).forwarder() })
	<-reading
	served := make(chan struct{})
	running.Go(func() {
		all.release(all.acquire(known))
		close(served)
	})
	select {
	case <-served:
	case <-time.After(10 * time.Second):
		t.Error("the known caller waits for the file")
	}
}

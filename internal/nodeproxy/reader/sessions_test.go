package reader

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/http/httptest"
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

func (r *rig) bearer(token string) *client { return r.client(nil, "Authorization", "Bearer "+token) }

func (r *rig) remembered() int {
	r.sessions.mu.Lock()
	defer r.sessions.mu.Unlock()
	return len(r.sessions.byCaller)
}

// stream is describe, but a log never ends.
func stream(server string, w http.ResponseWriter, req *http.Request) {
	describe(server, w, req)
	if strings.HasSuffix(req.URL.Path, "/log") {
		w.(http.Flusher).Flush()
		<-req.Context().Done()
	}
}

func TestPastTheLimitOnlyANewTokenIsRefused(t *testing.T) {
	simulate(t, trust.SharedName, stream, func(r *rig) {
		r.sessions.config.MaxCallers = 2
		held := r.client(alice).expect("GET", "200 home")
		log := must(r.bearer("busy").open("GET", podPath+"/log")) //nolint:bodyclose // The next line does.
		defer log.Body.Close()
		r.bearer("idle").expect("GET", "200 home")

		refusal := must(r.bearer("new").open("GET", podPath)) //nolint:bodyclose // The next line does.
		refusal.Body.Close()
		if refusal.StatusCode != http.StatusTooManyRequests || refusal.Header.Get("Retry-After") == "" {
			r.t.Errorf("got %s with %v", refusal.Status, refusal.Header)
		}
		r.bearer("new").expect("POST", "raise --max-callers")
		r.bearer("expired").expect("GET", "401 ")
		for _, c := range []*client{r.bearer("idle"), r.client(bob), r.client(bob, "Authorization", "Bearer new"), r.client(nil)} {
			c.expect("GET", "200 home")
		}

		time.Sleep(keepFor)
		r.bearer("new").expect("GET", "200 home")
		r.bearer("idle").expect("GET", "429 ")
		r.bearer("busy").expect("GET", "200 home")
		// On the same connection, so it has kept its session.
		r.client(alice).expect("GET", held)
	})
}

func TestWrongTokensTakeNoPlaceAndFewConnections(t *testing.T) {
	simulate(t, trust.SharedName, describe, func(r *rig) {
		r.sessions.config.MaxCallers = 1
		shared := r.client(nil)
		shared.expect("GET", "200 home")
		var flood sync.WaitGroup
		for worker := range 50 {
			flood.Go(func() {
				for i := range 10 {
					c := r.bearer(fmt.Sprint("expired-", worker, "-", i))
					c.Transport = shared.Transport
					c.expect("POST", `"reason":"Unauthorized"`)
				}
			})
		}
		r.bearer("good").expect("GET", "200 home")
		flood.Wait()
		// net/http may dial for a request that then gets another's connection.
		if opened := r.opened.Load(); opened > 6*maxChecks || r.remembered() != 2 {
			r.t.Errorf("500 tokens opened %d connections, and %d callers are remembered", opened, r.remembered())
		}
	})
}

func TestWhatIsNoTokenMakesNoSession(t *testing.T) {
	simulate(t, trust.SharedName, describe, func(r *rig) {
		for i, header := range []string{"", "Basic a", "Basic b", "Bearer", "Bearer  a"} {
			r.client(nil, "Authorization", header, "User-Agent", fmt.Sprint("kube-scheduler/v1.", i)).expect("GET", "200 home certificate=none token="+header)
		}
		for _, header := range []string{"Bearer a", "bearer a", "BEARER a b"} {
			r.client(nil, "Authorization", header).expect("GET", "200 home")
		}
		if got := r.remembered(); got != 2 {
			r.t.Errorf("%d callers are remembered, want the anonymous one and a token", got)
		}
	})
}

func TestATokenThatRunsOutStopsCostingConnectionsAndGivesUpItsPlace(t *testing.T) {
	simulate(t, trust.SharedName, describe, func(r *rig) {
		r.sessions.config.MaxCallers = 1
		c := r.bearer("a")
		c.expect("GET", "200 home")
		r.expired.Store("Bearer a", true)
		c.expect("GET", "401 ")
		c.expect("GET", "401 ")
		before := r.opened.Load()
		for range 20 {
			c.expect("GET", "401 ")
		}
		if more := r.opened.Load() - before; more > 0 {
			r.t.Errorf("it opened %d more connections", more)
		}
		r.expired.Clear()
		c.expect("GET", "200 home")
		r.expired.Store("Bearer a", true)
		c.expect("GET", "401 ")
		r.bearer("b").expect("GET", "200 home")
	})
}

func TestATokenThatCannotBeCheckedGoesOn(t *testing.T) {
	simulate(t, trust.SharedName, func(server string, w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/version" {
			<-req.Context().Done()
		}
		describe(server, w, req)
	}, func(r *rig) {
		r.bearer("a").expect("GET", "200 ")
	})
}

func TestAnExpiredIdentitysSessionIsForgotten(t *testing.T) {
	simulate(t, trust.SharedName, describe, func(r *rig) {
		old := &tls.Certificate{Leaf: &x509.Certificate{NotAfter: time.Now().Add(time.Hour)}}
		r.sessions.release(must(r.sessions.admit(caller{certificate: old}, unchecked)))
		r.client(alice).expect("GET", "200 home")
		time.Sleep(time.Hour)
		r.client(bob).expect("GET", "200 home")
		if got := r.remembered(); got != 2 {
			r.t.Errorf("%d callers are remembered, want the two whose certificates are good", got)
		}
	})
}

func TestAForgottenCallersConnectionIsClosedAfterARotation(t *testing.T) {
	simulate(t, trust.SharedName, describe, func(r *rig) {
		r.sessions.config.MaxCallers = 1
		c := r.bearer("a")
		c.expect(http.MethodGet, "200 home")
		must(0, os.WriteFile(r.caFile, slices.Concat(ca.Cert, testpki.NewCA("next").Cert), 0o600))
		time.Sleep(2 * time.Second)
		_, connection, _ := strings.Cut(c.expect(http.MethodGet, "200 home"), "from ")
		time.Sleep(time.Second)
		if _, closed := r.closed.Load(connection); closed {
			r.t.Fatal("it was closed while its caller was remembered")
		}
		time.Sleep(keepFor)
		r.bearer("b").expect(http.MethodGet, "200 home")
		time.Sleep(time.Second)
		if _, closed := r.closed.Load(connection); !closed {
			r.t.Error("it is still open")
		}
	})
}

func TestCountsAddUpOverCallersAndOutliveThem(t *testing.T) {
	simulate(t, trust.SharedName, func(server string, w http.ResponseWriter, req *http.Request) {
		if server == "home" && req.URL.Path == podPath {
			<-req.Context().Done()
		}
		describe(server, w, req)
	}, func(r *rig) {
		r.sessions.config.MaxCallers = 1
		r.bearer("a").expect(http.MethodGet, "200 other")
		time.Sleep(keepFor)
		r.bearer("b").expect(http.MethodGet, "200 other")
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
	req := httptest.NewRequest(http.MethodGet, podPath, nil)
	must(all.acquire(req, known)).forwarder()

	var running sync.WaitGroup
	defer running.Wait()
	defer close(finish)
	slow.Store(true)
	running.Go(func() { must(all.acquire(req, newcomer)).forwarder() })
	<-reading
	served := make(chan struct{})
	running.Go(func() {
		all.release(must(all.acquire(req, known)))
		close(served)
	})
	select {
	case <-served:
	case <-time.After(10 * time.Second):
		t.Error("the known caller waits for the file")
	}
}

package reader

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
)

func TestEachCallerGoesOnWithWhatItBroughtAndSharesNoConnection(t *testing.T) {
	simulate(t, trust.SharedName, describe, func(r *rig) {
		callers := map[string]*client{
			"certificate=alice token= ":         r.client(alice),
			"certificate=bob token= ":           r.client(bob, "X-Remote-User", "alice"),
			"certificate=alice token=Bearer a ": r.client(alice, "Authorization", "Bearer a"),
			"certificate=none token=Bearer a ":  r.client(nil, "Authorization", "Bearer a"),
			"certificate=none token=Bearer b ":  r.client(nil, "Authorization", "Bearer b"),
			"certificate=none token= ":          r.client(nil, "X-Remote-User", "alice"),
		}
		users := map[string]string{}
		for _, method := range []string{"GET", "POST", "GET"} {
			for want, c := range callers {
				_, connection, _ := strings.Cut(c.expect(method, want), "from")
				users[connection] = want
			}
		}
		// A certificate is one caller, with a token or without.
		if len(users) != len(callers)-1 {
			t.Errorf("want one connection for each caller, got %q", users)
		}
	})
}

func TestACertificateThatIsNotProvedAndHeldReachesNoServer(t *testing.T) {
	simulate(t, trust.SharedName, describe, func(r *rig) {
		r.client(ca.Issue("alice")).expect("GET", "--identity")
		r.client(ca.Issue("carol"), "Authorization", "Bearer a").expect("GET", `CN=carol`)
		keyless := r.client(bob)
		keyless.TLSClientConfig.Certificates[0].Certificate = ca.Config(alice).Certificates[0].Certificate
		if resp, err := keyless.open("GET", podPath); err == nil {
			resp.Body.Close()
			t.Errorf("a certificate without its key got %s", resp.Status)
		}
		if n := r.requests.Load(); n != 0 {
			t.Errorf("the servers got %d requests", n)
		}
	})
}

func TestCredentialsGoOnlyToAnApiserver(t *testing.T) {
	simulate(t, "a-kubelet", describe, func(r *rig) {
		r.client(nil, "Authorization", "Bearer a").expect("POST", "failed to verify certificate")
		if n := r.requests.Load(); n != 0 {
			t.Errorf("the servers got %d requests", n)
		}
	})
}

func TestOneCallers429sOr401sMoveItAndNoOther(t *testing.T) {
	// A 401 is put to the other server at once, and a write's 429 is not.
	for status, atFirst := range map[int]string{http.StatusTooManyRequests: "429 home", http.StatusUnauthorized: "200 other"} {
		simulate(t, trust.SharedName, func(server string, w http.ResponseWriter, r *http.Request) {
			if server == "home" && r.Header.Get("Authorization") == "Bearer unlucky" {
				w.WriteHeader(status)
			}
			describe(server, w, r)
		}, func(r *rig) {
			unlucky, home := r.client(nil, "Authorization", "Bearer unlucky"), r.config.Pool.Home()
			for range 3 {
				unlucky.expect("POST", atFirst)
			}
			unlucky.expect("POST", "200 other")
			r.client(nil, "Authorization", "Bearer a").expect("POST", "200 home")
			if home.Health() != balancer.Healthy {
				t.Errorf("after %d the pool holds the server to be %s", status, home.Health())
			}
			time.Sleep(time.Minute)
			unlucky.expect("POST", atFirst)
		})
	}
}

// pester sends requests with an expired token until the test ends. Most of the time, it is the latest caller.
func (r *rig) pester() {
	neighbour := r.client(nil, "Authorization", "Bearer expired")
	go wait.Until(func() {
		if resp, err := neighbour.open("GET", podPath); err == nil {
			resp.Body.Close()
		}
	}, 20*time.Millisecond, r.t.Context().Done())
}

func TestANeighboursExpiredTokenDoesNotEndAWriteWhileEtcdStallsForAll(t *testing.T) {
	simulate(t, trust.SharedName, func(server string, w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			time.Sleep(15 * time.Second)
		}
		describe(server, w, r)
	}, func(r *rig) {
		kubelet := r.client(alice)
		kubelet.expect("GET", "200 home")
		r.withoutEtcd.Store("home", true)
		r.withoutEtcd.Store("other", true)
		r.pester()
		kubelet.expect("POST", "200 home")
	})
}

func TestANeighboursExpiredTokenDoesNotKeepCallersOnAServerWithoutEtcd(t *testing.T) {
	var lost atomic.Bool
	simulate(t, trust.SharedName, func(server string, w http.ResponseWriter, r *http.Request) {
		if server == "home" && lost.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
		describe(server, w, r)
	}, func(r *rig) {
		kubelet := r.client(alice)
		kubelet.path = "/api/v1/namespaces/n/events"
		kubelet.expect("POST", "200 home")
		lost.Store(true)
		r.withoutEtcd.Store("home", true)
		r.pester()
		for second := range 60 {
			if second < 10 {
				kubelet.expect("POST", "")
			} else {
				kubelet.expect("POST", "200 other")
			}
			time.Sleep(time.Second)
		}
	})
}

func TestAResponseThatIsNotReadHoldsUpNobodyAndIsNotStored(t *testing.T) {
	const size = 32 << 20
	var written atomic.Int64
	simulate(t, trust.SharedName, func(server string, w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/api/v1/pods" {
			describe(server, w, r)
			return
		}
		// Without a length, ReverseProxy would wait on a mutex to flush, which stops the simulated clock.
		w.Header().Set("Content-Length", fmt.Sprint(size))
		for chunk := make([]byte, 32<<10); written.Load() < size; written.Add(int64(len(chunk))) {
			_, _ = w.Write(chunk)
		}
	}, func(r *rig) {
		deaf := r.client(nil, "Authorization", "Bearer a")
		deaf.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10}
		resp, err := deaf.open("GET", "/api/v1/pods")
		if err != nil {
			r.t.Fatal(err)
		}
		defer resp.Body.Close()
		time.Sleep(time.Minute)
		r.client(nil, "Authorization", "Bearer a").expect("GET", "200 home")
		r.client(alice).expect("GET", "200 home")
		if n := written.Load(); n > 2*maxUnread {
			t.Errorf("the proxy took %d bytes that its caller had not", n)
		}
		if n := must(io.Copy(io.Discard, resp.Body)); n < size {
			t.Errorf("only %d bytes came in the end", n)
		}
	})
}

func TestANamedProgramIsKeptFromOlderServers(t *testing.T) {
	simulate(t, trust.SharedName, func(server string, w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/version" {
			fmt.Fprintf(w, `{"gitVersion":%q}`, map[string]string{"home": "v1.33.4", "other": "v1.34.0"}[server])
		} else {
			describe(server, w, r)
		}
	}, func(r *rig) {
		for agent, want := range map[string]string{
			"kube-scheduler/v1.34.3 (linux/amd64) kubernetes/df11db1/leader-election": "200 other",
			"kube-scheduler/v1.33.9": "200 home",
			"kube-scheduler/v1.35.0": "older than 1.35",
			"kube-scheduler/v0.0.0":  "--never-older-for",
			"kubectl/v1.35.0":        "200 home",
		} {
			r.client(alice, "User-Agent", agent).expect("POST", want)
			r.client(nil, "User-Agent", agent, "Authorization", "Bearer a").expect("GET", want)
		}
	})
}

func TestHeadersThatAreTooLargeCostOnlyTheirOwnRequest(t *testing.T) {
	simulate(t, trust.SharedName, describe, func(r *rig) {
		for _, http2 := range []bool{true, false} {
			c := r.client(alice, "X-Large", strings.Repeat("x", 300<<10))
			c.ForceAttemptHTTP2 = http2
			c.expect("GET", "431 ")
			c.header.Set("X-Large", strings.Repeat("x", 200<<10))
			c.expect("GET", "200 home")
		}
	})
}

func TestAStopFinishesRequestsAndEndsWatchesCleanly(t *testing.T) {
	slow := func(server string, w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("watch") {
			w.Header().Set("Content-Type", "application/json")
			w.(http.Flusher).Flush()
			<-r.Context().Done()
			return
		}
		time.Sleep(2 * time.Second)
		describe(server, w, r)
	}
	simulate(t, trust.SharedName, slow, func(r *rig) {
		c := r.client(alice)
		watch, began := must(c.open(http.MethodGet, "/api/v1/pods?watch=true&resourceVersion=1")), time.Now() //nolint:bodyclose // The next line does.
		defer watch.Body.Close()
		time.AfterFunc(100*time.Millisecond, r.Close)
		written := make(chan string)
		go func() { written <- c.expect(http.MethodPost, "200 home") }()
		if _, err := io.ReadAll(watch.Body); err != nil || time.Since(began) < time.Second {
			t.Errorf("after %v, the watch ended with %v", time.Since(began), err)
		}
		<-written
	})
}

// A refusal from the process that allowed the request before is final, whoever else has connected since.
func TestAnotherCallersConnectionDoesNotBringBackARevokedRight(t *testing.T) {
	var revoked atomic.Bool
	simulate(t, trust.SharedName, func(server string, w http.ResponseWriter, r *http.Request) {
		if server == "home" && revoked.Load() && r.TLS.PeerCertificates[0].Subject.CommonName == "alice" {
			w.WriteHeader(http.StatusUnauthorized)
		}
		describe(server, w, r)
	}, func(r *rig) {
		first := r.client(alice)
		first.expect(http.MethodGet, "200 home")
		r.client(bob).expect(http.MethodGet, "200 home")
		revoked.Store(true)
		first.expect(http.MethodGet, "401 home")
	})
}

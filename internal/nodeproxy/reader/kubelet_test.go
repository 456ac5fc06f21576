package reader

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/endpoint/trust"
)

// versioned is a script in which the pool's favourite runs 1.33, and the other server 1.34.
func versioned(answer script) script {
	return func(server string, w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/version" {
			fmt.Fprintf(w, `{"gitVersion":%q}`, map[string]string{"home": "v1.33.4", "other": "v1.34.0"}[server])
		} else {
			answer(server, w, r)
		}
	}
}

// expectFor sends reads and writes for a minute, which is longer than an older server is passed over at a time.
func (c *client) expectFor(want string) {
	c.rig.t.Helper()
	for range 20 {
		c.expect("POST", want)
		c.expect("GET", want)
		time.Sleep(3 * time.Second)
	}
}

func TestAKubeletNewerThanEveryServerIsServed(t *testing.T) {
	var watches atomic.Int64
	simulate(t, trust.SharedName, versioned(func(server string, w http.ResponseWriter, r *http.Request) {
		if !r.URL.Query().Has("watch") {
			describe(server, w, r)
			return
		}
		watches.Add(1)
		w.Header().Set("Content-Type", "application/json")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}), func(r *rig) {
		kubelet := r.client(alice, "User-Agent", "kubelet/v1.35.0 (linux/amd64) kubernetes/df11db1")
		kubelet.expect("POST", "200 ")
		watch, err := kubelet.open("GET", "/api/v1/pods?watch=true&resourceVersion=5")
		if err != nil {
			r.t.Fatal(err)
		}
		defer watch.Body.Close()
		kubelet.expectFor("200 home")
		if n := watches.Load(); n != 1 {
			r.t.Errorf("its watch was opened %d times", n)
		}
		r.silent.Store("home", true)
		kubelet.expect("GET", "200 other")
		r.client(alice, "User-Agent", "kubelet/v0.0.0").expect("GET", "200 ")
	})
}

func TestAKubeletUsesAnOlderServerOnlyWhileNoNewerOneWorks(t *testing.T) {
	var failing atomic.Bool
	answer := versioned(func(server string, w http.ResponseWriter, r *http.Request) {
		if server == "other" && failing.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
		describe(server, w, r)
	})
	simulate(t, trust.SharedName, answer, func(r *rig) {
		kubelet := r.client(alice, "User-Agent", "kubelet/v1.34.3")
		kubelet.expectFor("200 other")

		r.silent.Store("other", true)
		kubelet.expect("GET", "200 home")
		kubelet.expectFor("200 home")
		// A controller has copies on other nodes, to which it loses its lease.
		scheduler := r.client(alice, "User-Agent", "kube-scheduler/v1.34.3")
		go func() { time.Sleep(time.Minute); r.silent.Delete("other") }()
		if got := scheduler.expect("GET", ""); strings.Contains(got, "200 home") {
			r.t.Errorf("the scheduler got %q", got)
		}

		time.Sleep(3 * time.Minute)
		kubelet.expectFor("200 other")

		kubelet.expect("GET", "200 other")
		failing.Store(true)
		kubelet.expect("GET", "200 home")
	})
}

func TestAKubeletListsAgainRatherThanResumeOnAnOlderServer(t *testing.T) {
	var onOlder, onNewer atomic.Int64
	simulate(t, trust.SharedName, versioned(func(server string, w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch {
		case !r.URL.Query().Has("watch"):
			fmt.Fprint(w, `{"metadata":{"resourceVersion":"9"}}`)
		case server == "home":
			onOlder.Add(1)
		case onNewer.Add(1) == 1:
			w.(http.Flusher).Flush()
			time.Sleep(5 * time.Second)
			panic(http.ErrAbortHandler)
		default:
			fmt.Fprintln(w, `{"type":"ERROR","object":{"kind":"Status","apiVersion":"v1","status":"Failure","reason":"Expired","code":410}}`)
		}
	}), func(r *rig) {
		kubelet := r.client(alice, "User-Agent", "kubelet/v1.34.3")
		kubelet.path = "/api/v1/pods?watch=true&resourceVersion=5"
		// The first watch ends cleanly, and the kubelet asks again.
		kubelet.expect("GET", "200 ")
		kubelet.expect("GET", `"code":410`)
		if n := onOlder.Load(); n > 0 {
			r.t.Errorf("the older server got %d watches", n)
		}
	})
}

package simulation

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/testutil/simnet"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

const (
	ms = time.Millisecond
	// stampEvery is how often the busy resource changes.
	stampEvery = 200 * ms
	busyPath   = "/api/v1/namespaces/n/configmaps"
	quietPath  = "/api/v1/namespaces/n/secrets"
)

var ca = testpki.NewCA("simulation")

// profile is a kind of network.
type profile struct {
	name string
	// clients is the clients' link. far, if set, is that of the first server.
	clients, far simnet.Site
	// throttled clients are paused now and then.
	throttled bool
}

var (
	rack      = profile{name: "rack", clients: simnet.Site{RTT: 100 * time.Microsecond, Jitter: 50 * time.Microsecond, Bandwidth: 1e9}}
	region    = profile{name: "region", clients: simnet.Site{RTT: 2 * ms, Jitter: ms, Bandwidth: 100e6}}
	longLink  = profile{name: "long link", clients: simnet.Site{RTT: 30 * ms, Jitter: 3 * ms, Loss: 0.002, Bandwidth: 10e6}}
	edgeLink  = profile{name: "edge link", clients: simnet.Site{RTT: 150 * ms, Jitter: 10 * ms, Loss: 0.02, Bandwidth: 1e6}}
	stretched = profile{name: "stretched", clients: region.clients, far: simnet.Site{RTT: 120 * ms, Jitter: 3 * ms, Bandwidth: 10e6}}
	throttled = profile{name: "throttled", clients: region.clients, throttled: true}
	profiles  = []profile{rack, region, longLink, edgeLink, stretched}
)

// rtt is the round trip from a client to the first server.
func (p profile) rtt() time.Duration { return p.clients.RTT + p.far.RTT }

// cluster is three apiservers. Every client prefers the first, and then the second.
type cluster struct {
	*testing.T
	profile
	network *simnet.Network
	// middle is where the near servers are.
	middle  simnet.Site
	servers []*apiserver
	born    time.Time
	counter counter
	running sync.WaitGroup
}

// simulate runs a test on a new cluster, on a clock that moves only while all of it waits.
func simulate(t *testing.T, p profile, seed int, test func(*cluster)) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{T: t, profile: p, network: simnet.New(uint64(seed)), born: time.Now()}
		// The clock stops with the last cleanup, and dials may still be under way.
		t.Cleanup(func() { time.Sleep(time.Minute) })
		for i := range 3 {
			site := &c.middle
			if i == 0 && p.far.RTT > 0 {
				site = &c.far
			}
			c.servers = append(c.servers, c.startServer(fmt.Sprint("192.0.2.", i+1), site))
		}
		t.Cleanup(c.running.Wait)
		test(c)
	})
}

// apiserver is as much of one as a balancer can tell.
type apiserver struct {
	*simnet.Host
	address string
	born    time.Time
	// stalled is when its etcd answers again, in Unix nanoseconds, and etcdTime how long an answer takes.
	stalled, etcdTime atomic.Int64
	// stuck is true once its watches get no more events.
	stuck   atomic.Bool
	checks  []*etcdCheck
	pings   atomic.Int64
	counter *counter
}

// etcdCheck is a part of /readyz. It asks etcd once a second at most, waits
// two seconds, and repeats its last result to whoever asks in between.
type etcdCheck struct {
	name   string
	limit  *rate.Limiter
	failed atomic.Bool
}

func (c *cluster) startServer(ip string, site *simnet.Site) *apiserver {
	s := &apiserver{Host: c.network.Host(ip, site), born: c.born, counter: &c.counter}
	s.etcdTime.Store(int64(2 * ms))
	for _, name := range []string{"etcd", "etcd-readiness"} {
		s.checks = append(s.checks, &etcdCheck{name: name, limit: rate.NewLimiter(1, 1)})
	}
	server := &httptest.Server{
		Listener: s.Listen(), EnableHTTP2: true, TLS: ca.Config(ca.Issue("apiserver", ip, trust.SharedName)),
		Config: &http.Server{Handler: s, IdleTimeout: 90 * time.Second, ErrorLog: log.New(io.Discard, "", 0)},
	}
	server.TLS.NextProtos = []string{"h2", "http/1.1"}
	server.StartTLS()
	s.address = server.Listener.Addr().String()
	c.Cleanup(func() { server.Config.Close() })
	return s
}

func (s *apiserver) stallEtcd(d time.Duration) { s.stalled.Store(time.Now().Add(d).UnixNano()) }

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// askEtcd reports whether etcd answered before ctx ended.
func (s *apiserver) askEtcd(ctx context.Context) bool {
	return sleep(ctx, max(time.Until(time.Unix(0, s.stalled.Load())), 0)+time.Duration(s.etcdTime.Load()))
}

func (s *apiserver) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	w.Header().Set("Content-Type", "application/json")
	switch {
	case r.URL.Path == "/readyz":
		s.readyz(w, query["exclude"])
	case r.URL.Path == counterPath:
		s.patchCounter(w, r)
	case query.Has("watch"):
		from, _ := strconv.Atoi(query.Get("resourceVersion"))
		s.watch(w, r, from)
	case query.Has("resourceVersion") || s.askEtcd(r.Context()):
		fmt.Fprintf(w, `{"metadata":{"resourceVersion":"%d"}}`, versionAt(s.born, time.Now()))
	}
}

func (s *apiserver) readyz(w http.ResponseWriter, excluded []string) {
	s.pings.Add(1)
	var failures string
	for _, check := range s.checks {
		if slices.Contains(excluded, check.name) {
			continue
		}
		if check.limit.Allow() {
			ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
			check.failed.Store(!s.askEtcd(ctx))
			cancel()
		}
		if check.failed.Load() {
			failures += "[-]" + check.name + " failed: reason withheld\n"
		}
	}
	if failures != "" {
		http.Error(w, failures, http.StatusInternalServerError)
	}
}

// versionAt returns the busy resource's version, which tells when it was made.
func versionAt(born, t time.Time) int { return 1 + int(t.Sub(born)/stampEvery) }

func madeAt(born time.Time, version int) time.Time {
	return born.Add(time.Duration(version-1) * stampEvery)
}

func (s *apiserver) watch(w http.ResponseWriter, r *http.Request, version int) {
	for http.NewResponseController(w).Flush() == nil {
		kind, step := "MODIFIED", 1
		if r.URL.Path == quietPath {
			kind, step = "BOOKMARK", int(time.Minute/stampEvery)
		}
		version += step
		if !sleep(r.Context(), time.Until(madeAt(s.born, version))) || kind != "BOOKMARK" && !s.askEtcd(r.Context()) {
			return
		}
		if s.stuck.Load() {
			<-r.Context().Done()
			return
		}
		// All that happened during a wait for etcd comes together.
		for last := versionAt(s.born, time.Now()); ; version++ {
			fmt.Fprintf(w, `{"type":%q,"object":{"metadata":{"resourceVersion":"%d"}}}`+"\n", kind, version)
			if version >= last {
				break
			}
		}
	}
}

package simulation

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/transport"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/testutil/simnet"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// client records what one program suffers.
type client struct {
	cluster *cluster
	host    *simnet.Host
	url     string
	http    *http.Client
	// pool is nil for plain client-go, and balancer for the proxy too.
	pool     *pool.Pool
	balancer *transport.Balancer

	mu sync.Mutex
	record
}

type record struct {
	// failovers counts by cause.
	failovers map[string]int
	// failed counts requests, and cut the watches that ended.
	failed, cut int
	// slowest is the longest read, and stalest the longest that an event took to arrive.
	slowest, stalest time.Duration
	// readAgain is when the first read that began after since was answered.
	since, readAgain time.Time
}

// take returns the record, and starts a new one.
func (c *client) take() record {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := c.record
	c.record = record{failovers: map[string]int{}, since: time.Now()}
	return r
}

func (c *client) note(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cluster.Context().Err() == nil {
		change()
	}
}

func (c *cluster) newClient(site *simnet.Site) *client {
	cl := &client{cluster: c, host: c.network.Host("192.0.2.100", site), url: "https://" + c.servers[0].address}
	cl.take()
	return cl
}

func (c *client) config() *rest.Config {
	return &rest.Config{Host: c.url, TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert, ServerName: trust.SharedName}, Dial: c.host.Dial}
}

func (c *client) connect(config *rest.Config) *client {
	var err error
	if c.http, err = rest.HTTPClientFor(config); err != nil {
		c.cluster.Fatal(err)
	}
	return c
}

// members lists the servers as healthy. Each is on the node, in the zone, or away from, the clients.
func (c *cluster) members() snapshot.Snapshot {
	var s snapshot.Snapshot
	for i, server := range c.servers {
		s.Members = append(s.Members, snapshot.Member{Address: server.address, Endpoint: balancer.Endpoint{Name: server.address, Node: fmt.Sprint(i), Zone: fmt.Sprint(i / 2)}})
	}
	return s
}

func (c *client) startPool() {
	c.pool = pool.New(pool.Config{
		Client: balancer.Client{Node: "0", Zone: "0"}, Affinity: balancer.AffinityLocal,
		OnFailover: func(_, cause string) { c.note(func() { c.failovers[cause]++ }) },
	})
	c.cluster.Cleanup(c.pool.Close)
	c.pool.Update(c.cluster.members())
}

// plain is client-go, on the first server.
func (c *cluster) plain() *client {
	cl := c.newClient(&c.clients)
	return cl.connect(cl.config())
}

// balanced is a client with what clientlb puts in its transport.
func (c *cluster) balanced(site *simnet.Site) *client {
	cl := c.newClient(site)
	cl.startPool()
	origin, err := trust.OriginOf(cl.config())
	if err != nil {
		c.Fatal(err)
	}
	cl.balancer = transport.New(cl.pool, origin, transport.Options{})
	return cl.connect(cl.balancer.Config(cl.config()))
}

// every calls f in the background, from a random phase, until the test ends.
func (c *client) every(period time.Duration, f func()) *client {
	c.cluster.running.Go(func() {
		for wait := rand.N(period); sleep(c.cluster.Context(), wait); wait = period {
			c.cluster.running.Go(f)
		}
	})
	return c
}

// throttle pauses the client for 80 ms in each 100, for a second in every ten, and suspends it for 10 s in every ten minutes.
func (c *client) throttle() *client {
	c.cluster.running.Go(func() {
		for n := 1; sleep(c.cluster.Context(), 9*time.Second); n++ {
			for range 10 {
				c.host.Pause(80 * ms)
				time.Sleep(100 * ms)
			}
			if n%60 == 0 {
				c.host.Pause(10 * time.Second)
				time.Sleep(10 * time.Second)
			}
		}
	})
	return c
}

func (c *client) request(method string) {
	start := time.Now()
	ctx, cancel := context.WithTimeout(c.cluster.Context(), 30*time.Second)
	defer cancel()
	req, _ := http.NewRequestWithContext(ctx, method, c.url+busyPath+"/stamp", nil)
	resp, err := c.http.Do(req)
	if err == nil {
		_, err = io.Copy(io.Discard, resp.Body)
		resp.Body.Close()
	}
	c.note(func() {
		if err != nil || resp.StatusCode != http.StatusOK {
			c.failed++
		} else if method == http.MethodGet {
			c.slowest = max(c.slowest, time.Since(start))
			if c.readAgain.IsZero() && start.After(c.since) {
				c.readAgain = time.Now()
			}
		}
	})
}

func (c *client) reads() *client { return c.every(200*ms, func() { c.request(http.MethodGet) }) }
func (c *client) writes() *client {
	return c.every(time.Second, func() { c.request(http.MethodPatch) })
}

// watches keeps a watch open, as a reflector does.
func (c *client) watches(path string) *client {
	ctx, born := c.cluster.Context(), c.cluster.born
	version := versionAt(born, time.Now())
	c.cluster.running.Go(func() {
		for ctx.Err() == nil {
			req, _ := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprint(c.url, path, "?watch=1&allowWatchBookmarks=1&resourceVersion=", version), nil)
			if resp, err := c.http.Do(req); err == nil {
				for events := bufio.NewScanner(resp.Body); events.Scan(); {
					fields := bytes.Split(events.Bytes(), []byte(`"`))
					version, _ = strconv.Atoi(string(fields[len(fields)-2]))
					c.note(func() { c.stalest = max(c.stalest, time.Since(madeAt(born, version))) })
				}
				resp.Body.Close()
			}
			c.note(func() { c.cut++ })
			sleep(ctx, 10*ms)
		}
	})
	return c
}

// kinds are the clients that go through a profile: one that reads, writes and
// watches, one that only watches a busy resource, and one that watches a quiet one.
func (c *cluster) kinds() []*client {
	return []*client{
		c.balanced(&c.clients).reads().writes().watches(busyPath),
		c.balanced(&c.clients).watches(busyPath),
		c.balanced(&c.clients).watches(quietPath),
	}
}

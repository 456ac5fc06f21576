package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
)

// standInServers are three servers that are ready, and give one answer to everything else.
type standInServers struct {
	urls []string
	// received counts their requests, pings too.
	received atomic.Int64
}

func startStandIns(b *bench, c *cluster.Cluster, answer func(http.ResponseWriter)) *standInServers {
	s := &standInServers{}
	for range 3 {
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s.received.Add(1)
			if r.URL.Path != "/readyz" {
				answer(w)
			}
		}))
		server.EnableHTTP2, server.TLS = true, c.CA.Config(c.CA.Issue("stand-in", cluster.SharedName))
		server.StartTLS()
		b.Cleanup(server.Close)
		s.urls = append(s.urls, server.URL)
	}
	return s
}

func (s *standInServers) first() string { return strings.TrimPrefix(s.urls[0], "https://") }

// balanced returns the config of a client that knows them all.
func (s *standInServers) balanced(b *bench, c *cluster.Cluster, via way) *rest.Config {
	return via(b, c, spec{servers: s.urls, first: s.first(), id: busy})
}

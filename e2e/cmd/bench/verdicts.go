package main

import (
	"context"
	"io"
	"maps"
	"net/http"
	"regexp"
	"strconv"
	"sync"
	"time"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// verdicts is what a balancer has held against the servers.
type verdicts struct {
	// Marked has when each server was first seen not to be healthy, by its address.
	Marked    map[string]time.Time
	Failovers int
}

// wronglyMarked counts the marked servers, but for the one that hung, if it was marked only afterwards.
func (v verdicts) wronglyMarked(hung string, at time.Time) (count int) {
	for address, marked := range v.Marked {
		if address != hung || marked.Before(at) {
			count++
		}
	}
	return count
}

// verdictLog collects verdicts by looking at a balancer again and again.
type verdictLog struct {
	mu   sync.Mutex
	seen verdicts
}

func (l *verdictLog) note(marked []string, failovers int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.seen.Marked == nil {
		l.seen.Marked = map[string]time.Time{}
	}
	for _, address := range marked {
		if l.seen.Marked[address].IsZero() {
			l.seen.Marked[address] = time.Now()
		}
	}
	l.seen.Failovers = failovers
}

func (l *verdictLog) read() verdicts {
	l.mu.Lock()
	defer l.mu.Unlock()
	return verdicts{maps.Clone(l.seen.Marked), l.seen.Failovers}
}

// followStatus looks at clientlb until ctx ends. Each change of its preferred server is a failover.
func (l *verdictLog) followStatus(ctx context.Context, lb *clientlb.Balancer) {
	preferred, failovers := lb.Status().Preferred, 0
	for sleepUntil(ctx, time.Now().Add(25*time.Millisecond)) {
		status := lb.Status()
		if status.Preferred != preferred {
			preferred, failovers = status.Preferred, failovers+1
		}
		var marked []string
		for _, s := range status.Servers {
			if s.Health != clientlb.Healthy {
				marked = append(marked, s.Address)
			}
		}
		l.note(marked, failovers)
	}
}

var (
	healthMetric   = regexp.MustCompile(`(?m)^apilb_client_server_healthy\{server="([^"]+)"\} (\d)`)
	failoverMetric = regexp.MustCompile(`(?m)^apilb_client_failovers_total\{[^}]*\} (\d+)`)
)

// scrape looks once at a proxy that reaches the servers by their aliases.
func (l *verdictLog) scrape(ctx context.Context, url string, aliases cluster.Aliases) error {
	text, err := get(ctx, url)
	if err != nil {
		return err
	}
	health := map[string]string{}
	for _, match := range healthMetric.FindAllStringSubmatch(string(text), -1) {
		health[match[1]] = match[2]
	}
	var marked []string
	for address, alias := range aliases.Of {
		switch health[alias] {
		case "":
			return cluster.Expect(false, "the proxy's metrics lack %s: %v", alias, health)
		case "0":
			marked = append(marked, address)
		}
	}
	var failovers int
	for _, match := range failoverMetric.FindAllStringSubmatch(string(text), -1) {
		n, _ := strconv.Atoi(match[1])
		failovers += n
	}
	l.note(marked, failovers)
	return nil
}

// xdsVerdicts reads from xds-server's history which servers it has marked since a moment.
func xdsVerdicts(t cluster.T, c *cluster.Cluster, x *cluster.XDS, since time.Time) verdicts {
	addresses := map[string]string{}
	for _, s := range c.Servers {
		addresses[s.Advertised] = s.Address
	}
	v := verdicts{Marked: map[string]time.Time{}}
	for _, change := range x.History(t) {
		bad := change.GetKind() == apilbv1.ChangeKind_CHANGE_KIND_DEGRADED || change.GetKind() == apilbv1.ChangeKind_CHANGE_KIND_UNHEALTHY
		address, at := addresses[change.GetServer()], change.GetTime().AsTime()
		if bad && at.After(since) && v.Marked[address].IsZero() {
			v.Marked[address] = at
		}
	}
	return v
}

func get(ctx context.Context, url string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Patience)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	return io.ReadAll(resp.Body)
}

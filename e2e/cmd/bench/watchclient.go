package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"runtime/pprof"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr/funcr"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
)

const (
	watchClientRole = "watch-client"
	// watchClientLife ends the client and its controls if nothing else does.
	watchClientLife = 4 * time.Minute
	// profileVariable names a folder for the client's CPU profiles.
	profileVariable = "APILB_BENCH_PROFILES"
)

// watchOrder tells the client's process what to be.
type watchOrder struct {
	// Listen is where it takes requests from the scenario.
	Listen                  string
	Host, ServerName, Token string
	CA                      []byte
	// With a Bootstrap it uses clientlb, and else it is plain client-go.
	Bootstrap, ID      string
	Namespace, Version string
	// AtOnce is how many of the Watches may await their answer.
	Watches, AtOnce int
}

// watchReport is the client's answer to each request.
type watchReport struct {
	watchCounts
	Renewals []span
	// Dials and Verdicts are clientlb's.
	Dials    int64
	Verdicts verdicts
}

// watchClient is the process of a client with many watches and a Lease.
// It opens the watches at /open, and starts its second profile at /move.
func watchClient(t cluster.T, orderPath string) {
	ctx, cancel := context.WithTimeout(t.Context(), watchClientLife)
	defer cancel()
	text, err := os.ReadFile(orderPath)
	cluster.Must(t, err)
	var order watchOrder
	cluster.Must(t, json.Unmarshal(text, &order))

	var dials atomic.Int64
	config := &rest.Config{
		Host: order.Host, BearerToken: order.Token, QPS: -1, TLSClientConfig: rest.TLSClientConfig{CAData: order.CA, ServerName: order.ServerName},
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			if strings.HasSuffix(address, ":6443") {
				dials.Add(1)
			}
			return (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext(ctx, network, address)
		},
	}
	var seen verdictLog
	if order.Bootstrap != "" {
		log := funcr.New(func(_, line string) { t.Logf("%s", line) }, funcr.Options{LogTimestamp: true})
		lb := cluster.Balance(t, config, clientlb.Options{Bootstrap: order.Bootstrap, ID: order.ID, Logger: log})
		cluster.Eventually(t, "the control plane has spoken", func() error { return cluster.Expect(lb.Status().ControlPlane.Connected, "%+v", lb.Status()) })
		config = lb.Config()
		go seen.followStatus(ctx, lb)
	}
	client := kubernetes.NewForConfigOrDie(config)
	lease := startRenewer(ctx, t, client.CoordinationV1().Leases(order.Namespace), "client")
	all := &watchers{configMaps: client.CoreV1().ConfigMaps(order.Namespace), opening: make(chan struct{}, order.AtOnce)}

	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", order.Listen)
	cluster.Must(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/open":
			profile(t, order, "open")
			for n := range order.Watches {
				go all.follow(ctx, watchedName(n), order.Version)
			}
		case "/move":
			profile(t, order, "move")
		case "/done":
			pprof.StopCPUProfile()
		}
		// The scenario fails on an answer that it cannot read.
		_ = json.NewEncoder(w).Encode(watchReport{all.read(), lease.record(), dials.Load(), seen.read()})
	})}
	defer server.Close()
	go func() { _ = server.Serve(listener) }()
	<-ctx.Done()
}

// profile ends the last CPU profile and starts the next, if they are wanted.
func profile(t cluster.T, order watchOrder, phase string) {
	dir := os.Getenv(profileVariable)
	if dir == "" || order.Bootstrap == "" {
		return
	}
	pprof.StopCPUProfile()
	cluster.Must(t, os.MkdirAll(dir, 0o700))
	file, err := os.Create(fmt.Sprintf("%s/%s-%d.pprof", dir, phase, order.Watches))
	cluster.Must(t, err)
	t.Cleanup(func() { file.Close() })
	cluster.Must(t, pprof.StartCPUProfile(file))
}

// watchClientProcess is the scenario's handle on a watchClient.
type watchClientProcess struct {
	*cluster.Process
	address string
}

func startWatchClient(t cluster.T, config *rest.Config, order watchOrder) watchClientProcess {
	order.Listen = cluster.Address(cluster.IP(6))
	order.Host, order.ServerName, order.Token, order.CA = config.Host, config.ServerName, config.BearerToken, config.CAData
	if config.CAFile != "" {
		ca, err := os.ReadFile(config.CAFile)
		cluster.Must(t, err)
		order.CA = ca
	}
	text, err := json.Marshal(order)
	cluster.Must(t, err)
	self, err := os.Executable()
	cluster.Must(t, err)
	p := cluster.Spawn(t, watchClientRole, self, "-role", watchClientRole, cluster.File(t, "order.json", text))
	p.AwaitPort(t, order.Listen)
	return watchClientProcess{p, order.Listen}
}

func (p watchClientProcess) ask(t cluster.T, path string) (report watchReport) {
	text, err := get(t.Context(), "http://"+p.address+path)
	cluster.Must(t, err)
	cluster.Must(t, json.Unmarshal(text, &report))
	return report
}

// Package lend serves a kubeconfig's clusters to the command of apilb run, which never sees the credentials.
package lend

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"crypto/tls"
	"encoding/hex"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/client/gateway"
)

// Route names a kubeconfig's cluster, and the user to be there.
type Route struct {
	Cluster, User string
	// InCluster names the pod's own cluster instead. Nothing is lent there: a caller brings its own token.
	InCluster bool
}

// Gateway lends a kubeconfig's clusters to a child process, until Close. The child chooses a cluster
// by a loopback port and a user by a one-time token, and the real credentials stay in this process.
type Gateway struct {
	// CA is PEM, and verifies every port.
	CA []byte

	certificate tls.Certificate
	secret      string
	open        func(Route) (*rest.Config, error)
	servers     []*http.Server
	used        atomic.Bool

	mu         sync.Mutex
	forwarders map[Route]http.Handler
}

// New returns a gateway with no ports. It calls open for a route's first request, one call at a time, and again if that failed.
func New(open func(Route) (*rest.Config, error)) (*Gateway, error) {
	ca, certificate, err := loopbackCertificate()
	return &Gateway{CA: ca, certificate: certificate, secret: rand.Text(), open: open, forwarders: map[Route]http.Handler{}}, err
}

// Token returns what the child sends to act as a user.
func (g *Gateway) Token(user string) string { return g.secret + "." + hex.EncodeToString([]byte(user)) }

// Listen serves a cluster, and returns its URL.
func (g *Gateway) Listen(ctx context.Context, cluster string) (string, error) {
	return g.listen(ctx, func(w http.ResponseWriter, r *http.Request) { g.serve(w, r, cluster) })
}

// ListenInCluster serves the pod's own cluster, and returns its URL.
func (g *Gateway) ListenInCluster(ctx context.Context) (string, error) {
	return g.listen(ctx, func(w http.ResponseWriter, r *http.Request) { g.forward(w, r, Route{InCluster: true}) })
}

// Used reports whether any request has come.
func (g *Gateway) Used() bool { return g.used.Load() }

func (g *Gateway) listen(ctx context.Context, handler http.HandlerFunc) (string, error) {
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	server := &http.Server{
		TLSConfig: &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{g.certificate}},
		ErrorLog:  gateway.Quiet, ReadHeaderTimeout: time.Minute,
		Handler: handler,
	}
	g.servers = append(g.servers, server)
	go func() { _ = server.ServeTLS(listener, "", "") }()
	return "https://" + listener.Addr().String(), nil
}

func (g *Gateway) serve(w http.ResponseWriter, r *http.Request, cluster string) {
	secret, encoded, _ := strings.Cut(r.Header.Get("Authorization"), ".")
	user, err := hex.DecodeString(encoded)
	// Other users of this machine can reach loopback too.
	if subtle.ConstantTimeCompare([]byte(secret), []byte("Bearer "+g.secret)) != 1 || err != nil {
		gateway.Refuse(w, http.StatusUnauthorized, errors.New("apilb run: the command must use the kubeconfig in $KUBECONFIG, with no credentials of its own"))
		return
	}
	r.Header.Del("Authorization")
	g.forward(w, r, Route{Cluster: cluster, User: string(user)})
}

func (g *Gateway) forward(w http.ResponseWriter, r *http.Request, route Route) {
	g.used.Store(true)
	forwarder, err := g.forwarder(route)
	if err != nil {
		gateway.Refuse(w, http.StatusBadGateway, err)
		return
	}
	forwarder.ServeHTTP(w, r)
}

// Prepare opens a route before its first request.
func (g *Gateway) Prepare(route Route) error {
	_, err := g.forwarder(route)
	return err
}

func (g *Gateway) forwarder(route Route) (http.Handler, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.forwarders == nil {
		return nil, http.ErrServerClosed
	}
	if forwarder, found := g.forwarders[route]; found {
		return forwarder, nil
	}
	config, err := g.open(route)
	if err != nil {
		return nil, err
	}
	if route.InCluster {
		// The balancer is in WrapTransport, which this would drop along with the credentials.
		balance, as := config.WrapTransport, config.Impersonate
		config = rest.AnonymousClientConfig(config)
		config.WrapTransport, config.Impersonate = balance, as
	}
	forwarder, err := forwarderFor(config)
	if err == nil {
		g.forwarders[route] = forwarder
	}
	return forwarder, err
}

// Close stops serving. Once it has returned, open is not called again.
func (g *Gateway) Close() {
	for _, server := range g.servers {
		server.Close()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.forwarders = nil
}

func forwarderFor(config *rest.Config) (http.Handler, error) {
	target, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, err
	}
	plain, err := rest.TransportFor(config)
	if err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.NextProtos = []string{"http/1.1"}
	upgrades, err := rest.TransportFor(config)
	if err != nil {
		return nil, err
	}
	// The config's own transport logs why a request failed.
	return gateway.NewForwarder(target, plain, upgrades, func(error) {}), nil
}

package gateway

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
)

// Gateway lends a balanced config to a child process, until Close. The child talks to
// a loopback port with a one-time token, and the real credentials stay in this process.
type Gateway struct {
	// URL, CA and Token are what a client needs. CA is PEM.
	URL, Token string
	CA         []byte
	server     *http.Server
}

// Start serves the config on loopback.
func Start(ctx context.Context, config *rest.Config) (*Gateway, error) {
	forwarder, err := forwarderFor(config)
	if err != nil {
		return nil, err
	}
	chain, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, err
	}
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	g := &Gateway{URL: "https://" + listener.Addr().String(), Token: rand.Text(), CA: chain}
	g.server = &http.Server{
		TLSConfig: &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{pair}},
		ErrorLog:  Quiet, ReadHeaderTimeout: time.Minute,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			// Other users of this machine can reach loopback too.
			if subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+g.Token)) != 1 {
				Refuse(w, http.StatusUnauthorized, errors.New("apilb run: the command must use the kubeconfig in $KUBECONFIG, with no credentials of its own"))
				return
			}
			r = r.Clone(r.Context())
			r.Header.Del("Authorization")
			forwarder.ServeHTTP(w, r)
		}),
	}
	go func() { _ = g.server.ServeTLS(listener, "", "") }()
	return g, nil
}

// Close stops serving.
func (g *Gateway) Close() error { return g.server.Close() }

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
	return NewForwarder(target, plain, upgrades), nil
}

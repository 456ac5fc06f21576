// Package gateway lends a balanced config to a child process. The child talks
// to a loopback port with a one-time token, and the real credentials stay in this process.
package gateway

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
)

// Gateway is listening until Close.
type Gateway struct {
	// URL, CA and Token are what a client needs. CA is PEM.
	URL, Token string
	CA         []byte
	server     *http.Server
}

// Start serves the config on loopback.
func Start(ctx context.Context, config *rest.Config) (*Gateway, error) {
	proxy, err := newProxy(config)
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
		ErrorLog:  proxy.ErrorLog, ReadHeaderTimeout: time.Minute,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			// Other users of this machine can reach loopback too.
			if subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+g.Token)) != 1 {
				writeStatus(w, http.StatusUnauthorized, errors.New("apilb run: the command must use the kubeconfig in $KUBECONFIG, with no credentials of its own"))
				return
			}
			proxy.ServeHTTP(w, r)
		}),
	}
	go func() { _ = g.server.ServeTLS(listener, "", "") }()
	return g, nil
}

// Close stops serving.
func (g *Gateway) Close() error { return g.server.Close() }

func newProxy(config *rest.Config) (*httputil.ReverseProxy, error) {
	target, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, err
	}
	var t transports
	if t.plain, err = rest.TransportFor(config); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.NextProtos = []string{"http/1.1"}
	if t.upgrades, err = rest.TransportFor(config); err != nil {
		return nil, err
	}
	return &httputil.ReverseProxy{
		Transport: t, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(target)
			r.Out.URL.RawQuery = r.In.URL.RawQuery
			r.Out.Header.Del("Authorization")
			// The transport then decompresses, and the balancer can see into the body.
			r.Out.Header.Del("Accept-Encoding")
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { writeStatus(w, http.StatusBadGateway, err) },
	}, nil
}

// transports sends upgrades over HTTP/1.1, since HTTP/2 has none.
type transports struct{ plain, upgrades http.RoundTripper }

func (t transports) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Header.Get("Upgrade") != "" {
		return t.upgrades.RoundTrip(req)
	}
	return t.plain.RoundTrip(req)
}

// writeStatus answers as an apiserver would, so that the child shows the message.
func writeStatus(w http.ResponseWriter, code int32, err error) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(int(code))
	_ = json.NewEncoder(w).Encode(metav1.Status{ // The child has gone.
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}, Status: metav1.StatusFailure, Code: code, Message: err.Error(),
	})
}

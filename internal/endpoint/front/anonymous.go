package front

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net/http"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

// maxAnswer is the most that a ConfigMap holds.
const maxAnswer = 1 << 20

// certificate returns the one that an address presents to a client that takes it for the config's server.
func (s Server) certificate(ctx context.Context, hostPort string) (*x509.Certificate, error) {
	// Any answer will do, and it comes only from a server that has the certificate's key.
	_, certificate, err := s.get(ctx, hostPort, address.HostOf(s.Origin.HostPort), "/livez")
	return certificate, err
}

// get makes a request with no credentials, by the config's proxy and dialer. The config's own TLS name wins over name.
func (s Server) get(ctx context.Context, hostPort, name, path string) ([]byte, *x509.Certificate, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	t := &http.Transport{Proxy: s.Config.Proxy, DialContext: s.Config.Dial, DisableKeepAlives: true}
	if t.Proxy == nil {
		t.Proxy = utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)
	}
	theirs, err := rest.TLSConfigFor(rest.AnonymousClientConfig(s.Config))
	if custom := s.Config.Transport; custom != nil {
		theirs, err = utilnet.TLSClientConfig(custom)
		if plain, is := custom.(*http.Transport); is {
			t.Proxy, t.DialContext = plain.Proxy, plain.DialContext
		}
	}
	if err != nil {
		return nil, nil, err
	}
	if !s.Origin.Verified() {
		return nil, nil, trust.ErrUnverifiable
	}
	theirs = cmp.Or(theirs, &tls.Config{MinVersion: tls.VersionTLS12})
	t.TLSClientConfig = &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: theirs.RootCAs, ServerName: cmp.Or(theirs.ServerName, name)}

	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+hostPort+path, nil)
	if err != nil {
		return nil, nil, err
	}
	resp, err := t.RoundTrip(req)
	if err != nil {
		return nil, nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxAnswer))
	return body, resp.TLS.PeerCertificates[0], err
}

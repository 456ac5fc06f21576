package trust

import (
	"crypto/tls"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"weak"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

func TestRoutesFollowTheirOwnCredentialsAndNoOthers(t *testing.T) {
	old, next := testpki.NewCA("old"), testpki.NewCA("next")
	var serving atomic.Pointer[tls.Config]
	serve := func(ca *testpki.Pair, name string) {
		config := ca.Config(ca.Issue("apiserver", "127.0.0.1", name))
		config.ClientAuth = tls.RequestClientCert
		serving.Store(config)
	}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "close")
		_, _ = io.WriteString(w, r.TLS.PeerCertificates[0].Subject.CommonName)
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return serving.Load(), nil }}
	server.StartTLS()
	defer server.Close()

	first, second, other := old.Issue("first"), next.Issue("second"), old.Issue("other")
	caFile, _ := old.Write(t.TempDir(), "ca")
	source := rest.TLSClientConfig{CAFile: caFile, CertData: first.Cert, KeyData: first.Key}
	origin := Origin{Server: address.Server{Scheme: "https", HostPort: server.Listener.Addr().String()}}
	origin.Credentials = Follow(func() rest.TLSClientConfig { return source })
	routeWith := func(config rest.TLSClientConfig) *Route {
		rt, err := rest.TransportFor(&rest.Config{TLSClientConfig: config})
		if err != nil {
			t.Fatal(err)
		}
		return origin.Route(rt)
	}
	ours := routeWith(source)
	otherUser := routeWith(rest.TLSClientConfig{CAFile: caFile, CertData: other.Cert, KeyData: other.Key})
	otherCA := routeWith(rest.TLSClientConfig{CAData: testpki.NewCA("pinned").Cert, CertData: first.Cert, KeyData: first.Key})
	expect := func(when string, r *Route, from Source, want string) {
		t.Helper()
		origin.Credentials.look()
		got := "refused"
		resp, err := r.RoundTrip(Target{Source: from}, func() (*http.Request, error) { return http.NewRequest(http.MethodGet, server.URL, nil) })
		if err == nil {
			text, _ := io.ReadAll(resp.Body)
			resp.Body.Close()
			got = string(text)
		}
		if got != want || err != nil && !BadCertificate(err) {
			t.Errorf("%s: got %s (%v), want %s", when, got, err, want)
		}
	}
	write := func(text []byte) {
		if err := os.WriteFile(caFile, text, 0o600); err != nil {
			t.Fatal(err)
		}
	}

	serve(next, SharedName)
	expect("before the rotation", ours, Advertised, "refused")
	write(slices.Concat(old.Cert, next.Cert))
	expect("with both CAs", ours, Advertised, "first")
	expect("with both CAs, at the config's own server", ours, Primary, "first")

	source.CertData = second.Cert
	expect("with a certificate whose key is yet to come", ours, Primary, "first")
	source.KeyData = second.Key
	expect("with a new certificate", ours, Primary, "second")
	expect("as another user", otherUser, Primary, "other")
	expect("with a CA of its own", otherCA, Primary, "refused")

	for _, torn := range [][]byte{nil, next.Cert[:40]} {
		write(torn)
		expect("with a torn file", ours, Advertised, "second")
	}
	write(next.Cert)
	serve(next, "kubelet")
	expect("with the wrong name", ours, Advertised, "refused")
	serve(old, SharedName)
	expect("with the old CA dropped", ours, Advertised, "refused")
	expect("with the old CA dropped, at the config's own server", ours, Primary, "refused")
}

func TestAReplacedKeyIsNotKept(t *testing.T) {
	ca := testpki.NewCA("ca")
	var source rest.TLSClientConfig
	c := Follow(func() rest.TLSClientConfig { return source })
	rotate := func() *testpki.Pair {
		pair := ca.Issue("user")
		source = rest.TLSClientConfig{CertData: pair.Cert, KeyData: slices.Clone(pair.Key)}
		c.look()
		return pair
	}
	first := &ca.Config(rotate()).Certificates[0]
	presented := func() *tls.Certificate {
		config := &tls.Config{GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return first, nil }}
		c.renew(config)
		own, _ := config.GetClientCertificate(nil)
		return own
	}
	rotate()
	text, parsed := weak.Make(&source.KeyData[0]), weak.Make(presented())
	newest := ca.Config(rotate()).Certificates[0]
	runtime.GC()
	if text.Value() != nil || parsed.Value() != nil {
		t.Error("the second key is still in memory")
	}
	if !presented().Leaf.Equal(newest.Leaf) {
		t.Error("the first certificate is no longer replaced by the newest")
	}
}

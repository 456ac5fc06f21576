package lend

import (
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
)

func TestTheGatewayTradesItsTokenForTheRealCredentials(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/prefix/broken" {
			panic(http.ErrAbortHandler)
		}
		fmt.Fprint(w, r.Proto, " ", r.URL, " ", r.Header["Authorization"])
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	g, err := New(func(route Route) (*rest.Config, error) {
		if route.User == "unusable" {
			return nil, errors.New("no such file")
		}
		return &rest.Config{Host: server.URL + "/" + route.Cluster, BearerToken: route.User, TLSClientConfig: rest.TLSClientConfig{
			CAData: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}),
		}}, nil
	})
	if err != nil {
		t.Fatal(err)
	}
	defer g.Close()
	base, err := g.Listen(t.Context(), "prefix")
	if err != nil {
		t.Fatal(err)
	}
	for name, test := range map[string]struct {
		token, path, upgrade string
		code                 int
		body                 string
	}{
		"a request":     {g.Token("real"), "/api?a=b;c", "", http.StatusOK, "HTTP/2.0 /prefix/api?a=b;c [Bearer real]"},
		"an upgrade":    {g.Token("real"), "/exec", "SPDY/3.1", http.StatusOK, "HTTP/1.1 /prefix/exec [Bearer real]"},
		"a failure":     {g.Token("real"), "/broken", "", http.StatusBadGateway, `"kind":"Status"`},
		"another user":  {g.Token("a.b"), "/api", "", http.StatusOK, "[Bearer a.b]"},
		"a broken user": {g.Token("unusable"), "/api", "", http.StatusBadGateway, "no such file"},
		"no token":      {"", "/api", "", http.StatusUnauthorized, "$KUBECONFIG"},
		"another token": {"real", "/api", "", http.StatusUnauthorized, "$KUBECONFIG"},
	} {
		client, err := rest.HTTPClientFor(&rest.Config{BearerToken: test.token, TLSClientConfig: rest.TLSClientConfig{CAData: g.CA, NextProtos: []string{"http/1.1"}}})
		if err != nil {
			t.Fatal(err)
		}
		req, _ := http.NewRequest(http.MethodGet, base+test.path, nil)
		if test.upgrade != "" {
			req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {test.upgrade}}
		}
		resp, err := client.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		body, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		if resp.StatusCode != test.code || !strings.Contains(string(body), test.body) {
			t.Errorf("%s: got %d %s", name, resp.StatusCode, body)
		}
	}
}

func TestTheInClusterPortLendsNothing(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header["Authorization"], r.Header["Balanced"])
	}))
	defer server.Close()
	g, err := New(func(Route) (*rest.Config, error) {
		config := &rest.Config{Host: server.URL, BearerToken: "pods", WrapTransport: func(next http.RoundTripper) http.RoundTripper { return marked{next} }}
		config.CAData = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
		return config, nil
	})
	if err != nil {
		t.Fatal(err)
	}
	defer g.Close()
	base, err := g.ListenInCluster(t.Context())
	if err != nil || g.Used() {
		t.Fatal(err, g.Used())
	}
	for token, want := range map[string]string{"own": "[Bearer own] [yes]", "": "[] [yes]"} {
		client, err := rest.HTTPClientFor(&rest.Config{BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAData: g.CA}})
		if err != nil {
			t.Fatal(err)
		}
		resp, err := client.Get(base + "/api")
		if err != nil {
			t.Fatal(err)
		}
		body, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		if string(body) != want || !g.Used() {
			t.Errorf("with the token %q, got %s", token, body)
		}
	}
}

// marked stands in for the balancer.
type marked struct{ next http.RoundTripper }

func (m marked) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Header.Set("Balanced", "yes")
	return m.next.RoundTrip(req)
}

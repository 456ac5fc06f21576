package clientlb_test

import (
	"crypto/tls"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
)

// restartAs makes the server one of that version, which answers other requests with it.
func (f *fake) restartAs(version string) {
	f.set(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/version" {
			reply(http.StatusOK, `{"gitVersion":"`+version+`"}`)(w, r)
		} else {
			reply(http.StatusOK, version)(w, r)
		}
	})
	f.CloseClientConnections()
	time.Sleep(time.Second)
}

func TestAnOlderServerGetsNoRequest(t *testing.T) {
	for name, adjust := range map[string]func(*rest.Config){
		"HTTP/2":   func(*rest.Config) {},
		"HTTP/1.1": func(c *rest.Config) { c.NextProtos = []string{"http/1.1"} },
		"a custom transport": func(c *rest.Config) {
			inner := &http.Transport{DialContext: dial, TLSClientConfig: &tls.Config{RootCAs: ca.Config(nil).RootCAs}}
			c.TLSClientConfig, c.Dial, c.Transport = rest.TLSClientConfig{}, nil, struct{ http.RoundTripper }{inner}
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				all := newRig(t, clientlb.Options{})
				config := configFor(all.a.URL)
				adjust(config)
				r := open(t, config, clientlb.Options{ID: "test", Servers: []string{all.a.URL, all.b.URL, all.c.URL}, MinServerVersion: "v1.34.9"})
				answeredBy := func(want string, older ...*fake) {
					t.Helper()
					for _, method := range []string{http.MethodPost, http.MethodGet, http.MethodPost} {
						got, err := r.do(method, podPath+"?real", nil)
						if err != nil {
							got = err.Error()
						}
						if !strings.Contains(got, want) || clientlb.IsOutcomeUnknown(err) {
							t.Errorf("%s: got %q, want %q", method, got, want)
						}
					}
					for _, f := range older {
						if seen := f.seen(); slices.ContainsFunc(seen, func(request string) bool { return strings.Contains(request, "real") }) {
							t.Errorf("an older server saw %q", seen)
						}
					}
				}
				all.a.restartAs("v1.33.4")
				all.b.restartAs("v1.34.0-eks.1")
				all.c.restartAs("v1.35.0")
				answeredBy("v1.34.0", all.a)

				all.b.seen()
				all.b.restartAs("v1.33.4")
				answeredBy("v1.35.0", all.a, all.b)

				all.c.seen()
				all.c.restartAs("v1.9.0")
				answeredBy("older than 1.34", all.a, all.b, all.c)

				all.a.restartAs("v1.34.3")
				answeredBy("v1.34.3", all.b, all.c)
			})
		})
	}
}

func TestAServerThatHidesItsVersionGetsNoRequest(t *testing.T) {
	simulate(t, func(t *testing.T) {
		f := newFake(t, "127.0.0.1")
		r := open(t, configFor(f.URL), clientlb.Options{MinServerVersion: "1.34"})
		f.set(reply(http.StatusForbidden, ""))
		if _, err := r.do(http.MethodPost, podsPath, nil); err == nil || !strings.Contains(err.Error(), "GET /version: 403") {
			t.Errorf("got %v", err)
		}
		expectSeen(t, f, "GET")
		// client-go renews its credentials only when it sees the 401.
		f.set(reply(http.StatusUnauthorized, "who?"))
		r.expect(podPath, "who?")
	})
}

func TestABadMinServerVersionIsNamed(t *testing.T) {
	if _, err := clientlb.New(t.Context(), configFor("https://127.0.0.1:1"), clientlb.Options{MinServerVersion: "new"}); err == nil || !strings.Contains(err.Error(), "MinServerVersion") {
		t.Errorf("got %v", err)
	}
}

package kubeconfig

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

func TestTheChosenClusterIsFollowedThroughRewrites(t *testing.T) {
	old, next := testpki.NewCA("old"), testpki.NewCA("next")
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.TLS, server.Config.ErrorLog = next.Config(next.Issue("apiserver", "127.0.0.1")), log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	dir := t.TempDir()
	old.Write(dir, "old")
	next.Write(dir, "next")
	text := func(current, url, caOfA, caOfB string) string {
		return fmt.Sprintf("current-context: %s\ncontexts: [{name: a, context: {cluster: a}}, {name: b, context: {cluster: b}}]\n"+
			"clusters: [{name: a, cluster: {server: %q, certificate-authority: %s.crt}}, {name: b, cluster: {server: %[2]q, certificate-authority: %[4]s.crt}}]", current, url, caOfA, caOfB)
	}
	for name, test := range map[string]struct {
		rewritten string
		trusted   bool
	}{
		"a new CA":                      {text("a", server.URL, "next", "old"), true},
		"a new CA, and another context": {text("b", server.URL, "next", "old"), true},
		"only another context":          {text("b", server.URL, "old", "next") + "\n", false},
		"another server":                {text("a", "https://127.0.0.1:1", "next", "old"), false},
		"a torn file":                   {"clusters: [", false},
	} {
		path := filepath.Join(dir, "config")
		write := func(text string) {
			if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		write(text("a", server.URL, "old", "old"))
		resolved, err := Resolve(Load(path, &clientcmd.ConfigOverrides{}))
		if err != nil {
			t.Fatal(err)
		}
		origin, _ := resolved.Origin()
		rt, _ := rest.TransportFor(resolved.Config)
		origin.Route(rt)
		write(test.rewritten)
		// A new route looks at once.
		resp, err := origin.Route(rt).RoundTrip(trust.Target{}, func() (*http.Request, error) { return http.NewRequest(http.MethodGet, server.URL, nil) })
		if err == nil {
			resp.Body.Close()
		}
		if test.trusted && err != nil || !test.trusted && !trust.BadCertificate(err) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

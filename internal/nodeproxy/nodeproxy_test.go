package nodeproxy

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/go-logr/logr/funcr"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/internal/xds/bootstrap"
)

func TestRunPassesOneCallerThroughAndReadsAnother(t *testing.T) {
	ca, dir := testpki.NewCA("cluster"), t.TempDir()
	apiserver := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") }))
	apiserver.TLS = ca.Config(ca.Issue("apiserver", trust.SharedName, "127.0.0.1"))
	apiserver.StartTLS()
	defer apiserver.Close()
	hostPort := apiserver.Listener.Addr().String()

	serving, ended := make(chan string, 1), make(chan error, 1)
	config := Config{
		Listen: "127.0.0.1:0", ServingDir: filepath.Join(dir, "serving"), StateFile: filepath.Join(dir, "state.json"),
		XDS:   bootstrap.Config{Servers: []bootstrap.Server{{Address: testxds.Start(t, testxds.Member(hostPort)).Address}}},
		Seeds: []address.Server{{Scheme: "https", HostPort: hostPort}},
		Log: funcr.New(func(_, line string) {
			if m := regexp.MustCompile(`"Serving" "address"="(.+?)"`).FindStringSubmatch(line); m != nil {
				serving <- m[1]
			}
		}, funcr.Options{}),
	}
	config.CAFile, _ = ca.Write(dir, "cluster")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	go func() { ended <- Run(ctx, config) }()
	var url string
	select {
	case listening := <-serving:
		url = "https://" + listening + "/version"
	case err := <-ended:
		t.Fatal(err)
	}

	proxyCA, err := servingca.ReadCA(filepath.Join(config.ServingDir, "ca.crt"))
	if err != nil {
		t.Fatal(err)
	}
	for name, trusted := range map[string][]byte{trust.SharedName: ca.Cert, servingca.Name: proxyCA} {
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(trusted)
		caller := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, ServerName: name}, DisableKeepAlives: true}}
		resp, err := caller.Get(url)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		body, err := io.ReadAll(resp.Body)
		resp.Body.Close()
		if string(body) != "ok" || err != nil {
			t.Errorf("%s: got %q, %v", name, body, err)
		}
	}
	stop()
	if err := <-ended; err != nil {
		t.Error(err)
	}
}

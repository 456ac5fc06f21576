package clientlb_test

import (
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/internal/testutil/testxds"
)

func TestTheEnvironmentDoesNotAskToGoPastAGateway(t *testing.T) {
	// A kubeconfig has no dialer for the simulated network, so these servers are on loopback.
	serve := func(answer string, certificate *testpki.Pair) *httptest.Server {
		s := httptest.NewUnstartedServer(reply(http.StatusOK, answer))
		s.TLS, s.Config.ErrorLog = ca.Config(certificate), log.New(io.Discard, "", 0)
		s.StartTLS()
		t.Cleanup(s.Close)
		return s
	}
	// To a client, a load balancer that passes TLS through is another address with a member's certificate.
	certificate := ca.Issue("apiserver", "127.0.0.1", sharedName)
	member, passing, gateway := serve("member", certificate), serve("own", certificate), serve("own", ca.Issue("gateway", "127.0.0.1"))
	xds := testxds.Start(t, testxds.Member(member.Listener.Addr().String()))
	t.Setenv("APILB_XDS_BOOTSTRAP", xds.Bootstrap)

	for name, test := range map[string]struct {
		server, extension string
		options           clientlb.Options
		want              string
	}{
		"a gateway":       {server: gateway.URL, want: "own"},
		"a load balancer": {server: passing.URL, want: "member"},
		"the option":      {server: gateway.URL, options: clientlb.Options{Bootstrap: xds.Bootstrap}, want: "member"},
		"the extension":   {server: gateway.URL, extension: fmt.Sprintf("xdsBootstrap: %q", xds.Bootstrap), want: "member"},
		"disabled":        {server: passing.URL, extension: "disabled: true", options: clientlb.Options{Servers: []string{member.URL}}, want: "own"},
	} {
		t.Run(name, func(t *testing.T) {
			config, err := clientcmd.NewClientConfigFromBytes(fmt.Appendf(nil, `{current-context: c, contexts: [{name: c, context: {cluster: c}}],
  clusters: [{name: c, cluster: {server: %q, certificate-authority-data: %q, extensions: [{name: apilb, extension: {%s}}]}}]}`,
				test.server, base64.StdEncoding.EncodeToString(ca.Cert), test.extension))
			if err != nil {
				t.Fatal(err)
			}
			lb, err := clientlb.NewFromClientConfig(t.Context(), config, test.options)
			if err != nil {
				t.Fatal(err)
			}
			defer lb.Close()
			if name != "disabled" {
				eventually(t, "it has heard from xds-server", func() bool { return lb.Status().ControlPlane.Connected })
			}
			client, _ := rest.HTTPClientFor(lb.Config())
			defer client.CloseIdleConnections()
			resp, err := client.Post(test.server+podsPath, "", nil)
			if err != nil {
				t.Fatal(err)
			}
			defer resp.Body.Close()
			if got, _ := io.ReadAll(resp.Body); string(got) != test.want {
				t.Errorf("%s answered, want %s", got, test.want)
			}
		})
	}
}

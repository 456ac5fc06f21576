package front

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"google.golang.org/grpc"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

var ca = testpki.NewCA("cluster")

// serve starts a server that publishes a control-plane endpoint, and that fails the test if it gets a credential.
func serve(t *testing.T, certificate *testpki.Pair, endpoint string) string {
	s := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" || len(r.TLS.PeerCertificates) > 0 {
			t.Errorf("%s came with a credential", r.URL)
		}
		if r.URL.Path == clusterInfoPath {
			fmt.Fprintf(w, `{"data": {"kubeconfig": "clusters: [{name: '', cluster: {server: 'https://%s'}}]"}}`, endpoint)
		}
	}))
	s.TLS, s.Config.ErrorLog = ca.Config(certificate), log.New(io.Discard, "", 0)
	s.StartTLS()
	t.Cleanup(s.Close)
	return s.Listener.Addr().String()
}

// closed returns the address of a server that closes every connection at once.
func closed(t *testing.T) string {
	s := httptest.NewUnstartedServer(nil)
	s.Config.ConnState = func(conn net.Conn, _ http.ConnState) { conn.Close() }
	s.Start()
	t.Cleanup(s.Close)
	return s.Listener.Addr().String()
}

type status struct {
	apilbv1grpc.UnimplementedStatusServiceServer
	lost string
}

func (s status) GetStatus(context.Context, *apilbv1.GetStatusRequest) (*apilbv1.GetStatusResponse, error) {
	return &apilbv1.GetStatusResponse{LostServers: []*apilbv1.ServerStatus{{Address: s.lost}}}, nil
}

func TestExamine(t *testing.T) {
	apiserver := func() *testpki.Pair { return ca.Issue("apiserver", "127.0.0.1", trust.SharedName) }
	first, named, wildcard := apiserver(), ca.Issue("sni", "api.example.com"), ca.Issue("wildcard", "*.example.com")
	down, endpoint, lost, service := closed(t), closed(t), closed(t), closed(t)
	a, b := serve(t, first, endpoint), serve(t, apiserver(), endpoint)
	host, port, _ := net.SplitHostPort(service)
	t.Setenv("KUBERNETES_SERVICE_HOST", host)
	t.Setenv("KUBERNETES_SERVICE_PORT", port)
	_, path, _ := testxds.Serve(t, func(g *grpc.Server) { apilbv1grpc.RegisterStatusServiceServer(g, status{lost: lost}) })
	xds, err := bootstrap.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	stranger := serve(t, testpki.NewCA("other").Issue("gateway", "127.0.0.1"), "")

	for name, test := range map[string]struct {
		server, tlsName string
		members         []string
		want            Kind
	}{
		"a member":                               {a, "", []string{a, b}, APIServer},
		"a member that is down":                  {down, "", []string{down, b}, APIServer},
		"a lost member":                          {lost, "", []string{b}, APIServer},
		"the kubernetes Service":                 {service, "", []string{b}, APIServer},
		"a load balancer":                        {serve(t, first, ""), "", []string{b, down, a}, APIServer},
		"one to an apiserver's second name":      {serve(t, named, ""), "api.example.com", []string{serve(t, named, "")}, APIServer},
		"one to a member that cannot be reached": {serve(t, first, ""), "", []string{b, down}, Unknown},
		"kubeadm's endpoint, which is down":      {endpoint, "", []string{down, b}, APIServer},
		"anything else that is down":             {down, "", []string{a, b}, Unknown},
		"an endpoint that no apiserver names":    {endpoint, "", []string{serve(t, ca.Issue("kubelet", "127.0.0.1"), endpoint)}, Unknown},
		"an endpoint with a strange certificate": {stranger, "", []string{serve(t, first, stranger)}, Unknown},
		"a path on a member":                     {a + "/clusters/x", "", []string{a, b}, Gateway},
		"a gateway that the cluster's CA signed": {serve(t, ca.Issue("gateway", "127.0.0.1"), ""), "", []string{a, down}, Gateway},
		"one that has the apiservers' name too":  {serve(t, apiserver(), ""), "", []string{a, b}, Gateway},
		"one that shares a wildcard with them":   {serve(t, wildcard, ""), "gateway.example.com", []string{serve(t, wildcard, "")}, Gateway},
	} {
		user := ca.Issue("user")
		config := &rest.Config{Host: "https://" + test.server, BearerToken: "secret", TLSClientConfig: rest.TLSClientConfig{
			CAData: ca.Cert, ServerName: test.tlsName, CertData: user.Cert, KeyData: user.Key,
		}}
		origin, err := trust.OriginOf(config)
		if err != nil {
			t.Fatal(err)
		}
		var members []snapshot.Member
		for _, hostPort := range test.members {
			members = append(members, snapshot.Member{Address: hostPort})
		}
		if got, err := (Server{Config: config, Origin: origin, XDS: xds}).Examine(t.Context(), members); got != test.want {
			t.Errorf("%s is %q (%v), want %q", name, got, err, test.want)
		}
	}
}

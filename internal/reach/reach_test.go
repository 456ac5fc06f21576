package reach

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/front"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/pkg/snapshot"
)

var ca = testpki.NewCA("ca")

// apiserver answers with its name, and publishes a member.
type apiserver struct {
	*httptest.Server
	address    string
	sliceReads atomic.Int32
}

// issue returns an apiserver's certificate. A load balancer that passes TLS through shows a member's.
func issue(signer *testpki.Pair) *testpki.Pair {
	return signer.Issue("apiserver", "127.0.0.1", trust.SharedName)
}

func serve(t *testing.T, name string, certificate *testpki.Pair, member *apiserver) *apiserver {
	s := &apiserver{}
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if r.URL.Path != health.ReadPath {
			fmt.Fprint(w, name)
			return
		}
		s.sliceReads.Add(1)
		if member == nil {
			w.WriteHeader(http.StatusForbidden)
		} else {
			host, port := address.Split(member.address)
			fmt.Fprintf(w, `{"ports": [{"port": %d}], "endpoints": [{"addresses": [%q]}]}`, port, host)
		}
	}))
	s.TLS, s.Config.ErrorLog = ca.Config(certificate), log.New(io.Discard, "", 0)
	s.StartTLS()
	t.Cleanup(s.Close)
	s.address = s.Listener.Addr().String()
	return s
}

// command makes requests as one short command would, and returns who answered the last.
func command(t *testing.T, hostPort string, methods ...string) (answer string) {
	config := &rest.Config{Host: "https://" + hostPort, TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert}, Dial: (&net.Dialer{}).DialContext}
	c, err := Open(t.Context(), Config{Cluster: kubeconfig.Resolved{Config: config}, Log: logr.Discard()})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	client, _ := rest.HTTPClientFor(c.Config())
	for _, method := range methods {
		req, _ := http.NewRequest(method, config.Host+"/api/v1/namespaces/n/pods/p", nil)
		resp, err := client.Do(req)
		if err != nil {
			return "nobody"
		}
		text, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		answer = string(text)
	}
	return answer
}

func TestMembersStandInForTheKubeconfigsServer(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	certificate := issue(ca)
	own := serve(t, "load balancer", certificate, serve(t, "member", certificate, nil))
	command(t, own.address)
	if own.sliceReads.Load() != 0 {
		t.Error("a command that made no request has used the credentials")
	}
	for range 2 {
		if got := command(t, own.address, http.MethodPost); got != "load balancer" || own.sliceReads.Load() != 1 {
			t.Errorf("%s answered, and the members were read %d times", got, own.sliceReads.Load())
		}
	}
	own.Close()
	if got := command(t, own.address, http.MethodPost); got != "member" {
		t.Errorf("with the server dead, %s answered", got)
	}
	hung, err := net.Listen("tcp", own.address)
	if err != nil {
		t.Fatal(err)
	}
	defer hung.Close()
	if got := command(t, own.address, http.MethodGet, http.MethodGet, http.MethodPost); got != "member" {
		t.Errorf("with the server hung, %s answered", got)
	}
}

func TestWhatCannotBeLearnedIsAskedForOnce(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	for name, member := range map[string]*apiserver{"forbidden": nil, "unproved": serve(t, "stranger", issue(testpki.NewCA("other")), nil)} {
		own := serve(t, "own", issue(ca), member)
		command(t, own.address, http.MethodPost)
		command(t, own.address, http.MethodPost)
		remembered := memoryOf(trust.Origin{Server: address.Server{Scheme: "https", HostPort: own.address}}).members()
		if own.sliceReads.Load() != 1 || !slices.Equal(remembered, []snapshot.Member{memberAt(own.address)}) {
			t.Errorf("%s: %d reads gave %v", name, own.sliceReads.Load(), remembered)
		}
	}
}

// 4076759 remembered members whatever it had learned them through.
func TestRememberedMembersAreNoEvidence(t *testing.T) {
	for _, seenUp := range []bool{true, false} {
		t.Setenv("XDG_CACHE_HOME", t.TempDir())
		member := serve(t, "member", issue(ca), nil)
		gateway := serve(t, "gateway", ca.Issue("gateway", "127.0.0.1"), member)
		config := &rest.Config{Host: gateway.URL, TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert}}
		origin, _ := trust.OriginOf(config)
		memoryOf(origin).save([]snapshot.Member{memberAt(member.address)})
		if seenUp {
			command(t, gateway.address, http.MethodPost)
		}
		gateway.Close()
		if got := command(t, gateway.address, http.MethodPost); got != "nobody" {
			t.Errorf("with the gateway down, %s answered", got)
		}
		if got := Recall(t.Context(), kubeconfig.Resolved{Config: config}, front.Server{Config: config, Origin: origin}); got != nil {
			t.Errorf("xds-server would start from %v", got)
		}
	}
}

func TestAboutOneServer(t *testing.T) {
	const kubectl, helm, manager = "kubectl/v1.34.3 (linux/amd64)", "Helm/3.19.0", "kube-controller-manager/v1.34.3"
	for request, want := range map[[2]string]bool{
		{"/readyz/etcd", helm}: true, {"/livez", ""}: true, {"//metrics/slis", ""}: true, {"/debug/flags/v", ""}: true, {"/logs/", ""}: true,
		{"/flagz", ""}: true, {"/statusz", ""}: true, {"/healthz", kubectl}: true, {"/version", kubectl}: true,
		{"/healthz", manager}: false, {"/version", helm}: false, {"/api", kubectl}: false, {"/openapi/v3", kubectl}: false,
		{"/api/v1/nodes/n/proxy/metrics", kubectl}: false, {"/openid/v1/jwks", kubectl}: false,
	} {
		if got := aboutOneServer(request[0], request[1]); got != want {
			t.Errorf("%q gave %v", request, got)
		}
	}
}

func TestAServerIsAbsentUntilItIsReplaced(t *testing.T) {
	for present, want := range map[string]string{"abc": "", "ac": "b", "acd": "", "abcd": "", "d": "abc"} {
		if got := Absent([]byte("abc"), []byte(present), func(b byte) string { return string(b) }); string(got) != want {
			t.Errorf("with %s present, got %q", present, got)
		}
	}
}

package checks

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// script answers each request with the next of its replies, and then repeats the last. A reply is a status and a body, or "" for a broken connection.
type script struct {
	replies, requests []string
}

func (s *script) RoundTrip(req *http.Request) (*http.Response, error) {
	reply := s.replies[min(len(s.requests), len(s.replies)-1)]
	s.requests = append(s.requests, req.Method+" "+req.URL.RequestURI())
	resp := &http.Response{}
	if _, err := fmt.Sscan(reply, &resp.StatusCode); err != nil {
		return nil, errors.New("broken")
	}
	resp.Body = io.NopCloser(strings.NewReader(strings.TrimLeft(reply, "0123456789 ")))
	return resp, nil
}

func apiService(group, version, service string) *unstructured.Unstructured {
	spec := map[string]any{"group": group, "version": version}
	if service != "" {
		spec["service"] = map[string]any{"namespace": "ns", "name": service, "port": int64(443)}
	}
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": map[string]any{"name": version + "." + group}, "spec": spec,
	}}
}

var known = registryOf([]runtime.Object{apiService("apps", "v1", ""), apiService("m.io", "v2", "m"), apiService("m.io", "v1", "m")})

func run(t *testing.T, apis *registry, name string, replies ...string) (verdict string, requests []string) {
	t.Helper()
	custom, err := Parse([]byte(`{version: 1, checks: [{name: read, get: /api/v1/pods/p}, {name: create, create: /apis/apps/v1/deployments, object: {a: b}},
		{name: remote, create: /apis/m.io/v1/gauges, object: {a: b}}]}`))
	if err != nil {
		t.Fatal(err)
	}
	server := &script{replies: replies}
	all := (&Set{kept: server, namespace: "ns", custom: custom}).all(apis)
	var result health.Result
	synctest.Test(t, func(t *testing.T) {
		result = all[slices.IndexFunc(all, func(c health.Check) bool { return c.Name == name })].Run(t.Context(), "a:1")
	})
	switch {
	case result.Inconclusive:
		return "inconclusive", server.requests
	case result.Advisory:
		return "advisory: " + result.Failure, server.requests
	default:
		return result.Failure, server.requests
	}
}

func TestWhatAnAnswerShows(t *testing.T) {
	const unreachable, unavailable = "cannot reach the aggregated API m.io/v1 at ns/m:443", "503 service unavailable\n"
	for _, test := range []struct {
		check   string
		replies []string
		want    string
	}{
		{"credentials", []string{"401"}, "rejects xds-server's credentials"},
		{"credentials", []string{"403"}, ""},
		{"credentials", []string{""}, "inconclusive"},
		{"KMS", []string{"500 [-]kms-provider-0 failed"}, "fails the KMS checks of /readyz"},
		{"KMS", []string{"500 [-]shutdown failed"}, "inconclusive"},
		{"etcd's space", []string{"409"}, ""},
		{"etcd's space", []string{"403"}, "inconclusive"},
		{"etcd's space", []string{"500 etcdserver: mvcc: database space exceeded"}, "advisory: takes no writes: etcd is out of space (NOSPACE)"},
		{"API m.io/v1", []string{"503 error trying to reach service", "200"}, unreachable},
		{"API m.io/v1", []string{unavailable, unavailable, "200"}, ""},
		{"API m.io/v1", []string{unavailable}, unreachable},
		{"API m.io/v1", []string{"404"}, "inconclusive"},
		{"check read", []string{"200"}, ""},
		{"check read", []string{"429"}, "inconclusive"},
		{"check read", []string{"404"}, `fails the check "read": status 404 Not Found`},
		{"check read", []string{`500 {"message": "cannot decode hunter2"}`}, `fails the check "read": status 500 Internal Server Error`},
		{"check create", []string{"409"}, ""},
		{"check create", []string{"403"}, `advisory: fails the check "create": status 403 Forbidden`},
		{"check create", []string{`500 {"message": "admission webhook \"w\" denied the request"}`}, `advisory: fails the check "create": status 500 Internal Server Error`},
		{
			"check create",
			[]string{`500 {"message": "failed calling webhook \"w.io\": dial tcp 10.0.0.1:443"}`},
			`fails the check "create": status 500 Internal Server Error, failed calling webhook "w.io"`,
		},
	} {
		if got, _ := run(t, known, test.check, test.replies...); got != test.want {
			t.Errorf("%s, given %q: got %q, want %q", test.check, test.replies, got, test.want)
		}
	}
}

func TestACreateIsSentOnlyWhereADryRunIsHonoured(t *testing.T) {
	if _, sent := run(t, known, "check create", "201"); !slices.Equal(sent, []string{"POST /apis/apps/v1/deployments?dryRun=All"}) {
		t.Errorf("sent %q", sent)
	}
	for check, apis := range map[string]*registry{"check remote": known, "check create": nil} {
		if got, sent := run(t, apis, check, "201"); len(sent) > 0 || !strings.HasPrefix(got, "advisory") || !strings.Contains(got, "not run") {
			t.Errorf("%s: got %q, and sent %q", check, got, sent)
		}
	}
}

func TestManyAggregatedAPIsTakeTurns(t *testing.T) {
	for services, every := range map[int]time.Duration{1: time.Second, 5: time.Second, 6: 2 * time.Second, 50: 10 * time.Second} {
		var objects []runtime.Object
		for i := range 3 * services {
			objects = append(objects, apiService(fmt.Sprint("g", i), "v1", fmt.Sprint("s", i%services)))
		}
		if all := new(Set).aggregated(registryOf(objects)); len(all) != services || all[0].Every != every {
			t.Errorf("%d Services get %d checks, each %v", services, len(all), all[0].Every)
		}
	}
}

func TestTheChecksFollowTheAPIServices(t *testing.T) {
	client := fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(),
		map[schema.GroupVersionResource]string{apiServices: "APIServiceList"}, apiService("m.io", "v1", "m"))
	last := make(chan string, 9)
	go new(Set).Follow(t.Context(), client, func(all []health.Check) { last <- all[len(all)-1].Name })
	if first, second := <-last, <-last; first != "etcd's space" || second != "API m.io/v1" {
		t.Errorf("the last check was %q, and then %q", first, second)
	}
}

func TestTheHandshakeIsAlwaysNew(t *testing.T) {
	ca := testpki.NewCA("ca")
	good, misnamed := ca.Config(ca.Issue("a", trust.SharedName)), ca.Config(ca.Issue("a", "other"))
	var current atomic.Pointer[tls.Config]
	current.Store(good)
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return current.Load(), nil }}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	hostPort := server.Listener.Addr().String()
	direct, err := health.NewDirect(&rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert, ServerName: trust.SharedName}})
	if err != nil {
		t.Fatal(err)
	}
	s, err := New(direct, "ns", nil)
	if err != nil {
		t.Fatal(err)
	}
	s.credentials().Run(t.Context(), hostPort)
	if got := s.handshake().Run(t.Context(), hostPort); got.Failure != "" || !got.Certificate.NotAfter.Equal(good.Certificates[0].Leaf.NotAfter) {
		t.Errorf("got %+v", got)
	}
	current.Store(misnamed)
	if got := s.handshake().Run(t.Context(), hostPort); !got.Untrusted || got.Failure != "fails new connections: its certificate lacks the name "+trust.SharedName {
		t.Errorf("got %+v", got)
	}
}

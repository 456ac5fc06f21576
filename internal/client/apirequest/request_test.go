package apirequest

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
)

const pod = "/api/v1/namespaces/n/pods/p"

// classify takes a target, with a method before it unless that is GET.
func classify(line string) *Request {
	method, target, found := strings.Cut(line, " ")
	if !found {
		method, target = http.MethodGet, line
	}
	req := httptest.NewRequest(method, target, http.NoBody)
	return new(Classify(req, req.URL.Path))
}

func TestClassify(t *testing.T) {
	for name, row := range map[string]struct {
		line             string
		class            Class
		resource, object string
		needsEtcd        bool
	}{
		"an object":                       {pod, Get, "/pods", "n/p", true},
		"an object from the cache":        {pod + "?resourceVersion=0", Get, "/pods", "n/p", false},
		"a HEAD":                          {"HEAD " + pod, Get, "/pods", "n/p", true},
		"an object is never watched":      {pod + "?watch=true", Get, "/pods", "n/p", true},
		"a namespace":                     {"/api/v1/namespaces/n", Get, "/namespaces", "/n", true},
		"a namespace's status":            {"/api/v1/namespaces/n/status", Get, "/namespaces", "/n", true},
		"a namespace's finalizers":        {"PUT /api/v1/namespaces/n/finalize", Write, "/namespaces", "/n", true},
		"a list":                          {"/apis/apps/v1/deployments", List, "apps/deployments", "", true},
		"watch=False":                     {"/apis/apps/v1/deployments?watch=False", List, "apps/deployments", "", true},
		"watch=0":                         {"/apis/apps/v1/deployments?watch=0", List, "apps/deployments", "", true},
		"watch with no value":             {"/apis/apps/v1/deployments?watch", Watch, "apps/deployments", "", false},
		"a watch by its path":             {"/api/v1/watch/namespaces/n/pods/p", Watch, "/pods", "n/p", false},
		"a log":                           {pod + "/log", Stream, "/pods", "n/p", true},
		"a GET of proxy":                  {pod + "/proxy/x", Write, "/pods", "n/p", false},
		"a proxy by its path":             {"/api/v1/proxy/nodes/a", Write, "/nodes", "/a", false},
		"a GET of exec":                   {pod + "/exec", Write, "/pods", "n/p", true},
		"a GET of an unknown subresource": {"/apis/kubevirt.io/v1/namespaces/n/vms/v/restart", Write, "kubevirt.io/vms", "n/v", true},
		"a review":                        {"POST /apis/authentication.k8s.io/v1/tokenreviews", Write, "authentication.k8s.io/tokenreviews", "", false},
		"a delete":                        {"DELETE /api/v1/nodes/a", Write, "/nodes", "/a", true},
		"discovery":                       {"/apis/apps/v1", Get, "", "", false},
		"OpenAPI":                         {"/openapi/v3", List, "", "", false},
		"one server's own page":           {"/readyz", Stream, "", "", false},
	} {
		r := classify(row.line)
		if r.Class != row.class || r.Resource != row.resource || r.Object != row.object || r.NeedsEtcd(r.Query) != row.needsEtcd {
			t.Errorf("%s: got %+v, needs etcd %t", name, *r, r.NeedsEtcd(r.Query))
		}
	}
}

func TestWhichGetsAreSafe(t *testing.T) {
	for name, row := range map[string]struct {
		req  http.Request
		want Class
	}{
		"no method means GET": {http.Request{}, Get},
		"one with a body":     {http.Request{Body: httptest.NewRequest(http.MethodGet, pod, strings.NewReader("x")).Body}, Write},
		"one that upgrades":   {http.Request{Header: http.Header{"Upgrade": {"websocket"}}}, Write},
	} {
		row.req.URL = &url.URL{Path: pod}
		r := Classify(&row.req, pod)
		if r.Class != row.want || r.Method != http.MethodGet {
			t.Errorf("%s: got %+v", name, r)
		}
	}
}

func TestWhatElseARequestSays(t *testing.T) {
	for name, row := range map[string]struct {
		holds   func(*Request) bool
		yes, no []string
	}{
		"cached": {
			(*Request).Cached,
			[]string{pod + "?resourceVersion=0", "/api/v1/pods?resourceVersion=0"},
			[]string{pod, pod + "?resourceVersion=1", "/api/v1/pods?resourceVersion=0&continue=x", "/apis?resourceVersion=0"},
		},
		"connects":   {(*Request).Connects, []string{pod + "/exec", pod + "/attach", pod + "/portforward", pod + "/proxy"}, []string{pod, pod + "/log"}},
		"discovery":  {(*Request).Discovery, []string{"/api", "/apis", "/apis/apps/v1"}, []string{"/version", "/openapi/v3", pod}},
		"listable":   {(*Request).Listable, []string{"/api/v1/pods", "/api/v1/pods?watch"}, []string{pod, "/api/v1/watch/pods", "/apis"}},
		"long-lived": {(*Request).LongLived, []string{"/api/v1/pods?watch", pod + "/log"}, []string{pod, "/api/v1/pods"}},
		"its cache ignores a limit": {
			(*Request).CacheIgnoresLimit, []string{"/api/v1/pods"}, []string{"/api/v1/events", "/apis/events.k8s.io/v1/events"},
		},
		"custom": {
			(*Request).Custom,
			[]string{"/apis/example.com/v1/things", "/apis/gateway.networking.k8s.io/v1/gateways", "/apis/metrics.k8s.io/v1/pods", "/apis/cluster.x-k8s.io/v1/machines"},
			[]string{"/api/v1/pods", "/apis/apps/v1/deployments", "/apis/coordination.k8s.io/v1/leases", "/apis/rbac.authorization.k8s.io/v1/roles"},
		},
		"is stored with version 1 of pods": {
			func(r *Request) bool { return r.VersionedResource() == "/pods/v1" }, []string{pod, "/api/v1/pods"}, []string{"/api/v2/pods"},
		},
	} {
		for want, lines := range map[bool][]string{true: row.yes, false: row.no} {
			for _, line := range lines {
				if row.holds(classify(line)) != want {
					t.Errorf("%s: want %t for %s", name, want, line)
				}
			}
		}
	}
}

func TestRevision(t *testing.T) {
	for version, want := range map[string]uint64{"12": 12, "": 0, "-1": 0, "abc": 0, "99999999999999999999": 0} {
		got := Revision(version)
		if got != want {
			t.Errorf("%q: got %d, want %d", version, got, want)
		}
	}
}

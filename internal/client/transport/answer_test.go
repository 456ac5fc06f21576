package transport

import (
	"net/http"
	"strings"
	"testing"
)

func TestWhereAnAnswerComesFrom(t *testing.T) {
	const (
		pod     = "/api/v1/namespaces/n/pods/p"
		webhook = `{"code":400,"message":"admission webhook \"w\" denied the request"}`
	)
	for _, test := range []struct {
		path   string
		status int
		body   string
		// servers is how many the answer came through.
		servers int
		want    source
	}{
		{pod, 200, "", 1, ownStorage},
		{pod, 404, `{"code":404,"details":{"name":"p"}}`, 1, ownStorage},
		{pod, 409, `{"code":409}`, 1, ownStorage},
		{pod, 422, `{"code":422}`, 1, anyServer},
		{pod, 401, `{"code":401}`, 0, ownCaches},
		{pod, 403, `{"code":403,"details":{"name":"p"}}`, 1, ownCaches},
		{pod, 404, `{"code":404,"details":{}}`, 1, ownCaches},
		{pod, 404, "404 page not found", 1, ownCaches},
		{"PUT " + pod, 403, `{"code":403,"message":"pods \"p\" is forbidden: User \"u\" cannot update"}`, 1, ownCaches},
		{"PUT " + pod, 403, `{"code":403,"message":"pods \"p\" is forbidden: exceeded quota"}`, 1, anyServer},
		{pod, 403, webhook, 1, anyServer},
		{pod, 429, webhook, 1, anyServer},
		{pod, 429, `{"code":429,"message":"storage is (re)initializing"}`, 1, anyServer},
		{pod, 429, "Too many requests, please try again later.", 1, ownLoad},
		{pod, 429, "Too many requests, please try again later.", 2, anyServer},
		{pod, 200, "", 2, anyServer},
		{pod + "/eviction", 429, "", 1, anyServer},
		{pod + "/proxy/x", 403, "", 1, anyServer},
		{pod, 504, `{"code":504}`, 1, unclear},
		{pod, 503, "service unavailable", 1, unclear},
	} {
		resp := &http.Response{StatusCode: test.status, Header: http.Header{"Content-Type": {"text/plain"}}}
		if strings.HasPrefix(test.body, "{") {
			resp.Header.Set("Content-Type", "application/json")
		}
		for range test.servers {
			resp.Header.Add("X-Kubernetes-PF-FlowSchema-UID", "uid")
		}
		method, path, write := strings.Cut(test.path, " ")
		if !write {
			method, path = "GET", test.path
		}
		if got := newCall(method, path).sourceOf(resp, []byte(test.body)); got != test.want {
			t.Errorf("%+v: got %d", test, got)
		}
	}
}

func TestWhichResourcesAreCustom(t *testing.T) {
	for resource, want := range map[string]bool{
		"/pods": false, "apps/deployments": false, "coordination.k8s.io/leases": false, "rbac.authorization.k8s.io/roles": false,
		"example.com/things": true, "gateway.networking.k8s.io/gateways": true, "metrics.k8s.io/pods": true, "cluster.x-k8s.io/machines": true,
	} {
		if got := (&request{resource: resource}).custom(); got != want {
			t.Errorf("%s: got %t", resource, got)
		}
	}
}

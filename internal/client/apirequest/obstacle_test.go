package apirequest

import (
	"testing"

	"github.com/apilb/apilb/internal/client/wire"
)

func TestWhichErrorsShowThatNothingWasDone(t *testing.T) {
	const corrupt = "StorageError: corrupt object, Code: 7, Key: /registry/pods/n/p, ResourceVersion: 0, AdditionalErrorMsg: "
	const untransformable = "data from the storage is not transformable revision=0: no matching key was found for the provided AES transformer"
	const (
		internal = "Internal error occurred: "
		webhook  = internal + `failed calling webhook "w": failed to call webhook: context deadline exceeded`
		refused  = "dial tcp 10.0.0.1:10250: connect: connection refused"
		exec     = internal + `error sending request: Post "https://10.0.0.1:10250/exec/n/p/c?command=ls": `
	)
	for name, row := range map[string]struct {
		line, message string
		want          Obstacle
	}{
		"a webhook that does not answer":      {"PUT " + pod, webhook, Webhook},
		"a denial that quotes that":           {"PUT " + pod, `admission webhook "w" denied the request: ` + webhook, NoObstacle},
		"a collection may be half deleted":    {"DELETE /api/v1/namespaces/n/pods", webhook, NoObstacle},
		"a conversion may follow the storing": {"PUT " + pod, internal + "conversion webhook for x failed: " + refused, NoObstacle},
		"a missing provider":                  {"PATCH " + pod, internal + "no matching prefix found", Decryption},
		"a missing key":                       {"PATCH " + pod, internal + "no matching key was found for the provided AES transformer", Decryption},
		"a missing key, in a write on 1.37":   {"PATCH " + pod, internal + untransformable, Decryption},
		"a missing key, in a get on 1.37":     {pod, internal + corrupt + untransformable, Decryption},
		"a missing key, in a list on 1.37":    {"/api/v1/pods", "failed to read one or more pods from the storage: " + corrupt + untransformable, Decryption},
		"a decoding may follow the storing":   {"PUT " + pod, internal + "object not decodable revision=9: no matching key was found", NoObstacle},
		"etcd may have stored it":             {"PATCH " + pod, "etcdserver: request timed out", NoObstacle},
		"an exec over SPDY":                   {"POST " + pod + "/exec", "error dialing backend: EOF", Dial},
		"an exec over WebSocket":              {pod + "/exec", exec + refused, Dial},
		"one that broke later":                {pod + "/exec", exec + "EOF", NoObstacle},
		"an aggregated API out of reach":      {"PUT " + pod, "error trying to reach service: " + refused, Dial},
		"one with no tunnel":                  {"PUT " + pod, "error trying to reach service: No agent available", Dial},
		"one that hung up":                    {"PUT " + pod, "error trying to reach service: read tcp 10.0.0.1:1->10.0.0.2:443: connection reset by peer", NoObstacle},
		"a pod's own words":                   {pod + "/proxy/x", "error trying to reach service: " + refused, NoObstacle},
	} {
		got := classify(row.line).ObstacleIn(row.message)
		if got != row.want {
			t.Errorf("%s: got %d, want %d", name, got, row.want)
		}
	}
}

func TestAnErrorsMessageMayHaveNoStatus(t *testing.T) {
	for _, body := range []Body{{wire.For("application/json"), []byte(`{"message":"why"}`)}, {nil, []byte("why")}} {
		if body.Message() != "why" {
			t.Errorf("%s: got %q", body.Data, body.Message())
		}
	}
}

func TestADescriptionNamesNoObject(t *testing.T) {
	for line, want := range map[string]string{
		"POST /api/v1/namespaces/n/configmaps":          "create configmaps",
		"PUT /apis/apps/v1/namespaces/n/deployments/d":  "update deployments.apps",
		"PATCH " + pod + "/status":                      "patch pods/status",
		pod + "/log":                                    "get pods/log",
		"/api/v1/secrets?fieldSelector=metadata.name=s": "list secrets",
		"/api/v1/secrets?watch":                         "watch secrets",
		"/apis/metrics.k8s.io/v1beta1":                  "get /apis/metrics.k8s.io/v1beta1",
	} {
		got := classify(line).Describe()
		if got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}

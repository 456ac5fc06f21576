package checks

import (
	"strings"
	"testing"
	"time"
)

func TestAFileIsReadAsKubectlWould(t *testing.T) {
	for _, text := range []string{
		"version: 1\nchecks:\n- {name: 7, get: '/api/v1/pods?limit=1', interval: 10s}\n" +
			"- name: b\n  create: /apis/apps/v1/namespaces/n/deployments\n  object: {spec: {paused: true, replicas: 3, x: '3'}}\n",
		`{"Version": "1", "Checks": [{"Name": "7", "GET": " /api/v1/pods?limit=1", "interval": "10s"},` +
			`{"name": "b", "create": "/apis/apps/v1/namespaces/n/deployments", "Object": {"spec":{"paused":true,"replicas":3,"x":"3"}}}]}`,
	} {
		got, err := Parse([]byte(text))
		if err != nil || len(got) != 2 {
			t.Fatalf("got %v and %v from %s", got, err, text)
		}
		if read := got[0]; read.name != "7" || read.path != "/api/v1/pods?limit=1" || read.every != 10*time.Second || read.object != nil {
			t.Errorf("got %+v", read)
		}
		if create := got[1]; create.path != "/apis/apps/v1/namespaces/n/deployments?dryRun=All" || create.api != "apps/v1" ||
			string(create.object) != `{"spec":{"paused":true,"replicas":3,"x":"3"}}` {
			t.Errorf("got %+v, with %s", create, create.object)
		}
	}
}

func TestReadsThatAreAllowed(t *testing.T) {
	for _, path := range []string{
		"/api/v1/namespaces/proxy/pods/exec/log?tailLines=1", "/api/v1/namespaces/n/services/proxy", "/.well-known/openid-configuration",
		"/apis/rbac.authorization.k8s.io/v1/clusterroles/system:node",
	} {
		if got, err := parseGet(path); err != nil || got != path {
			t.Errorf("%s: got %q, %v", path, got, err)
		}
	}
}

func TestBadFiles(t *testing.T) {
	one := func(fields string) string { return "version: 1\nchecks: [{name: a, " + fields + "}]" }
	create := func(path string) string { return one("object: {a: b}, create: '" + path + "'") }
	for text, want := range map[string]string{
		"":                                                     `start the file with "version: 1"`,
		"version: 2":                                           "version 2 is not known",
		"version: 1\nchecks: {name: a}":                        "must be a list",
		"version: 1\nchecks: [{get: /api}]":                    "checks[0]: name",
		one("get: /api}, {name: a, get: /api"):                 `checks[1]: name: "a" is given twice`,
		one("delete: /api"):                                    "unknown field",
		one("get: /api, create: /api/v1/pods"):                 "either get or create",
		one("get: /api, object: {a: b}"):                       "only a create",
		one("create: /api/v1/pods"):                            "a create needs one",
		one("get: /api, interval: 10"):                         "such as 10s",
		one("get: /api, interval: 1ms"):                        "from 1s to 1h",
		one("get: 'https://example/api'"):                      "not a plain path",
		one("get: //example/api"):                              "not a plain path",
		one("get: /api/v1/nodes/n/%70roxy"):                    "not a plain path",
		one("get: /api/v1/../v1/nodes"):                        "not a plain path",
		one("get: /api/v1/nodes/n/proxy/x"):                    "a watch, a stream or a proxy",
		one("get: '/api/v1/pods?watch=1'"):                     "a watch, a stream or a proxy",
		one("get: /api/v1/namespaces/n/pods/p/exec"):           "a watch, a stream or a proxy",
		create("/api/v1/pods?dryRun="):                         "not the path of a collection",
		create("/api/v1/pods#"):                                "not the path of a collection",
		create("/api/v1/namespaces/n?/pods"):                   "not the path of a collection",
		create("/api/v1/nodes/n/proxy"):                        "not the path of a collection",
		create("/api/v1/namespaces/n/serviceaccounts/s/token"): "not the path of a collection",
		"version: 1\nchecks:" + strings.Repeat("\n- {}", 17):   "the most is 16",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

package apirequest

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/wire"
)

func jsonBody(text string) Body { return Body{wire.For("application/json"), []byte(text)} }

func TestWhichWritesAreConditional(t *testing.T) {
	read, versioned := jsonBody(`{"metadata":{"resourceVersion":"7","uid":"u"}}`), jsonBody(`{"metadata":{"resourceVersion":"7"}}`)
	for name, row := range map[string]struct {
		line string
		body Body
		want bool
	}{
		"an update of what was read":      {"PUT " + pod, read, true},
		"an update of its status":         {"PUT " + pod + "/status", read, true},
		"an update of another part":       {"PUT " + pod + "/scale", read, false},
		"an update with no UID":           {"PUT " + pod, versioned, false},
		"an update from version 0":        {"PUT " + pod, jsonBody(`{"metadata":{"resourceVersion":"0","uid":"u"}}`), false},
		"an update that cannot be read":   {"PUT " + pod, jsonBody(`{`), false},
		"a patch with a version":          {"PATCH " + pod, versioned, true},
		"a patch with none":               {"PATCH " + pod, jsonBody(`{"spec":{}}`), false},
		"an apply":                        {"PATCH " + pod, Body{wire.For("application/apply-patch+yaml"), read.Data}, false},
		"a delete of one UID":             {"DELETE " + pod, jsonBody(`{"preconditions":{"uid":"u"}}`), true},
		"a delete with an empty UID":      {"DELETE " + pod, jsonBody(`{"preconditions":{"uid":""}}`), false},
		"a delete with only a version":    {"DELETE " + pod, jsonBody(`{"preconditions":{"resourceVersion":"7"}}`), false},
		"a delete with no preconditions":  {"DELETE " + pod, jsonBody(`{}`), false},
		"a delete of a whole collection":  {"DELETE /api/v1/pods", jsonBody(`{"preconditions":{"uid":"u"}}`), false},
		"a create, whatever it may carry": {"POST " + pod, read, false},
	} {
		if classify(row.line).Conditional(row.body) != row.want {
			t.Errorf("%s: want %t", name, row.want)
		}
	}
}

func TestWhichVersionAWriteMade(t *testing.T) {
	for name, row := range map[string]struct{ method, answer, want string }{
		"an update":                     {"PUT", `{"metadata":{"resourceVersion":"7"}}`, "7"},
		"a delete":                      {"DELETE", `{"metadata":{"resourceVersion":"7"}}`, ""},
		"an update that may delete":     {"PUT", `{"metadata":{"resourceVersion":"7","deletionTimestamp":"2026-01-01T00:00:00Z"}}`, ""},
		"an answer that cannot be read": {"PUT", `{`, ""},
	} {
		got := classify(row.method + " " + pod).WrittenVersion(jsonBody(row.answer))
		if got != row.want {
			t.Errorf("%s: got %q, want %q", name, got, row.want)
		}
	}
}

func TestWhenAStoredLeaseShowsThatARenewalWasApplied(t *testing.T) {
	const (
		lease = "/apis/coordination.k8s.io/v1/namespaces/n/leases/l"
		sent  = `{"metadata":{"resourceVersion":"7"},"spec":{"holderIdentity":"me","renewTime":"2026-01-01T00:00:00.000001Z"}}`
	)
	with := func(from, to string) string { return strings.Replace(sent, from, to, 1) }
	for name, row := range map[string]struct{ line, sent, stored, want string }{
		"the same at a later version": {"PUT " + lease, sent, with(`"7"`, `"8","managedFields":[{"manager":"m"}]`), "applied"},
		"another holder":              {"PUT " + lease, sent, with(`"me"`, `"you"`), "unknown"},
		"another microsecond":         {"PUT " + lease, sent, with("01Z", "02Z"), "unknown"},
		"one that cannot be read":     {"PUT " + lease, sent, "{", "unknown"},
		"it names no holder":          {"PUT " + lease, with("holderIdentity", "x"), sent, "no renewal"},
		"it names no time":            {"PUT " + lease, with("renewTime", "x"), sent, "no renewal"},
		"a dry run":                   {"PUT " + lease + "?dryRun=All", sent, sent, "no renewal"},
		"a patch":                     {"PATCH " + lease, sent, sent, "no renewal"},
		"another resource":            {"PUT " + pod, sent, sent, "no renewal"},
	} {
		got, renewal := "unknown", classify(row.line).Renewal(jsonBody(row.sent))
		if renewal == nil {
			got = "no renewal"
		} else if renewal.Is(jsonBody(row.stored)) {
			got = "applied"
		}
		if got != row.want {
			t.Errorf("%s: got %s, want %s", name, got, row.want)
		}
	}
}

func TestWhatKeepsAResource(t *testing.T) {
	discovery := metav1.APIResourceList{APIResources: []metav1.APIResource{{Name: "stored", StorageVersionHash: "h"}, {Name: "computed"}}}
	for name, want := range map[string]Backend{"stored": Registry, "computed": Unknown, "absent": Missing} {
		got := BackendOf(discovery, name)
		if got != want {
			t.Errorf("%s: got %d, want %d", name, got, want)
		}
	}
}

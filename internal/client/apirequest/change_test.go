package apirequest

import (
	"net/http"
	"strings"
	"testing"
)

const pods = "/api/v1/namespaces/n/pods"

func TestWhatAWriteChanges(t *testing.T) {
	const named, versioned, read = `{"metadata":{"name":"p"}}`, `{"metadata":{"resourceVersion":"7"}}`, `{"metadata":{"resourceVersion":"7","uid":"u"}}`
	p, all := Target{"/pods", "n", "p"}, Target{"/pods", "n", ""}
	for name, row := range map[string]struct {
		line, body string
		want       Change
	}{
		"a patch":                         {"PATCH " + pod, `{}`, Change{p, false, Overwrites}},
		"a patch of the status":           {"PATCH " + pod + "/status", `{}`, Change{p, false, Overwrites}},
		"a patch in another API version":  {"PATCH /api/v2/namespaces/n/pods/p", `{}`, Change{p, false, Overwrites}},
		"a patch with a version":          {"PATCH " + pod, versioned, Change{p, false, Harmless}},
		"a patch of a node":               {"PATCH /api/v1/nodes/a", `{}`, Change{Target{"/nodes", "", "a"}, false, Overwrites}},
		"an update of what was read":      {"PUT " + pod, read, Change{p, false, Harmless}},
		"an update with no UID":           {"PUT " + pod, versioned, Change{p, false, Revives}},
		"an update with no version":       {"PUT " + pod, named, Change{p, false, Overwrites}},
		"an update that cannot be read":   {"PUT " + pod, `{`, Change{p, false, Overwrites}},
		"a create with a name":            {"POST " + pods, named, Change{p, false, Revives}},
		"a create with a generated name":  {"POST " + pods, `{"metadata":{"generateName":"p"}}`, Change{}},
		"a binding":                       {"POST " + pod + "/binding", named, Change{p, false, Overwrites}},
		"an eviction":                     {"POST " + pod + "/eviction", named, Change{p, true, Overwrites}},
		"a delete":                        {"DELETE " + pod, `{}`, Change{p, true, Overwrites}},
		"a delete of a collection":        {"DELETE " + pods, `{}`, Change{all, true, Overwrites}},
		"a dry run":                       {"PATCH " + pod + "?dryRun=All", `{}`, Change{}},
		"a token":                         {"POST /api/v1/namespaces/n/serviceaccounts/s/token", `{}`, Change{}},
		"an exec":                         {"POST " + pod + "/exec", ``, Change{}},
		"a GET of an unknown subresource": {pod + "/restart", ``, Change{}},
		"a path that names no resource":   {"PUT /debug/flags/v", `4`, Change{}},
	} {
		got := classify(row.line).Change(jsonBody(row.body))
		if got != row.want {
			t.Errorf("%s: got %+v, want %+v", name, got, row.want)
		}
	}
}

// An apiserver takes a delete's options from its body if it has one, and client-go puts them there.
func TestADeleteIsADryRunIfItsBodySaysSo(t *testing.T) {
	for name, row := range map[string]struct {
		line, body string
		want       Harm
	}{
		"in the body":                 {"DELETE " + pod, `{"dryRun":["All"]}`, Harmless},
		"in the query, with no body":  {"DELETE " + pod + "?dryRun=All", ``, Harmless},
		"in the query, beside a body": {"DELETE " + pod + "?dryRun=All", `{}`, Overwrites},
	} {
		got := classify(row.line).Change(jsonBody(row.body)).Late
		if got != row.want {
			t.Errorf("%s: got %d, want %d", name, got, row.want)
		}
	}
}

func TestWhatALateWriteCouldUndo(t *testing.T) {
	p, all := Target{"/pods", "n", "p"}, Target{"/pods", "n", ""}
	patch, create, update := Change{p, false, Overwrites}, Change{p, false, Revives}, Change{p, false, Harmless}
	remove, removeAll := Change{p, true, Overwrites}, Change{all, true, Overwrites}
	for name, row := range map[string]struct {
		late, later Change
		want        bool
	}{
		"a patch, a conditional update":       {patch, update, true},
		"a patch, a delete of the collection": {patch, removeAll, true},
		"a delete of the collection, a patch": {removeAll, patch, true},
		"a patch, another object":             {patch, Change{Target: Target{"/pods", "n", "q"}}, false},
		"a patch, another namespace":          {patch, Change{Target: Target{"/pods", "m", "p"}}, false},
		"a patch, another resource":           {patch, Change{Target: Target{"/secrets", "n", "p"}}, false},
		"a patch, what changes no object":     {patch, Change{}, false},
		"a create, a delete":                  {create, remove, true},
		"a create, a patch":                   {create, patch, false},
		"a conditional update, a delete":      {update, remove, false},
	} {
		if row.late.CouldUndo(row.later) != row.want {
			t.Errorf("%s: want %t", name, row.want)
		}
	}
}

func TestWhichWritesNeedTheirBody(t *testing.T) {
	for want, lines := range map[bool][]string{
		true: {
			"POST " + pods, "PUT " + pod, "PATCH " + pod + "/status", "DELETE " + pod, "DELETE " + pods, "POST " + pod + "/binding",
			"POST " + pod + "/eviction", "PUT /api/v1/namespaces/n/finalize", "POST /api/v1/namespaces/n/serviceaccounts/s/token",
		},
		false: {pod, "OPTIONS " + pod, "POST " + pod + "/exec", "POST " + pod + "/proxy/x", "PUT " + pod + "/restart", "PUT /debug/flags/v"},
	} {
		for _, line := range lines {
			if classify(line).NeedsBody() != want {
				t.Errorf("%s: want %t", line, want)
			}
		}
	}
}

func TestAReviewIsAReadIfItCanBeSentAgain(t *testing.T) {
	const authentication, authorization = "/apis/authentication.k8s.io/v1/", "/apis/authorization.k8s.io/v1/"
	for name, row := range map[string]struct {
		method, path string
		replayable   bool
		want         Class
	}{
		"a token review":           {http.MethodPost, authentication + "tokenreviews", true, Get},
		"an access review":         {http.MethodPost, authorization + "subjectaccessreviews", true, Get},
		"one in a namespace":       {http.MethodPost, authorization + "namespaces/n/localsubjectaccessreviews", true, Get},
		"one whose body is a pipe": {http.MethodPost, authentication + "tokenreviews", false, Write},
		"another method":           {http.MethodPut, authentication + "tokenreviews", true, Write},
		"another resource":         {http.MethodPost, authentication + "tokens", true, Write},
		"a custom resource":        {http.MethodPost, "/apis/example.com/v1/codereviews", true, Write},
	} {
		req, _ := http.NewRequestWithContext(t.Context(), row.method, row.path, strings.NewReader("{}"))
		if !row.replayable {
			req.GetBody = nil
		}
		got := Classify(req, row.path).Class
		if got != row.want {
			t.Errorf("%s: got %d, want %d", name, got, row.want)
		}
	}
}

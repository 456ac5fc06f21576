package apirequest

import (
	"net/http"
	"strings"
	"testing"
)

func TestWhereAnAnswerComesFrom(t *testing.T) {
	const (
		webhook = `{"code":400,"message":"admission webhook \"w\" denied the request"}`
		shed    = "Too many requests, please try again later."
	)
	for name, row := range map[string]struct {
		line string
		code int
		body string
		// servers is how many the answer came through.
		servers int
		want    Source
	}{
		"a success":                         {pod, 200, "", 1, OwnStorage},
		"a 404 that names the object":       {pod, 404, `{"code":404,"details":{"name":"p"}}`, 1, OwnStorage},
		"a conflict":                        {pod, 409, `{"code":409}`, 1, OwnStorage},
		"an invalid object":                 {pod, 422, `{"code":422}`, 1, AnyServer},
		"an unknown caller":                 {pod, 401, `{"code":401}`, 0, OwnCaches},
		"a forbidden read":                  {pod, 403, `{"code":403,"details":{"name":"p"}}`, 1, OwnCaches},
		"a 404 that names no object":        {pod, 404, `{"code":404,"details":{}}`, 1, OwnCaches},
		"a 404 in plain text":               {pod, 404, "404 page not found", 1, OwnCaches},
		"a 404 that cannot be read":         {pod, 404, `{"details":{"name":"p"},`, 1, OwnCaches},
		"a write that the authorizer stops": {"PUT " + pod, 403, `{"code":403,"message":"pods \"p\" is forbidden: User \"u\" cannot update"}`, 1, OwnCaches},
		"a write that admission stops":      {"PUT " + pod, 403, `{"code":403,"message":"pods \"p\" is forbidden: exceeded quota"}`, 1, Admission},
		"a webhook's 403":                   {pod, 403, webhook, 1, Admission},
		"a webhook's 429":                   {pod, 429, webhook, 1, Admission},
		"a webhook's 500":                   {pod, 500, webhook, 1, Admission},
		"a policy's 401":                    {"PUT " + pod, 401, `{"code":401,"message":"pods \"p\" is forbidden: ValidatingAdmissionPolicy 'x' denied request"}`, 1, Admission},
		"a cache that is starting":          {pod, 429, `{"code":429,"message":"storage is (re)initializing"}`, 1, AnyServer},
		"a server that sheds":               {pod, 429, shed, 1, OwnLoad},
		"an aggregated API that sheds":      {pod, 429, shed, 2, AnyServer},
		"an aggregated API's success":       {pod, 200, "", 2, AnyServer},
		"a disruption budget":               {pod + "/eviction", 429, "", 1, AnyServer},
		"a pod's own 403":                   {pod + "/proxy/x", 403, "", 1, AnyServer},
		"an exec's 404":                     {"POST " + pod + "/exec", 404, "", 1, AnyServer},
		"a timeout":                         {pod, 504, `{"code":504}`, 1, Unclear},
		"a 503 in plain text":               {pod, 503, "service unavailable", 1, Unclear},
	} {
		resp := &http.Response{StatusCode: row.code, Header: http.Header{"Content-Type": {"text/plain"}}}
		if strings.HasPrefix(row.body, "{") {
			resp.Header.Set("Content-Type", "application/json")
		}
		for range row.servers {
			resp.Header.Add("X-Kubernetes-PF-FlowSchema-UID", "uid")
		}
		got := classify(row.line).SourceOf(resp, []byte(row.body))
		if got != row.want {
			t.Errorf("%s: got %d, want %d", name, got, row.want)
		}
	}
}

func TestACompressedBodyHasNoFormat(t *testing.T) {
	if FormatOf(http.Header{"Content-Type": {"application/json"}, "Content-Encoding": {"gzip"}}) != nil {
		t.Error("it would be looked into")
	}
}

func TestWhichStageDenied(t *testing.T) {
	for code, want := range map[int]Stage{401: Authentication, 403: Authorization, 404: Routing} {
		if DeniedAt(code) != want {
			t.Errorf("%d: got %d, want %d", code, DeniedAt(code), want)
		}
	}
}

package checks

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/server/health"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Custom is one of the operator's own checks. Only Parse makes one, so none can store anything.
type Custom struct {
	name  string
	every time.Duration
	// path has the query, which for a create asks for a dry run.
	path string
	// object and the group version of its collection are set for a create.
	object []byte
	api    string
}

func (s *Set) customChecks(apis *registry) (all []health.Check) {
	for _, c := range s.custom {
		failure := fmt.Sprintf("fails the check %q: ", c.name)
		all = append(all, health.Check{
			Name: "check " + c.name, Kind: apilbv1.ProblemKind_PROBLEM_KIND_CHECK, Every: c.every, Late: failure + "it is not answered",
			Run: func(ctx context.Context, hostPort string) health.Result {
				result := health.Result{Failure: c.unsafe(apis), Advisory: true}
				if result.Failure == "" {
					result = c.judge(s.ask(ctx, hostPort, c.path, c.object))
				}
				if result.Failure != "" {
					result.Failure = failure + result.Failure
				}
				return result
			},
		})
	}
	return all
}

// unsafe says why a create must not be sent, or returns "". An aggregated API is free to ignore dryRun.
func (c Custom) unsafe(apis *registry) string {
	switch {
	case c.object == nil, c.api == "v1", apis != nil && apis.local[c.api]:
		return ""
	case apis == nil:
		return "it is not run until xds-server can list the APIServices"
	default:
		return "it is not run, since " + c.api + " is aggregated or unknown, and might ignore a dry run"
	}
}

func (c Custom) judge(a answer) health.Result {
	switch {
	case a.succeeded(), c.object != nil && a.status == http.StatusConflict:
		return health.Result{}
	case a.status == 0, a.status == http.StatusUnauthorized, a.status == http.StatusTooManyRequests:
		return passIf(false)
	}
	// A refusal is an answer. A server that cannot reach a fail-open webhook admits what the others refuse, and must not get their clients.
	refused := a.status < http.StatusInternalServerError && a.status != http.StatusNotFound || a.says("denied the request")
	return health.Result{Failure: a.describe(), Advisory: refused}
}

var failedWebhook = regexp.MustCompile(`failed calling webhook "[\w.-]{1,253}"`)

// describe leaves out the server's own message, which may vary or quote an object, and would be sent to every client.
func (a answer) describe() string {
	text := fmt.Sprintf("status %d %s", a.status, http.StatusText(a.status))
	var status metav1.Status
	if json.Unmarshal(a.body, &status) == nil {
		if webhook := failedWebhook.FindString(status.Message); webhook != "" {
			return text + ", " + webhook
		}
	}
	return text
}

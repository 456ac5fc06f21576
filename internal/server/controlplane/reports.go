package controlplane

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	// reportLife outlasts the ten minutes within which a client repeats a report that still holds.
	reportLife = 15 * time.Minute
	// maxReports bounds what clients can add to one server's status, and so to the history.
	maxReports = 5
)

// reportedCauses are the failovers that show a problem of the server's. Each format takes the kind of request.
var reportedCauses = map[string]string{
	"failing": "fails %s that another server serves, say its clients",
	"webhook": "cannot call an admission webhook for %s, say its clients",
	"stale":   "sends no events for %s that another server has, say its clients",
}

var validRequest = regexp.MustCompile(`^[a-z]{1,20} [a-z0-9/][a-z0-9./-]{0,127}$`)

// quoteRequest returns a client's text only if it is a verb and a resource or path.
func quoteRequest(request string) string {
	if !validRequest.MatchString(request) {
		return "requests"
	}
	return `"` + request + `"`
}

// reports holds what clients say that each server cannot do. The zero value is empty, and safe for concurrent use.
type reports struct {
	mu sync.Mutex
	// byServer has when each detail was last reported.
	byServer map[string]map[string]time.Time
}

// holds reports whether a report is recent, and of the server's present process. No restart goes by without its being unhealthy.
func holds(now, reported time.Time, s server) bool {
	return now.Sub(reported) < reportLife && reported.After(s.lastUnhealthy)
}

// add takes a report on one of the servers.
func (r *reports) add(now time.Time, servers []server, name, cause, request string, at time.Time) {
	s, known := find(servers, name)
	if !known || reportedCauses[cause] == "" || !holds(now, at, s) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	current := map[string]map[string]time.Time{name: {}}
	for _, s := range servers {
		if details := r.byServer[s.Name]; details != nil {
			maps.DeleteFunc(details, func(_ string, reported time.Time) bool { return !holds(now, reported, s) })
			current[s.Name] = details
		}
	}
	r.byServer = current
	details, detail := current[name], fmt.Sprintf(reportedCauses[cause], quoteRequest(request))
	if last, repeated := details[detail]; at.After(last) && (repeated || len(details) < maxReports) {
		details[detail] = at
	}
}

func (r *reports) problems(now time.Time, s server) (all []*apilbv1.Problem) {
	r.mu.Lock()
	defer r.mu.Unlock()
	details := r.byServer[s.Name]
	for _, detail := range slices.Sorted(maps.Keys(details)) {
		if holds(now, details[detail], s) {
			all = append(all, &apilbv1.Problem{Kind: apilbv1.ProblemKind_PROBLEM_KIND_REPORTED, Detail: detail})
		}
	}
	return all
}

// Package readyz reads an apiserver's answer to GET /readyz.
package readyz

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/detector"
)

// MaxBody is as much of the answer as is worth reading.
const MaxBody = 16 << 10

// etcdChecks name those that wait for etcd. A server ignores names that it
// lacks, and few have more than two further etcds, such as one for events.
var etcdChecks = []string{"etcd", "etcd-readiness", "etcd-override-0", "etcd-override-readiness-0", "etcd-override-1", "etcd-override-readiness-1"}

// Path returns the path and query that put a question, without the given checks. Only Ready waits for etcd.
func Path(q detector.Question, without ...string) string {
	if q != detector.Ready {
		without = slices.Concat(without, etcdChecks)
	}
	return (&url.URL{Path: "/readyz", RawQuery: url.Values{"exclude": without}.Encode()}).String()
}

// Result is what the answer says.
type Result struct {
	// Ready is false only if the server said so. A refusal to answer, such as
	// 401 for an expired token, is nothing against the server.
	Ready bool
	// NoStorage means that the server has lost etcd.
	NoStorage bool
	// Reason names the checks that failed.
	Reason string
}

var failedCheck = regexp.MustCompile(`(?m)^\[-\]([\w./-]{1,64}) failed`)

// startup is longer than a server takes to load its RBAC rules.
const startup = 20 * time.Second

// Reader reads one user's answers from one cluster. The zero value is ready,
// and safe for concurrent use.
type Reader struct {
	// forbidden is when the present run of 403s began, in Unix nanoseconds, or zero.
	forbidden atomic.Int64
}

// Parse reads the status and the body. Every user may read /readyz, but a
// server that is starting forbids everything. If 403 is all that the cluster
// ever says, that is its policy instead.
func (r *Reader) Parse(status int, body []byte) Result {
	switch status {
	case http.StatusOK:
		r.forbidden.Store(0)
	case http.StatusForbidden:
		r.forbidden.CompareAndSwap(0, time.Now().UnixNano())
		if time.Since(time.Unix(0, r.forbidden.Load())) < startup {
			return Result{Reason: "/readyz is forbidden, as on a server that is starting"}
		}
	}
	if status < http.StatusInternalServerError {
		return Result{Ready: true}
	}
	var failed []string
	for _, match := range failedCheck.FindAllSubmatch(body, 3) {
		failed = append(failed, string(match[1]))
	}
	if len(failed) == 0 {
		return Result{Reason: fmt.Sprintf("/readyz answered %d", status)}
	}
	return Result{
		NoStorage: slices.ContainsFunc(failed, func(name string) bool { return strings.HasPrefix(name, "etcd") }),
		Reason:    "/readyz failed: " + strings.Join(failed, ", "),
	}
}

// Fault reads and closes a response, and returns it as a ping's result.
func (r *Reader) Fault(resp *http.Response) (detector.Fault, string) {
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, MaxBody)) // The status alone will do.
	switch result := r.Parse(resp.StatusCode, body); {
	case result.Ready:
		return detector.None, ""
	case result.NoStorage:
		return detector.NoStorage, result.Reason
	default:
		return detector.Unready, result.Reason
	}
}

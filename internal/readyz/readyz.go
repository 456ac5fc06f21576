// Package readyz reads an apiserver's answer to GET /readyz.
package readyz

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/apilb/apilb/internal/pool"
)

// MaxBody is as much of the answer as is worth reading.
const MaxBody = 16 << 10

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

// Parse reads the status and the body.
func Parse(status int, body []byte) Result {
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
		NoStorage: slices.Contains(failed, "etcd") || slices.Contains(failed, "etcd-readiness"),
		Reason:    "/readyz failed: " + strings.Join(failed, ", "),
	}
}

// Fault reads and closes a response, and returns it as a ping's result.
func Fault(resp *http.Response) (pool.Fault, string) {
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, MaxBody)) // The status alone will do.
	switch result := Parse(resp.StatusCode, body); {
	case result.Ready:
		return pool.None, ""
	case result.NoStorage:
		return pool.NoStorage, result.Reason
	default:
		return pool.Unready, result.Reason
	}
}

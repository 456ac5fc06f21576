// Package readyz reads an apiserver's answer to GET /readyz.
package readyz

import (
	"bytes"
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

// kmsChecks name those that ask a KMS plugin. No ping includes them, for two reasons. A server repeats
// a pass for KMSPassLife, so a fault that all share would seem to be that of each in turn. And if a ping gave
// up on a slow plugin, the server would repeat that as a failure to everyone.
var kmsChecks = []string{"kms-providers", "kms-provider-0", "kms-provider-1", "kms-provider-2", "kms-provider-3"}

// KMSPassLife is how long a server repeats a pass of its KMS checks without asking the plugin.
const KMSPassLife = 20 * time.Second

// Path returns the path and query that put a question, without the given checks. Only Ready waits for etcd, and none for KMS.
func Path(q detector.Question, without ...string) string {
	if q != detector.Ready {
		without = slices.Concat(without, etcdChecks)
	}
	return excluding(slices.Concat(without, kmsChecks))
}

// KMSPath returns the path and query that include the checks of KMS. FailsKMS reads the answer.
func KMSPath() string { return excluding(etcdChecks) }

// FailsKMS reports whether the body of an answer names a failed check of KMS.
func FailsKMS(body []byte) bool { return bytes.Contains(body, []byte("[-]kms-provider")) }

func excluding(checks []string) string {
	return (&url.URL{Path: "/readyz", RawQuery: url.Values{"exclude": checks}.Encode()}).String()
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

// Fault reads and closes an answer. A refusal to answer, such as 401 for an expired token,
// is nothing for or against the server. But every user may read /readyz, and a server that is
// starting forbids everything. If 403 is all that the cluster ever says, that is its policy instead.
func (r *Reader) Fault(resp *http.Response) (fault detector.Fault, detail string) {
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, MaxBody)) // The status alone will do.
	switch resp.StatusCode {
	case http.StatusOK:
		r.forbidden.Store(0)
		return detector.None, ""
	case http.StatusForbidden:
		r.forbidden.CompareAndSwap(0, time.Now().UnixNano())
		if time.Since(time.Unix(0, r.forbidden.Load())) < startup {
			return detector.Unready, "/readyz is forbidden, as on a server that is starting"
		}
	}
	if resp.StatusCode < http.StatusInternalServerError {
		return detector.Inconclusive, ""
	}
	fault = detector.Unready
	var failed []string
	for _, match := range failedCheck.FindAllStringSubmatch(string(body), 3) {
		failed = append(failed, match[1])
		if strings.HasPrefix(match[1], "etcd") {
			fault = detector.NoStorage
		}
	}
	if len(failed) == 0 {
		return fault, fmt.Sprintf("/readyz answered %d", resp.StatusCode)
	}
	return fault, "/readyz failed: " + strings.Join(failed, ", ")
}

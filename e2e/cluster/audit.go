package cluster

import (
	"bytes"
	"encoding/json"
	"os"
	"time"
)

// auditPolicy leaves out the apiserver's own requests, the harness's and health checks. It names
// no user to include, since a request whose credentials were rejected has none.
const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- {level: None, userGroups: ["system:masters"]}
- {level: None, nonResourceURLs: ["/readyz*", "/livez*", "/healthz*"]}
- {level: Metadata}
`

// Audited is a request that a server has answered.
type Audited struct {
	UserAgent string
	Received  time.Time
	Code      int
}

// Audit returns the requests whose User-Agent starts with a prefix. Unlike anything that a
// client can count, it shows the repeats of a proxy. It needs StartWithDependencies.
func (s *APIServer) Audit(t T, prefix string) (requests []Audited) {
	t.Helper()
	// A long-running request has an event for its start and one for its end.
	seen, marker := map[string]bool{}, []byte(`"userAgent":"`+prefix)
	for line := range bytes.Lines(Value(os.ReadFile(s.needs(t).auditLog))(t)) {
		if !bytes.Contains(line, marker) || !bytes.HasSuffix(line, []byte("\n")) {
			continue
		}
		var event struct {
			AuditID, UserAgent       string
			RequestReceivedTimestamp time.Time
			ResponseStatus           struct{ Code int }
		}
		Must(t, json.Unmarshal(line, &event))
		if !seen[event.AuditID] {
			seen[event.AuditID] = true
			requests = append(requests, Audited{event.UserAgent, event.RequestReceivedTimestamp, event.ResponseStatus.Code})
		}
	}
	return requests
}

// Package survey finds how a cluster's apiservers differ from each other, and whether the probe's
// read must queue on them. What it finds is for operators, and changes no server's health.
package survey

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	"k8s.io/apimachinery/pkg/version"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/server/health"
)

const (
	// keysPath lists the public keys by which a server verifies ServiceAccount tokens. So a caller
	// who has only a certificate can still tell that a server would reject others' tokens. The keys
	// are compared only if the caller may get this path, and --service-account-issuer is an https URL.
	keysPath = "/openid/v1/jwks"
	// startedPath is small, unlike /metrics, and has startedHeader too.
	startedPath   = "/metrics/slis"
	startedHeader = "Process-Start-Time-Unix"

	timeout = 3 * time.Second
	maxBody = 1 << 20
)

// answer is a yes or a no, if the server gave one.
type answer uint8

const (
	unknown answer = iota
	yes
	no
)

func answerOf(holds bool) answer {
	if holds {
		return yes
	}
	return no
}

// facts are what one server told. A zero field is one that it did not.
type facts struct {
	version string
	// started is when the process started that told all the rest.
	started time.Time
	// keys are the IDs of its ServiceAccount keys, and apis its built-in API group versions. Both are sorted.
	keys, apis []string
	// accepts is of the caller's credentials, and exempt of the probe's read.
	accepts, exempt answer
}

// Survey is what the servers told one caller. The zero value is of no servers.
type Survey struct{ byAddress map[string]facts }

// Take asks the servers, all at once.
func Take(ctx context.Context, direct *health.Direct, addresses []string) Survey {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	all := make([]facts, len(addresses))
	var asking sync.WaitGroup
	for i, hostPort := range addresses {
		asking.Go(func() { all[i] = ask(func(path string) reply { return get(ctx, direct, hostPort, path) }) })
	}
	asking.Wait()
	s := Survey{map[string]facts{}}
	for i, f := range all {
		if f.accepts != unknown {
			s.byAddress[addresses[i]] = f
		}
	}
	return s
}

func ask(get func(path string) reply) facts {
	live := get(readyz.Path(detector.Live))
	switch live.status {
	case http.StatusUnauthorized:
		return facts{accepts: no}
	case 0:
		return facts{}
	}
	first := startedIn(get(startedPath))
	f := facts{accepts: yes, version: versionIn(get("/version")), keys: keysIn(get(keysPath))}
	// Every cluster exempts /readyz. Comparing with it needs no leave to read the priority levels.
	if read := get(health.ReadPath); read.status != 0 && read.status != http.StatusUnauthorized {
		f.exempt = answerOf(read.priorityLevel == live.priorityLevel)
	}
	f.apis = apisIn(get(apisPath))
	// The answers are known to be of one process only if it was there before and after them.
	switch last := startedIn(get(startedPath)); {
	case first.Equal(last):
		f.started = first
	case !first.IsZero() && !last.IsZero():
		return facts{}
	}
	return f
}

// reply is the zero value if there was none.
type reply struct {
	status int
	// priorityLevel is empty if priority and fairness is off.
	priorityLevel string
	// started is the text of startedHeader.
	started string
	// body is nil unless the status is 200.
	body []byte
}

func get(ctx context.Context, direct *health.Direct, hostPort, path string) reply {
	resp, err := direct.Get(ctx, hostPort, path)
	if err != nil {
		return reply{}
	}
	defer resp.Body.Close()
	r := reply{
		status: resp.StatusCode, started: resp.Header.Get(startedHeader),
		priorityLevel: resp.Header.Get(flowcontrolv1.ResponseHeaderMatchedPriorityLevelConfigurationUID),
	}
	if body, err := io.ReadAll(io.LimitReader(resp.Body, maxBody)); err == nil && r.status == http.StatusOK {
		r.body = body
	}
	return r
}

func versionIn(r reply) string {
	var v version.Info
	if json.Unmarshal(r.body, &v) != nil {
		return ""
	}
	// A provider's build may give its minor version as "34+".
	if v.EmulationMinor != "" && strings.TrimSuffix(v.EmulationMinor, "+") != strings.TrimSuffix(v.Minor, "+") {
		return fmt.Sprintf("%s as %s.%s", v.GitVersion, v.EmulationMajor, v.EmulationMinor)
	}
	return v.GitVersion
}

func startedIn(r reply) time.Time {
	// The limit keeps it within the years that a Timestamp can hold.
	seconds, err := strconv.ParseUint(r.started, 10, 36)
	if err != nil {
		return time.Time{}
	}
	return time.Unix(int64(seconds), 0)
}

func keysIn(r reply) []string {
	var set struct {
		Keys []struct {
			ID string `json:"kid"`
		} `json:"keys"`
	}
	if json.Unmarshal(r.body, &set) != nil {
		return nil
	}
	var ids []string
	for _, key := range set.Keys {
		ids = append(ids, key.ID)
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

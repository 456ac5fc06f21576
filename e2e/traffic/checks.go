package traffic

import (
	"errors"
	"fmt"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
)

// These tell a client that moved from one that waited for the fault to end. They are no measure of speed: a move takes under a second.
const (
	// MaxWait is the longest that a read may take, and that an informer may be behind etcd.
	MaxWait = 5 * time.Second
	// UnhedgedWait replaces MaxWait where only a periodic check can find the fault: behind a sidecar that passes
	// TLS through, and for a client that only watches and has no control plane. client-go alone takes 45 s or more.
	UnhedgedWait = 20 * time.Second
)

// Allowing returns the history with another bound than MaxWait, for a scenario in which waiting is right.
func (h History) Allowing(wait time.Duration) History {
	h.maxWait = wait
	return h
}

// check is one way to break a promise.
type check struct {
	name string
	// evidence is empty if the promise was kept.
	evidence func(Summary) string
}

func times(count int) string {
	if count == 0 {
		return ""
	}
	return fmt.Sprint(count)
}

func (s Summary) tooLong(wait time.Duration) string {
	if wait <= s.maxWait {
		return ""
	}
	return fmt.Sprintf("for %v, and %v is allowed", wait.Round(time.Millisecond), s.maxWait)
}

var checks = []check{
	{"reads failed", func(s Summary) string { return times(s.FailedReads) }},
	{"a read stalled", func(s Summary) string { return s.tooLong(s.Stall) }},
	{"reads went back in time", func(s Summary) string { return times(s.Backwards) }},
	{"writes were applied twice", func(s Summary) string { return times(s.Twice) }},
	{"acknowledged writes were lost", func(s Summary) string { return times(s.Lost) }},
	{"writes were applied, and failed without saying that their outcome is unknown", func(s Summary) string { return times(s.UnexplainedWrites) }},
	{"objects stepped back", func(s Summary) string { return times(s.SteppedBack) }},
	{"lease renewals failed", func(s Summary) string { return times(s.Kinds[Renewal].Failed) }},
	{"uses of a fresh RoleBinding failed", func(s Summary) string { return times(s.Kinds[FreshBinding].Failed) }},
	{"uses of a fresh CRD failed", func(s Summary) string { return times(s.Kinds[FreshCRD].Failed) }},
	{"an informer was stale", func(s Summary) string { return s.tooLong(s.Behind) }},
	{"relists", func(s Summary) string { return times(s.Relists) }},
	{"events were missed", func(s Summary) string { return times(s.Missed) }},
	{"events were repeated", func(s Summary) string { return times(s.Repeated) }},
	{"there was no traffic to judge", func(s Summary) string {
		if s.Reads+len(s.Kinds) > 0 || s.Age > 0 {
			return ""
		}
		return "no read, update or event"
	}},
}

// Checks names all that Broken can report.
func Checks() (names []string) {
	for _, c := range checks {
		names = append(names, c.name)
	}
	return names
}

// Broken returns the promises that the summary shows broken, or nil.
func (s Summary) Broken() error {
	var broken []error
	for _, c := range checks {
		if evidence := c.evidence(s); evidence != "" {
			broken = append(broken, errors.New(c.name+": "+evidence))
		}
	}
	if len(broken) > 0 && s.FirstError != "" {
		broken = append(broken, errors.New("first error: "+s.FirstError))
	}
	return errors.Join(broken...)
}

// Keeps fails the test if any of the groups broke a promise.
func (h History) Keeps(t cluster.T, groups ...string) {
	t.Helper()
	for _, group := range groups {
		if err := h.Judge(group).Broken(); err != nil {
			t.Errorf("%s: %v", group, err)
		}
	}
}

package halfworking

import (
	"cmp"
	"fmt"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
)

// Outcome is what one contender's clients suffered since some moment.
type Outcome struct {
	Clients, Calls, Failed int
	// Stranded counts the clients whose last ten calls all failed, and Failing those of which any of the ten did.
	Stranded, Failing int
	// LastFailure is how long after that moment the last call failed, which is the time that the clients took to leave.
	LastFailure time.Duration
	// Err is one of the failures.
	Err error
}

func (o Outcome) String() string {
	text := fmt.Sprintf("%d of %d clients stranded, %d of %d calls failed", o.Stranded, o.Clients, o.Failed, o.Calls)
	if o.Err != nil {
		text += fmt.Sprintf(", the last after %v: %v", o.LastFailure.Round(10*time.Millisecond), o.Err)
	}
	return text
}

// Outcome judges the calls that started after a moment.
func (f *Field) Outcome(contender Contender, since time.Time) (o Outcome) {
	for _, c := range f.Callers(contender) {
		calls, lately := c.Calls(since), 0
		o.Clients, o.Calls = o.Clients+1, o.Calls+len(calls)
		for i, call := range calls {
			if call.Err == nil {
				continue
			}
			o.Failed, o.Err, o.LastFailure = o.Failed+1, cmp.Or(o.Err, call.Err), max(o.LastFailure, call.End.Sub(since))
			if i >= len(calls)-strandedAfter {
				lately++
			}
		}
		if lately > 0 {
			o.Failing++
		}
		if lately == strandedAfter {
			o.Stranded++
		}
	}
	return o
}

// Twice counts the calls, of all contenders, that took effect more than once. Call it after Stop.
func (f *Field) Twice() int {
	if f.workload.twice == nil {
		return 0
	}
	return f.workload.twice()
}

// Request is one that a server answered.
type Request struct {
	cluster.Audited
	Server *cluster.APIServer
}

// Requests is what the servers' audit logs show of each caller.
type Requests map[*Caller][]Request

// Requests returns those that reached a server after a moment.
func (f *Field) Requests(since time.Time) Requests {
	f.t.Helper()
	callers, requests := map[string]*Caller{}, Requests{}
	for _, c := range f.callers {
		callers[c.config.UserAgent] = c
	}
	for _, s := range f.cluster.Servers {
		for _, r := range s.Audit(f.t, f.name) {
			if c := callers[r.UserAgent]; r.Received.After(since) {
				requests[c] = append(requests[c], Request{r, s})
			}
		}
	}
	return requests
}

// Count returns how many of a caller's requests match.
func (r Requests) Count(c *Caller, match func(Request) bool) (n int) {
	for _, request := range r[c] {
		if match(request) {
			n++
		}
	}
	return n
}

// RequestsPerCall returns how many requests the servers got for each call of a contender. Call it after Stop.
func (f *Field) RequestsPerCall(contender Contender, since time.Time) float64 {
	f.t.Helper()
	requests, sent := f.Requests(since), 0
	for _, c := range f.Callers(contender) {
		sent += len(requests[c])
	}
	return float64(sent) / float64(f.Outcome(contender, since).Calls)
}

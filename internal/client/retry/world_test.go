package retry_test

import (
	"cmp"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/testutil/testservers"
)

const pod = "/api/v1/namespaces/n/pods/p"

// calls are those that a script can start.
var calls = map[string]struct {
	method, target string
	policy         retry.Policy
}{
	"get":       {"GET", pod, retry.Policy{}},
	"cached":    {"GET", pod, retry.Policy{Rewritten: true}},
	"list":      {"GET", "/api/v1/pods", retry.Policy{}},
	"log":       {"GET", pod + "/log", retry.Policy{}},
	"watch":     {"GET", "/api/v1/pods?watch", retry.Policy{}},
	"resume":    {"GET", "/api/v1/pods", retry.Policy{Goal: retry.Resume}},
	"reopen":    {"GET", "/api/v1/pods?watch", retry.Policy{Goal: retry.Reopen}},
	"rebalance": {"GET", "/api/v1/pods?watch", retry.Policy{Goal: retry.Rebalance}},
	"create":    {"POST", "/api/v1/namespaces/n/pods", retry.Policy{}},
	"update":    {"PUT", pod, retry.Policy{Conditional: true}},
	"patch":     {"PATCH", pod, retry.Policy{Withholds: true}},
	"renew":     {"PUT", pod + "2", retry.Policy{Withholds: true, Conditional: true}},
	"exec":      {"POST", pod + "/exec", retry.Policy{Serial: true}},
}

// endings are the ways in which a script can end an attempt.
var endings = map[string]retry.Ending{
	"dropped":  {Outcome: retry.Dropped},
	"unsent":   {Outcome: retry.Unsent},
	"refused":  {Outcome: retry.Refused},
	"lost":     {Outcome: retry.Lost},
	"reset":    {Outcome: retry.Reset},
	"declined": {Outcome: retry.Declined},
	"429":      {Outcome: retry.Shed},
	"500":      {Outcome: retry.Failed},
	"webhook":  {Outcome: retry.Failed, Obstacle: apirequest.Webhook},
	"401":      {Outcome: retry.Denied, Stage: apirequest.Authentication},
	"403":      {Outcome: retry.Denied, Stage: apirequest.Authorization},
	"404":      {Outcome: retry.Denied, Stage: apirequest.Routing},
	"409":      {Outcome: retry.Answered},
	"200":      {Outcome: retry.Succeeded},
}

var purposes = map[retry.Purpose]string{
	retry.First: "send", retry.Repeat: "repeat", retry.Hedge: "hedge", retry.Copy: "copy", retry.Recheck: "recheck",
}

// world drives one caller's calls as the transport does, one after another, with servers a, b and c in that order of preference.
type world struct {
	t       *testing.T
	servers testservers.Servers
	session session.Session
	// began is when the present line of the script did.
	now, began time.Time
	// next is added to the next call's policy.
	next retry.Policy
	// doubt is the latest earlier write.
	doubt *session.Doubt

	machine  *retry.Machine
	attempts []*retry.Attempt
	last     retry.Step
	// actions lists what the machine has asked for in the present line.
	actions []string
}

func newWorld(t *testing.T) *world {
	return &world{t: t, servers: testservers.New(3), now: time.Unix(1e9, 0)}
}

// rows are scripts by name. Each line is "what happens -> the actions", or only the former if there must be none.
type rows map[string][]string

func (r rows) run(t *testing.T) {
	for name, script := range r {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			for i, line := range script {
				happens, want, _ := strings.Cut(line, " -> ")
				w.began, w.actions = w.now, nil
				for event := range strings.SplitSeq(happens, ", ") {
					w.happen(strings.Fields(event))
				}
				got := strings.Join(w.actions, ", ")
				if got != want {
					t.Fatalf("line %d, %q: got %q, want %q", i+1, happens, got, want)
				}
			}
		})
	}
}

// happen does one thing that a script says.
func (w *world) happen(words []string) {
	_, isCall := calls[words[0]]
	switch {
	case isCall:
		w.start(words[0])
	case words[0] == "wait":
		d, err := time.ParseDuration(words[1])
		if err != nil {
			w.t.Fatal(err)
		}
		w.wait(d)
	case words[0] == "abandon":
		w.machine.Abandon()
		w.step()
	case words[0] == "only":
		w.servers = w.servers[:len(words)-1]
	case words[0] == "skip":
		w.next.Skip = func(s session.Server) bool { return s == w.servers.Named(words[1]) }
	case words[0] == "after":
		w.next.Breaks = append(w.next.Breaks, retry.Break{Server: w.servers.Named(words[1]), Outcome: endings[words[2]].Outcome})
	case words[0] == "budget":
		w.budget(words[1])
	default:
		w.happenTo(w.servers.Named(words[0]), words[1:])
	}
}

func (w *world) happenTo(s *testservers.Server, words []string) {
	ending, ends := endings[words[0]]
	switch {
	case ends:
		ending.Last = slices.Contains(words, "last")
		w.machine.End(w.now, w.runningOn(s), ending)
	case words[0] == "connects", words[0] == "asks":
		if a := w.runningOn(s); a.Withhold != (words[0] == "asks") {
			w.t.Fatalf("%v %s, but Withhold is %t", s, words[0], a.Withhold)
		} else if !w.machine.Commit(w.now, a) {
			w.note("deny %v", s)
		}
	case words[0] == "never", words[0] == "always":
		w.session.LearnAsks(w.now, s, map[string]session.Asks{"never": session.NeverAsks, "always": session.AlwaysAsks}[words[0]])
	case words[0] == "has":
		w.doubt = w.session.LearnDoubt(w.now, s, changeOf("patch"))
		w.doubt.Awaited = words[1] == "unanswered"
	case words[0] == "answers":
		w.doubt.Settle()
	case words[0] == "stores":
		w.session.LearnEtcdUp(s)
	case words[0] == "is":
		s.Become(words[1])
	case words[0] == "restarts":
		s.Restarts++
	case words[0] == "leaves":
		s.Gone = true
	default:
		w.t.Fatalf("no server can do %q", words)
	}
	w.step()
}

func (w *world) budget(word string) {
	b := &w.session.Budget
	switch word {
	case "spent":
		for b.Spend() {
			b.Settle(1, false)
		}
	case "lent":
		for b.Spend() {
			continue
		}
	case "refunded":
		b.Settle(1, true)
	case "left":
		trial, n := *b, 0
		for trial.Spend() {
			n++
		}
		w.note("%d", n)
	case "pending":
		w.note("%t", b.Pending() || w.session.RecheckBudget.Pending())
	default:
		w.t.Fatalf("no budget can be %q", word)
	}
}

func changeOf(name string) apirequest.Change {
	req := httptest.NewRequest(calls[name].method, calls[name].target, http.NoBody)
	return new(apirequest.Classify(req, req.URL.Path)).Change(apirequest.Body{})
}

func (w *world) start(name string) {
	call := calls[name]
	req := httptest.NewRequest(call.method, call.target, http.NoBody)
	p := call.policy
	p.Request, p.Servers, p.Skip, p.Breaks = new(apirequest.Classify(req, req.URL.Path)), w.servers, w.next.Skip, w.next.Breaks
	p.Subject, p.Kind = session.SubjectOf(p.Request, req.Header, 1), session.KindOf(p.Request, p.Request.Query)
	p.Ahead = w.session.Ahead(changeOf(name))
	w.machine, w.attempts, w.last, w.next = retry.New(w.now, &w.session, p), nil, retry.Step{}, retry.Policy{}
	w.step()
}

// wait steps only when the machine asked.
func (w *world) wait(d time.Duration) {
	end := w.now.Add(d)
	for !w.last.WakeAt.IsZero() && !w.last.WakeAt.After(end) {
		w.now = w.last.WakeAt
		w.step()
	}
	w.now = end
}

func (w *world) running() []*retry.Attempt {
	return slices.DeleteFunc(slices.Clone(w.attempts), func(a *retry.Attempt) bool { return a.Outcome != retry.Running })
}

func (w *world) runningOn(s session.Server) *retry.Attempt {
	for _, a := range w.running() {
		if a.Server == s {
			return a
		}
	}
	w.t.Fatalf("nothing runs on %v, after %q", s, w.actions)
	return nil
}

// step also holds the machine to the rules that are true of every step.
func (w *world) step() {
	if w.machine == nil || w.last.Result != nil {
		return
	}
	w.last = w.machine.Step(w.now)
	step := w.last
	for _, a := range step.Cut {
		w.note("cut %v", a.Server)
	}
	for _, s := range step.Ping {
		w.note("ping %v", s)
	}
	for _, a := range step.Probe {
		w.note("probe %v", a.Server)
	}
	if step.CheckEtcd {
		w.note("check etcd")
	}
	if step.Send != nil {
		w.attempts = append(w.attempts, step.Send)
		w.note("%s %v", purposes[step.Send.Purpose], step.Send.Server)
	}
	switch {
	case step.Result != nil:
		w.note("return %s", describe(step.Result))
		w.machine.Close(true)
		for _, avoided := range w.session.TakeAvoidances() {
			if avoided.Request != "" {
				w.note("leave %v (%s: %s)", avoided.Server, avoided.Cause, avoided.Request)
			}
		}
	case !step.WakeAt.IsZero() && !step.WakeAt.After(w.now):
		w.t.Fatalf("it asks for a step in the past, after %q", w.actions)
	case step.WakeAt.IsZero() && len(w.running()) == 0:
		w.t.Fatalf("it waits for nothing, after %q", w.actions)
	}
}

func (w *world) note(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	if w.now != w.began {
		text += fmt.Sprint(" at ", w.now.Sub(w.began))
	}
	w.actions = append(w.actions, text)
}

func describe(r *retry.Result) (text string) {
	if r.Behind != nil {
		return fmt.Sprint("held behind ", r.Behind)
	}
	if r.Unavailable != nil {
		return fmt.Sprint(r.Unavailable, " unavailable")
	}
	for word, e := range endings {
		if r.Attempt != nil && e.Outcome == r.Attempt.Outcome && e.Obstacle == r.Attempt.Obstacle && (e.Outcome != retry.Denied || e.Stage == r.Attempt.Stage) {
			text = fmt.Sprint(r.Attempt.Server, " ", word)
		}
	}
	if r.InDoubt {
		text += " in doubt"
	}
	if len(r.Outrun) > 0 {
		text += " outrunning " + testservers.Names(r.Outrun)
	}
	return cmp.Or(text, "nothing")
}

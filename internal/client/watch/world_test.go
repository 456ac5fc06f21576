package watch

import (
	"cmp"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/testutil/testservers"
)

// watches are those that a script can start. One by its path is never compared with etcd, which keeps that out of other rows.
var watches = map[string]string{
	"plain":     "/api/v1/watch/pods?resourceVersion=5",
	"table":     "/api/v1/watch/pods?resourceVersion=5",
	"reflector": "/api/v1/watch/pods?resourceVersion=5&timeoutSeconds=600&allowWatchBookmarks=true",
	"present":   "/api/v1/watch/pods",
	"streamed":  "/api/v1/watch/pods?sendInitialEvents=true&allowWatchBookmarks=true",
	"listable":  "/api/v1/pods?watch&resourceVersion=5",
	"custom":    "/apis/example.com/v1/things?watch&resourceVersion=5",
}

var endings = map[string]retry.Outcome{"eof": retry.Succeeded, "lost": retry.Lost, "reset": retry.Reset}

type fakeLeg struct {
	server *testservers.Server
	heard  time.Time
	// at is the version of the last event that it has sent, or else the one that it was opened from.
	at      uint64
	pending bool
}

func (l *fakeLeg) Server() session.Server { return l.server }
func (l *fakeLeg) Pending() bool          { return l.pending }
func (l *fakeLeg) Heard() time.Time       { return l.heard }

// world drives one watch as the transport does, with servers a, b and c in that order of preference. Its part of any spread is half.
type world struct {
	*Machine
	t       *testing.T
	servers testservers.Servers
	session session.Session
	// began is when the present line of the script did, and asked when the last ReadRevision was.
	clock, began, asked time.Time
	// last is the action that the driver is busy with: Wait, Open, CheckStopping or End.
	last Action
	// compares is true if the script answers comparisons. Otherwise they find nothing.
	compares bool
	// actions lists what the machine has asked for in the present line.
	actions []string
}

func newWorld(t *testing.T) *world {
	return &world{t: t, servers: testservers.New(3), clock: time.Unix(1e9, 0)}
}

// rows are scripts by name. Each line is "what happens -> the actions", or only the former if there must be none.
type rows map[string][]string

func (r rows) run(t *testing.T) {
	for name, script := range r {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			for i, line := range script {
				happens, want, _ := strings.Cut(line, " -> ")
				w.began, w.actions = w.clock, nil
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
	verb, last := words[0], words[len(words)-1]
	switch verb {
	case "watch":
		w.start(last)
	case "wait":
		d, err := time.ParseDuration(last)
		if err != nil {
			w.t.Fatal(err)
		}
		w.wait(d)
		return
	case "comparing":
		w.compares = true
	case "unread", "read":
		w.present().pending = verb == "unread"
	case "neighbour":
		w.neighbour(words[1], apirequest.Revision(last))
	case "alone":
		w.servers = w.servers[:1]
	case "opened":
		w.answer(Open)
		w.open(w.servers.Named(last))
	case "failed", "unauthorized":
		w.answer(Open)
		w.NotOpened(w.clock, verb == "unauthorized")
	case "stopping", "ready":
		w.answer(CheckStopping)
		w.Stopping(w.clock, verb == "stopping")
	case "ADDED", "MODIFIED", "BOOKMARK":
		w.pass(w.Receive, wire.Event{Type: verb, Version: last})
	case "ERROR":
		code, _ := strconv.Atoi(last)
		w.pass(w.Receive, wire.Event{Type: verb, Code: code})
	case "fetched":
		w.pass(w.Fetched, wire.Event{Type: words[1], Version: last})
	case "eof", "lost", "reset":
		w.Ended(endings[verb])
	case "heard":
		w.present().heard = w.clock
	case "pinged":
		w.Pinged(w.clock)
	case "etcd":
		w.ReadRevision(w.clock, Revision{Server: w.present().server, Asked: w.asked, Etcd: apirequest.Revision(last), Final: last == "forbidden"})
	case "another":
		w.session.Compare(w.clock, w.present().server, w.config.Request, 5, w.clock)
	case "warmed":
		for _, s := range w.servers {
			w.session.LearnCache(s, w.config.Request, apirequest.Revision(last))
		}
		w.Warmed()
	default:
		w.happenTo(w.servers.Named(verb), last)
	}
	w.settle()
}

func (w *world) happenTo(s *testservers.Server, word string) {
	switch word {
	case "sheds":
		for range 3 {
			w.session.LearnSource(w.clock, s, apirequest.OwnLoad)
		}
	case "restarts":
		s.Restarts++
	default:
		s.Become(word)
	}
}

// neighbour is another of the caller's watches of the resource, on the same server.
func (w *world) neighbour(does string, version uint64) {
	switch req, own := w.config.Request, w.present().server; does {
	case "gets":
		w.session.LearnProgress(w.clock, own, req, version)
	case "compares":
		w.session.BeginComparison(w.clock, own, req, w.servers)
	case "finds":
		w.session.LearnComparison(w.clock, req, version)
	case "spends":
		for w.session.PayEarlyComparison() {
			continue
		}
	}
}

// start opens the watch on a.
func (w *world) start(name string) {
	req := httptest.NewRequest(http.MethodGet, watches[name], http.NoBody)
	r := apirequest.Classify(req, req.URL.Path)
	w.Machine = New(w.clock, &w.session, Config{Request: &r, Query: r.Query, Servers: w.servers, Table: name == "table", Random: 500})
	w.open(w.servers[0])
}

func (w *world) open(s *testservers.Server) {
	w.Opened(w.clock, &fakeLeg{server: s, at: apirequest.Revision(w.Query(w.clock).Get("resourceVersion"))})
}

func (w *world) present() *fakeLeg { return w.Leg().(*fakeLeg) }

func (w *world) answer(verb Verb) {
	if w.last.Verb != verb {
		w.t.Fatalf("the script answers what was not asked, after %q", w.actions)
	}
	w.last = Action{}
}

func (w *world) pass(take func(time.Time, wire.Event) bool, e wire.Event) (delivered bool) {
	if w.last.Verb != Wait {
		w.t.Fatalf("the script has an event when none is read, after %q", w.actions)
	}
	delivered = take(w.clock, e)
	if delivered {
		w.note("deliver %s", cmp.Or(e.Version, e.Type))
	}
	return delivered
}

// wait steps only when the machine asked. It stops early when the driver has something to answer.
func (w *world) wait(d time.Duration) {
	end := w.clock.Add(d)
	for w.last.Verb == Wait && !w.last.WakeAt.IsZero() && !w.last.WakeAt.After(end) {
		w.clock = w.last.WakeAt
		w.settle()
	}
	if w.last.Verb == Wait {
		w.clock = end
	}
}

// settle steps until the driver would block.
func (w *world) settle() {
	if w.Machine == nil || w.last.Verb != Wait {
		return
	}
	for range 10 {
		a := w.Step(w.clock)
		w.describe(a)
		if !a.WakeAt.IsZero() && !a.WakeAt.After(w.clock) {
			w.t.Fatalf("it asks for a step in the past, after %q", w.actions)
		}
		if slices.Contains([]Verb{Wait, Open, CheckStopping, End}, a.Verb) {
			w.last = a
			return
		}
	}
	w.t.Fatalf("it never waits: %q", w.actions)
}

func (w *world) describe(a Action) {
	switch a.Verb {
	case Wait:
	case Open:
		w.note("%s", w.describeOpen(a))
	case Release:
		w.note("release %v", a.Leg.Server())
	case Discard:
		w.note("discard %v", a.Leg.Server())
	case CheckStopping:
		w.note("check stopping")
	case CheckConnection:
		w.note("ping")
	case ReadRevision:
		w.asked = w.clock
		w.note("read revision")
	case WarmCaches:
		w.note("warm %s", testservers.Names(a.Cold))
	case FetchBookmark:
		w.note("fetch from %s for %ss", a.Query.Get("resourceVersion"), a.Query.Get("timeoutSeconds"))
	case Compare:
		if w.compares {
			w.note("compare %v from %s", a.Server, a.Query.Get("resourceVersion"))
		} else {
			w.Fetched(w.clock, wire.Event{})
		}
	case End:
		w.note("end%s%s", map[bool]string{true: " gone"}[a.Gone], map[string]string{Stuck: " stuck", Restored: " restored"}[a.Cause])
	}
}

// describeOpen gives the goal, the servers that will do, the version, and the breaks.
func (w *world) describeOpen(a Action) string {
	goal := map[retry.Goal]string{retry.Reopen: "reopen", retry.Rebalance: "rebalance"}[a.Policy.Goal]
	text := fmt.Sprintf("%s [%s] from %s", goal, testservers.Names(w.allowed(a)), cmp.Or(w.Query(w.clock).Get("resourceVersion"), "now"))
	for _, b := range a.Policy.Breaks {
		text += fmt.Sprint(" after ", b.Server)
	}
	if a.PingFirst {
		text += " pinging"
	}
	return text
}

func (w *world) allowed(a Action) []session.Server {
	return slices.DeleteFunc(w.servers.All(), a.Policy.Skip)
}

func (w *world) note(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	if w.clock != w.began {
		text += fmt.Sprint(" at ", w.clock.Sub(w.began))
	}
	w.actions = append(w.actions, text)
}

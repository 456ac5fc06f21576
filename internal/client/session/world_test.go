package session_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/testutil/testservers"
)

// world is one caller's session, with servers a, b and c in that order of preference.
type world struct {
	session.Session
	t       *testing.T
	servers testservers.Servers
	now     time.Time
}

func newWorld(t *testing.T) *world {
	return &world{t: t, servers: testservers.New(3), now: time.Unix(1e9, 0)}
}

// rows are scripts by name. Each line is "verb arguments", followed by " -> result" if it has one.
type rows map[string][]string

// verbs are what the lines of one table can do, besides those that every table has.
type verbs map[string]func(args []string) (result string)

func (r rows) run(t *testing.T, verbsOf func(*world) verbs) {
	for name, script := range r {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			own := verbsOf(w)
			for i, line := range script {
				happens, want, _ := strings.Cut(line, " -> ")
				got := w.do(own, strings.Fields(happens))
				if got != want {
					t.Fatalf("line %d, %q: got %q, want %q", i+1, happens, got, want)
				}
			}
		})
	}
}

func (w *world) do(own verbs, words []string) (result string) {
	switch words[0] {
	case "wait":
		w.now = w.now.Add(w.duration(words[1]))
	case "make":
		w.servers.Named(words[1]).Become(words[2])
	case "restart":
		w.servers.Named(words[1]).Restarts++
	case "reconnect":
		w.Reconnected(w.servers.Named(words[1]))
	case "remove":
		w.servers.Named(words[1]).Gone = true
	default:
		return own[words[0]](words[1:])
	}
	return ""
}

func (w *world) duration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	if err != nil {
		w.t.Fatal(err)
	}
	return d
}

// request takes a path, or one under /api/v1 without its first slash.
func request(method, target string) *apirequest.Request {
	if !strings.HasPrefix(target, "/") {
		target = "/api/v1/" + target
	}
	req := httptest.NewRequest(method, target, http.NoBody)
	return new(apirequest.Classify(req, req.URL.Path))
}

func get(target string) *apirequest.Request { return request(http.MethodGet, target) }

// optional returns the argument at that index, or "".
func optional(args []string, i int) string {
	if i < len(args) {
		return args[i]
	}
	return ""
}

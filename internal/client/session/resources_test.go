package session_test

import (
	"fmt"
	"testing"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/testutil/testservers"
)

const things = "/apis/example.com/v1/things"

// resourceVerbs are about a custom resource, which has been watched since the script began.
func resourceVerbs(w *world) verbs {
	req, opened, number := get(things), w.now, apirequest.Revision
	comparisons := map[session.Comparison]string{session.Reached: "reached", session.Lost: "lost", session.Ask: "ask", session.Asking: "asking"}
	backends := map[string]apirequest.Backend{"registry": apirequest.Registry, "unknown": apirequest.Unknown, "missing": apirequest.Missing}
	return verbs{
		"cold":      func(args []string) string { return testservers.Names(w.ColdServers(w.now, get(args[0]), w.servers)) },
		"cache":     func(args []string) string { w.LearnCache(w.servers.Named(args[0]), req, number(args[1])); return "" },
		"resumable": func([]string) string { return fmt.Sprint(w.ResumableFrom(req)) },
		"forget":    func([]string) string { w.ForgetCaches(req); return "" },

		"reopen":  func([]string) string { opened = w.now; return "" },
		"reached": func(args []string) string { w.LearnReached(w.servers.Named(args[0]), req, number(args[1])); return "" },
		"etcd": func(args []string) string {
			w.LearnRevision(w.servers.Named(args[0]), req, w.now, number(args[1]))
			return ""
		},
		"compare": func(args []string) string {
			return comparisons[w.Compare(w.now, w.servers.Named(args[0]), req, number(args[1]), opened)]
		},
		"isLost": func(args []string) string {
			return fmt.Sprint(w.AsksLostVersion(w.now, get(things+"?resourceVersion="+args[0])))
		},
		"cachedRead": func([]string) string { w.PlanRead(w.now, get(things+"?resourceVersion=0")); return "" },
		"hasFloor":   func([]string) string { return fmt.Sprint(w.HasFloor(req)) },

		"discover": func(args []string) string { w.LearnBackend(w.now, req, backends[args[0]]); return "" },
		"backend": func(args []string) string {
			backend, known := w.Backend(w.now, get(args[0]))
			for word, b := range backends {
				if known && b == backend {
					return word
				}
			}
			return "ask"
		},
	}
}

func TestCachesOfCustomResources(t *testing.T) {
	const cold = "cold " + things
	rows{
		"only a custom collection needs them": {"cold pods", cold + "/t", cold + " -> a,b,c"},
		"a lone server does not":              {"remove b", "remove c", cold},
		"nor one that is not fit":             {"make b standby", "make c slow", cold + " -> a,c"},
		"one that does not answer is asked ever more rarely": {
			cold + " -> a,b,c", cold, "cache a 5", "wait 1s", cold + " -> b,c", "wait 1s", cold, "wait 1s", cold + " -> b,c",
		},
		"a restart loses a cache":            {"cache a 5", "cache b 9", "cache c 0", "resumable -> 9", "restart b", "resumable -> 5", cold + " -> b"},
		"each API version has its own":       {"cache a 5", "cold /apis/example.com/v2/things -> a,b,c"},
		"a new definition loses them all":    {"cache a 5", "cache b 9", "forget", "resumable -> 0", cold + " -> a,b,c"},
		"a server that is gone is forgotten": {"cache a 9", "remove a", "cache b 5", "resumable -> 5"},
	}.run(t, resourceVerbs)
}

func TestRestores(t *testing.T) {
	rows{
		"a version that the server sent is reached": {"reached a 9", "reached a 5", "compare a 9 -> reached", "compare b 9 -> ask"},
		"not once it has restarted":                 {"reached a 9", "restart a", "compare a 9 -> ask"},
		"one watch asks for all":                    {"compare a 9 -> ask", "compare a 8 -> asking", "etcd a 9", "compare a 8 -> reached"},
		"a read that failed proves nothing":         {"compare a 9 -> ask", "etcd a 0", "compare a 9 -> ask"},
		"nor one from before the watch":             {"etcd a 5", "wait 1s", "reopen", "compare a 9 -> ask"},
		"a version ahead of etcd is lost, for a time, and so is the floor": {
			"cachedRead", "etcd a 5", "compare a 9 -> lost", "hasFloor -> false", "isLost 9 -> true", "isLost 8 -> false", "wait 2m", "isLost 9 -> false",
		},
	}.run(t, resourceVerbs)
}

func TestBackends(t *testing.T) {
	const backend = "backend " + things
	rows{
		"a built-in resource needs no discovery": {"backend pods -> registry"},
		"what discovery said stands for a time":  {backend + " -> ask", "discover unknown", backend + " -> unknown", "wait 1m", backend + " -> ask"},
		"it is about one API version":            {"discover registry", backend + " -> registry", "backend /apis/example.com/v2/things -> ask"},
		"that one server lacks it says nothing":  {"discover missing", backend + " -> ask"},
	}.run(t, resourceVerbs)
}

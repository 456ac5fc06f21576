package maintain

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/kube/policy"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	aggregated = apilbv1.ProblemKind_PROBLEM_KIND_AGGREGATED_API
	check      = apilbv1.ProblemKind_PROBLEM_KIND_CHECK
)

func wrongKey(s *server) { s.ServiceAccountKeys = []string{"k2"} }

func problem(kind apilbv1.ProblemKind, detail string, shared bool) func(*server) {
	return func(s *server) {
		s.Problems = append(s.Problems, &apilbv1.Problem{Kind: kind, Detail: detail, Shared: shared})
	}
}

func differs(kind apilbv1.DifferenceKind, detail string) func(*server) {
	return func(s *server) { s.Differences = []*apilbv1.Difference{{Kind: kind, Detail: detail}} }
}

func rejects(s *server) {
	s.Version, s.Started, s.ServiceAccountKeys, s.ApiVersions = "", nil, nil, nil
	differs(apilbv1.DifferenceKind_DIFFERENCE_KIND_CREDENTIALS, "rejects xds-server")(s)
}

func TestTheGateStopsUntilALossIsAllowed(t *testing.T) {
	all := map[string]func(*world){}
	for _, test := range []struct {
		change      func(*server)
		says, allow string
		older       bool
	}{
		{change: wrongKey, says: "ServiceAccount key k1", allow: "keys"},
		{change: func(s *server) { s.ApiVersions = []string{"v1"} }, says: "does not serve batch/v1", allow: "api=batch/v1"},
		{change: func(s *server) { s.Version = "v1.34.2" }, says: "runs v1.34.2, which is older than v1.34.3", allow: "version"},
		{change: func(s *server) { s.Version = "v1.35.0 as 1.33" }, says: "runs v1.35.0 as 1.33", allow: "version", older: true},
		{change: rejects, says: "rejects xds-server", allow: "problem=credentials"},
		{change: problem(aggregated, "cannot reach metrics", false), says: "cannot reach metrics", allow: "problem=aggregated-api"},
		{change: problem(check, "fails a check", true), says: "fails a check", allow: "problem"},
		{change: problem(99, "of a later kind", false), says: "of a later kind", allow: "problem"},
		{change: differs(apilbv1.DifferenceKind_DIFFERENCE_KIND_SERVICE_ACCOUNT_KEYS, "has other keys"), says: "has other keys", allow: "keys", older: true},
	} {
		all[test.says] = func(w *world) {
			w.comesBack, w.older = test.change, test.older
			w.expect("a", "a", "a:1 came back worse", test.says, "a:1 is left drained")
			w.allow("api=apps/v1", "problem=handshake")
			w.expect("a", "a", test.says)
			w.change(func(p *policy.Policy) { p.Undrain("a") })
			w.expect("a", "a", test.says)
			w.allow(test.allow)
			w.expect("abc", "")
		}
	}
	scenarios(t, all)
}

func TestTheGatePassesWhatTakesNothingAway(t *testing.T) {
	all := map[string]func(*world){}
	for name, change := range map[string]func(*server){
		"an upgrade":                     func(s *server) { s.Version, s.ApiVersions = "v1.35.0", append(s.ApiVersions, "resource.k8s.io/v1") },
		"an upgrade that emulates":       func(s *server) { s.Version = "v1.35.0 as 1.34" },
		"another build":                  func(s *server) { s.Version = "v1.34.3-eks-1" },
		"a second key":                   func(s *server) { s.ServiceAccountKeys = []string{"k1", "k2"} },
		"an aggregated API that is down": problem(aggregated, "cannot reach metrics", true),
	} {
		all[name] = func(w *world) { w.comesBack = change; w.expect("abc", "") }
	}
	all["a problem that passes"] = func(w *world) {
		w.comesBack = func(s *server) {
			problem(aggregated, "cannot reach metrics", false)(s)
			w.after(problemGrace/2, func() { s.Problems = nil })
		}
		w.expect("abc", "")
	}
	all["a server that was unlike the others, and stays so"] = func(w *world) {
		w.comesBack = func(s *server) {
			if s.GetName() == b {
				s.Version, s.ApiVersions = "v1.33.4", []string{"v1"}
				problem(check, "fails a check", false)(s)
			}
		}
		w.comesBack(w.server(b))
		w.expect("abc", "")
	}
	all["a repair"] = func(w *world) { wrongKey(w.server(b)); w.expect("abc", "") }
	all["a repair of the server that stopped a roll"] = func(w *world) {
		w.comesBack = wrongKey
		w.expect("a", "a", "came back worse")
		w.comesBack = func(*server) {}
		// Until the old process stops, it still tells the wrong key.
		w.stops = 30 * time.Second
		w.expect("abc", "")
	}
	all["an older xds-server"] = func(w *world) {
		w.older = true
		w.expect("abc", "")
		for _, what := range []string{"no ServiceAccount keys", "no API versions", "no start times"} {
			w.expectSaid("xds-server tells " + what)
		}
	}
	scenarios(t, all)
}

func TestTheGateJudgesTheNewProcess(t *testing.T) {
	nothing := func(context.Context, *server) error { return nil }
	scenarios(t, map[string]func(*world){
		"nothing restarts": func(w *world) { w.command = nothing; w.expect("a", "a", "still the process from before the command") },
		"nothing restarts, with an older xds-server": func(w *world) {
			w.command, w.older = nothing, true
			w.expect("a", "a", "still the process from before the command")
		},
		"its health changes, and its process does not": func(w *world) {
			started := w.server(a).GetStarted().GetSeconds()
			w.comesBack = func(s *server) { s.Started.Seconds = started }
			w.expect("a", "a", "still the process from before the command")
		},
		"the old process stops late": func(w *world) {
			w.stops, w.comesBack = 30*time.Second, wrongKey
			w.expect("a", "a", "key k1")
		},
		"an older xds-server surveys late": func(w *world) {
			w.older, w.Settle = true, 0
			w.comesBack = func(s *server) { w.after(8*time.Second, func() { rejects(s) }) }
			w.expect("a", "a", "rejects")
		},
		"a problem is found late": func(w *world) {
			w.Settle = 0
			w.comesBack = func(s *server) { w.after(4*time.Second, func() { problem(check, "fails a check", false)(s) }) }
			w.expect("a", "a", "fails a check")
		},
		"it does not tell its keys": func(w *world) {
			w.comesBack = func(s *server) { s.ServiceAccountKeys = nil }
			w.expect("a", "a", "has not told xds-server its ServiceAccount keys")
		},
		"clients find a problem once they are back": func(w *world) {
			reported := problem(apilbv1.ProblemKind_PROBLEM_KIND_REPORTED, "fails creates", false)
			w.on(b+": 0.0 requests", func() { reported(w.server(a)) })
			w.expect("a", "b", "a:1 came back worse", "a:1 is not drained", "b:1 is left drained", "left: [a:1 b:1 c:1]")
		},
		"the majority has changed since the roll began": func(w *world) {
			w.comesBack = func(s *server) {
				if s.GetName() == b {
					wrongKey(s)
					wrongKey(w.server(c))
				}
			}
			w.expect("ab", "b", "b:1 came back worse")
		},
	})
}

func TestABadAllowanceNamesTheChoices(t *testing.T) {
	for _, value := range []string{"", "key", "api=", "api=batch", "api=/v1", "problem=unspecified", "keys=k1"} {
		if _, err := ParseAllowed([]string{value}); err == nil || !strings.Contains(err.Error(), "api=GROUP/VERSION, api, keys, version, problem, problem=handshake") {
			t.Errorf("%q: got %v", value, err)
		}
	}
}

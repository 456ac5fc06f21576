package session_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/testutil/testservers"
)

var stages = map[string]apirequest.Stage{
	"401": apirequest.Authentication, "403": apirequest.Authorization, "404": apirequest.Routing, "": apirequest.Stages,
}

// serverVerbs are about reads of one node, unless they say otherwise.
func serverVerbs(w *world) verbs {
	node := get("nodes/a")
	subject := session.SubjectOf(node, nil, 1)
	decide := func(req *apirequest.Request, server, reached, overruled string) string {
		d := session.Decided{Server: w.servers.Named(server), Reached: stages[reached], Overruled: stages[overruled]}
		w.LearnDecision(w.now, req, session.SubjectOf(req, nil, 1), d)
		return ""
	}
	pick := func(preferred session.Server, skipped []string) string {
		return fmt.Sprint(w.Pick(w.now, w.servers, preferred, func(s session.Server) bool { return slices.Contains(skipped, fmt.Sprint(s)) }))
	}
	return verbs{
		"pick":   func(skipped []string) string { return pick(nil, skipped) },
		"prefer": func(args []string) string { return pick(w.servers.Named(args[0]), args[1:]) },
		"shed": func(names []string) string {
			for _, name := range names {
				w.LearnSource(w.now, w.servers.Named(name), apirequest.OwnLoad)
			}
			return ""
		},
		"serve": func(args []string) string {
			w.LearnSource(w.now, w.servers.Named(args[0]), apirequest.OwnStorage)
			return ""
		},
		"reject": func(args []string) string { w.LearnRejection(w.now, w.servers.Named(args[0]), subject); return "" },
		"tooOld": func(args []string) string { w.LearnTooOld(w.now, w.servers.Named(args[0])); return "" },
		"news": func([]string) string {
			var news []string
			for _, a := range w.TakeAvoidances() {
				news = append(news, fmt.Sprint(a.Server, " ", a.Cause))
			}
			return strings.Join(news, ", ")
		},
		"allow":      func(args []string) string { return decide(node, args[0], "", "") },
		"overrule":   func(args []string) string { return decide(node, args[0], "", args[1]) },
		"deny":       func(args []string) string { return decide(node, args[0], args[1], "") },
		"allowOther": func(args []string) string { return decide(get("pods"), args[0], "", "") },
		"denyOther":  func(args []string) string { return decide(get("pods"), args[0], args[1], "") },
		"write":      func(args []string) string { return decide(request("POST", "secrets"), args[0], "", "") },
		"discover":   func(args []string) string { return decide(get("/apis"), args[0], "", "") },
		"preferred":  func([]string) string { return fmt.Sprint(w.Preferred(w.now, subject)) },
		"recheck": func(args []string) string {
			r := w.PlanRecheck(w.now, subject, stages[args[1]], w.servers.Named(args[0]), w.servers.All())
			text := "[" + testservers.Names(r.Candidates) + "]"
			if r.Paid {
				text += " paid"
			}
			if r.Granter != nil {
				text += fmt.Sprint(" granted by ", r.Granter)
			}
			return text
		},
	}
}

func TestAvoiding(t *testing.T) {
	rows{
		"three 429s in a row keep a caller away for a time": {
			"shed a a", "pick -> a", "shed a", "pick -> b", "news -> a shedding", "news", "wait 29s", "pick -> b", "wait 1s", "pick -> a",
		},
		"any other answer ends the run":             {"shed a a", "serve a", "shed a a", "pick -> a"},
		"more of them are no news":                  {"shed a a a a a a", "news -> a shedding"},
		"if all shed, the caller stays":             {"shed a a a b b b c c c", "pick -> a"},
		"one that sheds beats one that is worse":    {"shed a a a", "make b standby", "make c suspect", "pick -> a"},
		"a rejection keeps a caller away":           {"reject a", "pick -> b", "news -> a rejecting"},
		"not if that process took the token":        {"allow a", "reject a", "pick -> a"},
		"a restart may have changed its keys":       {"allow a", "restart a", "reject a", "pick -> b"},
		"one that is too old is the last of all":    {"tooOld a", "make b dead", "pick c -> b", "pick b c -> a", "news", "wait 10s", "pick -> a"},
		"a preference beats affinity":               {"prefer c -> c"},
		"but not rank":                              {"shed c c c", "prefer c -> a"},
		"nor the caller's own exclusions":           {"prefer c c -> a", "prefer c a b c -> <nil>"},
		"nor the pool's word that it is to be left": {"make a draining", "make b draining", "make c draining", "prefer c -> a"},
		"a server that is gone is not preferred":    {"remove c", "prefer c -> a"},
	}.run(t, serverVerbs)
}

func TestDenials(t *testing.T) {
	rows{
		"a 401 or 404 is put to every server": {"recheck a 401 -> [a,b,c]", "recheck a 404 -> [a,b,c]"},
		"a 403 only to those just heard":      {"recheck a 403 -> []", "allowOther c", "recheck a 403 -> [c]", "wait 11s", "recheck a 403 -> []"},
		"and to the one that allowed it":      {"allow b", "wait 1h", "allowOther c", "recheck a 403 -> [b,c] granted by b"},
		"a revocation is expected":            {"allow a", "allowOther b", "recheck a 403 -> [a] paid granted by a"},
		"not after a restart":                 {"allow a", "wait 1h", "restart a", "recheck a 403 -> [a] granted by a"},
		"nor on a new connection":             {"allow a", "wait 1h", "reconnect a", "recheck a 403 -> [a] granted by a"},
		"a denial that was checked is put only to those that promised more since": {
			"write a", "wait 1s", "deny a 404", "wait 1s", "allowOther b", "recheck a 404 -> [] paid",
			"write b", "discover c", "recheck a 404 -> [b,c] paid", "wait 11s", "recheck a 404 -> [] paid",
		},
		"repeating it does not put off the next full check": {"deny a 404", "wait 59s", "deny a 404", "wait 1s", "recheck a 404 -> [a,b,c]"},
		"a grant of anything outdates a denial":             {"denyOther a 403", "deny a 403", "wait 1s", "allowOther b", "recheck a 403 -> [b]"},
		"a plain success is no preference":                  {"allow b", "preferred -> <nil>"},
		"the server whose word stood is preferred for a time": {
			"overrule b 404", "wait 59s", "allow b", "preferred -> b", "wait 1s", "preferred -> <nil>",
		},
		"until another allows it": {"overrule b 404", "allow c", "preferred -> <nil>"},
	}.run(t, serverVerbs)
}

func TestWhatEachStageDependsOn(t *testing.T) {
	const secrets = "namespaces/n/secrets"
	for name, row := range map[string]struct {
		req         *apirequest.Request
		header      http.Header
		certificate uint64
		differs     string
	}{
		"the version asked for": {req: get(secrets + "?resourceVersion=5")},
		"another header":        {req: get(secrets), header: http.Header{"Accept": {"x"}}},
		"the token":             {req: get(secrets), header: http.Header{"Authorization": {"x"}}, differs: "401 403"},
		"the certificate":       {req: get(secrets), certificate: 1, differs: "401 403"},
		"impersonation":         {req: get(secrets), header: http.Header{"Impersonate-Extra-X": {"x"}}, differs: "403"},
		"a field selector":      {req: get(secrets + "?fieldSelector=metadata.name%3Dx"), differs: "403"},
		"a label selector":      {req: get(secrets + "?labelSelector=x"), differs: "403"},
		"watching":              {req: get(secrets + "?watch"), differs: "403"},
		"the method":            {req: request("POST", secrets), differs: "403"},
		"the namespace":         {req: get("namespaces/m/secrets"), differs: "403"},
		"the resource":          {req: get("namespaces/n/pods"), differs: "403 404"},
		"the API version":       {req: get("/api/v2/" + secrets), differs: "403 404"},
	} {
		plain, other := session.SubjectOf(get(secrets), nil, 0), session.SubjectOf(row.req, row.header, row.certificate)
		differs := slices.DeleteFunc([]string{"401", "403", "404"}, func(code string) bool { return plain[stages[code]] == other[stages[code]] })
		if strings.Join(differs, " ") != row.differs {
			t.Errorf("%s: it changes %q, want %q", name, differs, row.differs)
		}
	}
}

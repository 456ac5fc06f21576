package session_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
)

// writeVerbs name a write by its method and its path in one namespace, and a doubt by its server.
func writeVerbs(w *world) verbs {
	doubts, asks := map[string]*session.Doubt{}, []string{session.MayAsk: "maybe", session.HasNotAsked: "not-yet", session.AlwaysAsks: "always", session.NeverAsks: "never"}
	change := func(args []string) apirequest.Change {
		return request(args[0], "namespaces/n/"+args[1]).Change(apirequest.Body{})
	}
	return verbs{
		"doubt": func(args []string) string {
			doubts[args[0]] = w.LearnDoubt(w.now, w.servers.Named(args[0]), change(args[1:]))
			return ""
		},
		"settle": func(args []string) string { doubts[args[0]].Settle(); return "" },
		"any":    func([]string) string { return fmt.Sprint(w.HasDoubts(w.now)) },
		"ahead": func(args []string) string {
			var servers []string
			for _, d := range w.Ahead(change(args)) {
				if d.Open(w.now) {
					servers = append(servers, fmt.Sprint(d.Server))
				}
			}
			return strings.Join(servers, " ")
		},
		"shows": func(args []string) string {
			w.LearnAsks(w.now, w.servers.Named(args[0]), session.Asks(slices.Index(asks, args[1])))
			return ""
		},
		"asks":   func(args []string) string { return asks[w.Asks(w.now, w.servers.Named(args[0]))] },
		"late":   func(args []string) string { w.LearnLateWrite(w.now, w.servers.Named(args[0])); return "" },
		"stores": func(args []string) string { w.LearnEtcdUp(w.servers.Named(args[0])); return "" },
		"isLate": func(args []string) string { return fmt.Sprint(w.WritesAreLate(w.now, w.servers.Named(args[0]))) },
	}
}

func TestWritesInDoubt(t *testing.T) {
	rows{
		"there are none at first": {"any -> false", "ahead PATCH pods/p"},
		"one holds up its own object": {
			"doubt a PATCH pods/p", "any -> true", "ahead PUT pods/p/status -> a", "ahead PATCH pods/q", "ahead PATCH secrets/p",
		},
		"it lasts 45 s":           {"doubt a PATCH pods/p", "wait 44s", "ahead PATCH pods/p -> a", "wait 1s", "ahead PATCH pods/p", "any -> false"},
		"or until it is settled":  {"doubt a PATCH pods/p", "settle a", "ahead PATCH pods/p", "any -> false"},
		"a collection holds each": {"doubt a DELETE pods", "doubt b PATCH pods/p", "ahead PATCH pods/p -> b a", "ahead PATCH pods/q -> a"},
		"each holds a collection": {"doubt a PATCH pods/p", "doubt b PATCH pods/q", "doubt c PATCH secrets/p", "ahead DELETE pods -> a b"},
		"a later one outlasts an earlier": {
			"doubt a PATCH pods/p", "wait 30s", "doubt b PATCH pods/p", "wait 15s", "any -> true", "ahead PATCH pods/p -> b",
		},
		"an earlier one outlasts a later that is settled": {
			"doubt a PATCH pods/p", "doubt b PATCH pods/p", "settle b", "any -> true", "ahead PATCH pods/p -> a", "settle a", "any -> false",
		},
		"a new connection settles nothing": {"doubt a PATCH pods/p", "reconnect a", "restart a", "ahead PATCH pods/p -> a"},
	}.run(t, writeVerbs)
}

func TestWhatWritesShowOfAServer(t *testing.T) {
	rows{
		"each shows whether it asks":           {"asks a -> maybe", "shows a always", "shows b never", "asks a -> always", "asks b -> never", "asks c -> maybe"},
		"that outlasts a connection":           {"shows a always", "reconnect a", "wait 1h", "asks a -> always"},
		"one that did not gets another chance": {"shows a never", "wait 59s", "asks a -> never", "wait 1s", "asks a -> not-yet"},
		"a late write counts for 10 s":         {"late a", "isLate b -> false", "wait 9s", "isLate a -> true", "wait 1s", "isLate a -> false"},
		"or until its own storage responds":    {"late a", "stores b", "isLate a -> true", "stores a", "isLate a -> false"},
	}.run(t, writeVerbs)
}

package session_test

import (
	"cmp"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"testing"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/testutil/testservers"
)

// floorVerbs follow one read at a time. Those that send it return its query.
func floorVerbs(w *world) verbs {
	var plan session.Read
	var sent url.Values
	send := func(next session.Read, first bool) string {
		plan, sent = next, next.Query(first)
		return cmp.Or(strings.ReplaceAll(sent.Encode(), "resourceVersion", "rv"), "consistent")
	}
	return verbs{
		"read": func(args []string) string {
			return send(w.PlanRead(w.now, get(strings.ReplaceAll(args[0], "rv", "resourceVersion"))), true)
		},
		"hedge":   func([]string) string { return send(plan, false) },
		"asAsked": func([]string) string { return send(plan.AsAsked(), true) },
		"answer": func(args []string) string {
			code, _ := strconv.Atoi(args[0])
			w.LearnRead(plan, sent, code, optional(args, 1))
			next, again := plan.Consistent(code, apirequest.AnyServer)
			if again {
				return send(next, true)
			}
			return ""
		},
		"shed": func([]string) string {
			_, again := plan.Consistent(429, apirequest.OwnLoad)
			return fmt.Sprint("again ", again)
		},
		"write":      func(args []string) string { w.LearnWrite(request(args[0], args[1]), optional(args, 2)); return "" },
		"event":      func(args []string) string { w.LearnEvent(get("nodes?watch"), optional(args, 0)); return "" },
		"hasFloor":   func(args []string) string { return fmt.Sprint(w.HasFloor(get(args[0]))) },
		"etcdDown":   func([]string) string { w.LearnEtcdDown(w.now); return "" },
		"etcdUp":     func([]string) string { w.LearnEtcdUp(testservers.New(1)[0]); return "" },
		"allowStale": func([]string) string { w.AllowStaleReads = true; return "" },
	}
}

func TestFloors(t *testing.T) {
	const (
		readA, readB, list = "read nodes/a?rv=0 -> ", "read nodes/b?rv=0 -> ", "read nodes?rv=0 -> "
		firstA, firstList  = readA + "consistent", list + "consistent"
	)
	rows{
		"an object's floor is its own":    {firstA, "answer 200 7", readA + "rv=7", readB + "consistent", firstList},
		"a list's covers its resource":    {firstList, "answer 200 7", readA + "rv=7", list + "rv=7&rvMatch=NotOlderThan", "read pods?rv=0 -> consistent"},
		"other reads go as they are":      {"read nodes?rv=5 -> rv=5", "answer 200 7", "hasFloor nodes -> false", "read pods/p/log?rv=0 -> rv=0"},
		"stale reads may be allowed":      {"allowStale", readA + "rv=0", "hasFloor nodes -> false"},
		"a watch starts from the present": {firstList, "answer 200 7", "read nodes?rv=0&watch=1 -> watch=1"},
		"writes and events raise it, and never lower it": {
			firstA, "answer 200 7", "write PUT nodes/b 9", readA + "rv=9", "event 12", "event 10", readA + "rv=12",
		},
		"a write of unknown version forgets its object":      {firstA, "answer 200 7", readB + "consistent", "answer 200 7", "write DELETE nodes/a", firstA, readB + "rv=7"},
		"and the list's floor":                               {firstList, "answer 200 7", "write DELETE nodes/a", firstList},
		"one that names no object forgets them all":          {firstA, "answer 200 7", "write POST nodes", firstA},
		"a proxy is no write of the object":                  {firstA, "answer 200 7", "write POST nodes/a/proxy", readA + "rv=7"},
		"a 404 names no version":                             {firstA, "answer 200 7", readA + "rv=7", "answer 404", firstA},
		"an error teaches nothing":                           {firstA, "answer 500", firstA},
		"a read that an unknown write overlaps sets nothing": {firstA, "write DELETE nodes/a", "answer 200 7", firstA},
		"nor does a later page":                              {firstA, "read nodes?continue=x -> continue=x", "answer 200 7", firstList},
		"nor a read of an older version":                     {firstA, "read nodes?rv=5 -> rv=5", "answer 200 7", firstList},
		"a cache that is behind is read past":                {firstA, "answer 200 7", readA + "rv=7", "answer 504 -> consistent", "hasFloor nodes -> false"},
		"a consistent hedge that wins drops the floor":       {firstA, "answer 200 7", readA + "rv=7", "hedge -> consistent", "answer 200 3", firstA},
		"a list loses its limit, unless it has no cache":     {"read nodes?rv=0&limit=5 -> consistent", "read events?rv=0&limit=5 -> limit=5"},
		"a cache that is starting gets the limit, once":      {"read nodes?rv=0&limit=5 -> consistent", "shed -> again false", "answer 429 -> limit=5", "answer 429"},
		"without etcd a read goes as it is, for a time":      {firstA, "asAsked -> rv=0", "etcdDown", readA + "rv=0", "wait 5s", firstA},
		"or until storage answers":                           {"etcdDown", readA + "rv=0", "etcdUp", firstA},
	}.run(t, floorVerbs)
}

func TestFloorsForgetOnlyWhatWasUsedLongestAgo(t *testing.T) {
	do := floorVerbs(newWorld(t))
	read := func(name string) (asked string) {
		asked = do["read"]([]string{"nodes/" + name + "?rv=0"})
		do["answer"]([]string{"200", "7"})
		return asked
	}
	read("old")
	read("kept")
	for i := range 4096 {
		read(strconv.Itoa(i))
		if read("kept") != "rv=7" {
			t.Fatalf("an object in use was forgotten after %d others", i)
		}
	}
	asked := read("old")
	if asked != "consistent" {
		t.Errorf("an object that was forgotten was asked for as %q", asked)
	}
}

package session_test

import (
	"fmt"
	"testing"

	"github.com/apilb/apilb/internal/client/session"
)

func kind(target string) session.Kind { return session.KindOf(get(target), get(target).Query) }

func TestWhenAReadIsOverdue(t *testing.T) {
	rows{
		"a kind that has not been seen": {"overdue nodes/a 0s -> 200ms untimed", "overdue nodes/a 50ms -> 300ms untimed"},
		"one slow answer is not usual":  {"took nodes/a 1ms 1ms 900ms", "overdue nodes/b 0s -> 100ms"},
		"several are":                   {"took nodes/a 1ms 1ms 90ms 90ms 90ms", "overdue nodes/a 0s -> 270ms"},
		"a far server":                  {"took nodes/a 5ms", "overdue nodes/a 150ms -> 400ms"},
		"a GET that is always slow is compared now and then": {
			"took nodes/a 299ms", "overdue nodes/a 1ms -> 52ms", "overdue nodes/a 1ms -> 899ms", "wait 16s", "overdue nodes/a 1ms -> 52ms",
		},
		"any hedge is such a comparison":            {"took nodes/a 299ms", "hedge", "overdue nodes/a 1ms -> 899ms"},
		"a list is never hedged early":              {"took nodes 299ms", "overdue nodes 1ms -> 899ms"},
		"a far sooner answer replaces the past":     {"took nodes 1s 1s 1s", "outran nodes 1ms", "overdue nodes 0s -> 100ms"},
		"each selector makes a kind of list":        {"took nodes 1s", "overdue nodes?labelSelector=x 0s -> 200ms untimed"},
		"a cached read is another kind":             {"took nodes/a 1s", "overdue nodes/a?resourceVersion=0 0s -> 200ms untimed"},
		"so is a watch that does not wait for etcd": {"took nodes?watch 1s", "overdue nodes?watch&resourceVersion=5 0s -> 200ms untimed"},
	}.run(t, func(w *world) verbs {
		return verbs{
			"took": func(args []string) string {
				for _, work := range args[1:] {
					w.LearnLatency(kind(args[0]), w.duration(work), false)
				}
				return ""
			},
			"outran": func(args []string) string { w.LearnLatency(kind(args[0]), w.duration(args[1]), true); return "" },
			"hedge":  func([]string) string { w.LearnHedge(w.now); return "" },
			"overdue": func(args []string) string {
				after, known := w.Overdue(w.now, kind(args[0]), w.duration(args[1]))
				if !known {
					return fmt.Sprint(after, " untimed")
				}
				return after.String()
			},
		}
	})
}

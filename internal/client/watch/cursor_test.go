package watch

import (
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/client/wire"
)

func TestWhereAWatchResumes(t *testing.T) {
	const streamed = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan"
	added, bookmark, modified := wire.Event{Type: "ADDED", Version: "9"}, wire.Event{Type: "BOOKMARK", Version: "10"}, wire.Event{Type: "MODIFIED", Version: "11"}
	for name, row := range map[string]struct {
		query  string
		events []wire.Event
		want   string
	}{
		"where it began":                     {"resourceVersion=5", nil, "resourceVersion=5"},
		"at its last event":                  {"resourceVersion=5", []wire.Event{added}, "resourceVersion=9"},
		"before any initial event":           {"", nil, "start again"},
		"among the initial events":           {"", []wire.Event{added}, "nowhere"},
		"after a change, which ends them":    {"", []wire.Event{added, modified}, "resourceVersion=11"},
		"in a streamed list":                 {streamed + "&resourceVersion=5", []wire.Event{added, modified}, "nowhere"},
		"after the bookmark that ends one":   {streamed, []wire.Event{added, bookmark}, "resourceVersion=10"},
		"with no initial events":             {"sendInitialEvents=false", []wire.Event{added}, "resourceVersion=9"},
		"with none, before its first event":  {"sendInitialEvents=false", nil, "nowhere"},
		"after an event that cannot be read": {"resourceVersion=5", []wire.Event{{}}, "nowhere"},
		"with the time that is left":         {"resourceVersion=5&timeoutSeconds=60", []wire.Event{bookmark}, "resourceVersion=10&timeoutSeconds=50"},
		"never with no timeout at all":       {"resourceVersion=5&timeoutSeconds=10", nil, "resourceVersion=5&timeoutSeconds=1"},
	} {
		query, err := url.ParseQuery(row.query)
		if err != nil {
			t.Fatal(err)
		}
		start := time.Unix(1e9, 0)
		c := newCursor(start, query)
		for _, e := range row.events {
			c.advance(e)
		}
		got := "nowhere"
		if c.resumable() {
			got = strings.TrimPrefix(c.query(start.Add(10*time.Second)).Encode(), "allowWatchBookmarks=true&")
		} else if c.restartable() {
			got = "start again"
		}
		if got != row.want {
			t.Errorf("%s: got %s, want %s", name, got, row.want)
		}
	}
}

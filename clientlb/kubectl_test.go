package clientlb_test

import (
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/apilb/apilb/clientlb"
)

// kubectl get --watch asks for a table, sets no timeout, and exits when its watch ends.

func TestATablesWatchGetsBookmarksAndKeepsItsColumns(t *testing.T) {
	simulate(t, func(t *testing.T) {
		f := newFake(t, "127.0.0.1")
		r := open(t, configFor(f.URL), clientlb.Options{})
		// Only a leg's first event has the columns.
		withColumns := `{"type":"ADDED","object":{"metadata":{"resourceVersion":"7"},"columnDefinitions":[]}}` + "\n"
		f.set(from(then(event("BOOKMARK", "6")+event("ADDED", "7"), hang), reply(200, withColumns+event("BOOKMARK", "8")+event("ADDED", "9"))))
		req, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, r.host+podsPath+"?watch=1&resourceVersion=5", nil)
		req.Header.Set("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io")
		resp, err := r.client.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if got, err := io.ReadAll(resp.Body); string(got) != withColumns+event("ADDED", "9") {
			t.Errorf("got %q, %v", got, err)
		}
		expectSeen(t, f, "GET allowWatchBookmarks=true&resourceVersion=5&watch=1", "GET allowWatchBookmarks=true&resourceVersion=6&watch=1")
	})
}

func TestAWatchWithNoTimeoutOutlastsAGracefulStop(t *testing.T) {
	simulate(t, func(t *testing.T) {
		for _, stopping := range []bool{true, false} {
			r := newRig(t, clientlb.Options{})
			r.a.set(from(then(event("MODIFIED", "6"), func(http.ResponseWriter, *http.Request) {
				time.Sleep(2 * time.Second)
				if stopping {
					r.a.setReady(reply(500, "[-]shutdown failed"))
				}
			}), abort))
			r.b.set(from(hang, reply(200, event("DELETED", "7"))))
			r.c.set(hang)
			want := event("MODIFIED", "6")
			if stopping {
				want += event("DELETED", "7")
			}
			r.expect(podsPath+"?watch=true&resourceVersion=5", want)
		}
	})
}

func TestAWatchWithNoVersionLeavesAtItsFirstBookmark(t *testing.T) {
	simulate(t, func(t *testing.T) {
		for _, bookmarks := range []bool{true, false} {
			r := newRig(t, clientlb.Options{})
			r.client.Timeout = 10 * time.Minute
			watchOr := func(watch, other http.HandlerFunc) http.HandlerFunc {
				return func(w http.ResponseWriter, req *http.Request) {
					map[string]http.HandlerFunc{podsPath: watch, podPath: other}[req.URL.Path](w, req)
				}
			}
			r.a.set(watchOr(then(event("ADDED", "3"), func(w http.ResponseWriter, req *http.Request) {
				// Shedding is a reason to leave, with no hurry.
				for i := 0; req.Context().Err() == nil; i++ {
					_, _ = r.do(http.MethodGet, podPath, nil)
					if i == 200 && bookmarks {
						then(event("BOOKMARK", "6"), hang)(w, req)
					}
					time.Sleep(100 * time.Millisecond)
				}
			}), reply(http.StatusTooManyRequests, "")))
			for _, f := range []*fake{r.b, r.c} {
				f.set(watchOr(from(hang, reply(200, event("DELETED", "7"))), reply(200, object("1"))))
			}
			want := event("ADDED", "3")
			if bookmarks {
				want += event("DELETED", "7")
			}
			r.expect(podsPath+"?watch=true", want)
			if len(r.logged("Ending a watch")) > 0 == bookmarks {
				t.Errorf("with bookmarks %t, it logged %q", bookmarks, r.logged(""))
			}
			// The handler may be asleep.
			time.Sleep(time.Second)
		}
	})
}

package clientlb_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/clientlb"
)

func TestACachedReadGivesUpItsGuardOnlyIfNoServerHasEtcd(t *testing.T) {
	for others, want := range map[int]string{500: "cached", 200: "consistent"} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.setAll(func(w http.ResponseWriter, req *http.Request) {
				if req.URL.Query().Get("resourceVersion") == "0" {
					reply(200, "cached")(w, req)
				} else {
					after(8*time.Second, reply(200, "consistent"))(w, req)
				}
			})
			for f, status := range map[*fake]int{r.a: 500, r.b: 500, r.c: others} {
				f.setReady(func(w http.ResponseWriter, req *http.Request) {
					if !slices.Contains(req.URL.Query()["exclude"], "etcd") {
						reply(status, "[-]etcd failed")(w, req)
					}
				})
			}
			r.expect(podsPath+"?resourceVersion=0", want)
			time.Sleep(time.Minute)
			r.expect(podsPath+"?resourceVersion=0&watch=1&timeoutSeconds=1", want)
		})
	}
}

func TestAWatchEndsOnlyIfItIsAheadOfEtcd(t *testing.T) {
	for revision, ahead := range map[string]bool{"4": true, "5": false, "opaque": false} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.setAll(func(w http.ResponseWriter, req *http.Request) {
				if req.URL.Query().Has("watch") {
					then("", after(30*time.Second, reply(200, event("ADDED", "6"))))(w, req)
				} else {
					reply(200, object(revision))(w, req)
				}
			})
			const watch = podsPath + "?watch=1&resourceVersion=5"
			if !ahead {
				r.expect(watch, event("ADDED", "6"))
				// The server has now shown that it has got that far.
				r.sent()
				r.expect(watch, event("ADDED", "6"))
				expectSeen(t, r.a, "GET allowWatchBookmarks=true&resourceVersion=5&watch=1")
				return
			}
			r.expect(watch, "")
			for _, path := range []string{watch, podsPath + "?resourceVersion=5"} {
				if got, err := r.do(http.MethodGet, path, nil); !strings.Contains(got, `"code":410`) || strings.Contains(got, "ERROR") != (path == watch) {
					t.Errorf("%s: got %q, %v", path, got, err)
				}
			}
			time.Sleep(time.Minute)
		})
	}
}

func TestAFloorThatNoCacheReachesIsDropped(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.setAll(reply(200, object("5000")))
		r.expect(podPath+"?resourceVersion=0", object("5000"))
		r.setAll(func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Query().Get("resourceVersion") == "5000" {
				hang(w, req)
			} else {
				reply(200, object("4"))(w, req)
			}
		})
		r.sent()
		for range 10 {
			r.expect(podPath+"?resourceVersion=0", object("4"))
		}
		if sent := r.sent(); sent > 11 {
			t.Errorf("%d requests for 10 reads", sent)
		}
	})
}

func TestAListFromAheadOfEtcdIsNotTriedAgain(t *testing.T) {
	for revision, want := range map[string]string{"4": `"code":410`, "5": "too large"} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.setAll(func(w http.ResponseWriter, req *http.Request) {
				if req.URL.Query().Has("resourceVersion") {
					reply(504, "too large")(w, req)
				} else {
					reply(200, object(revision))(w, req)
				}
			})
			if got, err := r.do(http.MethodGet, podsPath+"?resourceVersion=5", nil); !strings.Contains(got, want) {
				t.Errorf("at revision %s: got %q, %v", revision, got, err)
			}
		})
	}
}

package clientlb_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apilb/apilb/clientlb"
)

func TestAReadSurvivesItsServer(t *testing.T) {
	for name, fault := range map[string]func(*fake){
		"dead":           (*fake).kill,
		"hung":           func(f *fake) { f.set(hang); f.setReady(hang) },
		"stuck":          func(f *fake) { f.set(hang) },
		"breaks off":     func(f *fake) { f.set(then(`{"meta`, abort)) },
		"stalls halfway": func(f *fake) { f.set(then(`{"meta`, hang)) },
		"500":            func(f *fake) { f.set(reply(500, "")) },
		"429":            func(f *fake) { f.set(reply(429, "")) },
		"starting":       func(f *fake) { f.set(reply(403, "")); f.setReady(reply(403, "")) },
		"unready":        func(f *fake) { f.set(reply(404, "")); f.setReady(reply(500, "[-]informer-sync failed")) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				r := newRig(t, clientlb.Options{})
				fault(r.a)
				for range 5 {
					start := time.Now()
					r.expect(podPath, object("1"))
					if time.Since(start) > 300*time.Millisecond {
						t.Errorf("a read took %v", time.Since(start))
					}
				}
			})
		})
	}
}

func TestAReadOutlastsTwoStuckServers(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.set(hang)
		r.b.set(hang)
		start := time.Now()
		r.expect(podPath, object("1"))
		if took := time.Since(start); took > 700*time.Millisecond {
			t.Errorf("it took %v", took)
		}
	})
}

// In an overloaded cluster, verdicts change faster than a read is answered.
func TestAReadThatAVerdictCutOffGetsAnotherRound(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		cutOff := make(chan struct{})
		once := sync.OnceFunc(func() { close(cutOff) })
		r.a.setReady(hang)
		r.a.set(func(w http.ResponseWriter, req *http.Request) { hang(w, req); once() })
		for _, f := range []*fake{r.b, r.c} {
			f.set(func(w http.ResponseWriter, req *http.Request) {
				f.set(reply(http.StatusOK, object("1")))
				<-cutOff
				abort(w, req)
			})
		}
		r.expect(podPath, object("1"))
	})
}

func TestOneLogLineForAFailover(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.kill()
		for range 5 {
			r.expect(podPath, object("1"))
		}
		if lines := r.logged(r.a.address()); len(lines) != 1 || !strings.Contains(lines[0], "connection refused") {
			t.Errorf("got %q", lines)
		}
	})
}

func TestALongResponseIsResumedOnlyIfItIsTheSame(t *testing.T) {
	simulate(t, func(t *testing.T) {
		list := `{"metadata":{"resourceVersion":"7"},"items":["` + strings.Repeat("0123456789", 100_000) + `"]}`
		r := newRig(t, clientlb.Options{})
		r.a.set(then(list[:600_000], abort))
		r.b.set(then(list[:400_000], abort))
		r.c.set(reply(200, list))
		r.expect(podsPath, list)
		if seen := r.c.seen(); !slices.Contains(seen, "GET resourceVersion=7&resourceVersionMatch=Exact") {
			t.Errorf("the server saw %q", seen)
		}

		r = newRig(t, clientlb.Options{})
		r.a.set(then(list[:600_000], abort))
		r.b.set(reply(200, strings.Replace(list, "345", "xxx", 1)))
		r.c.kill()
		if _, err := r.do(http.MethodGet, podsPath, nil); err == nil {
			t.Error("two different answers were spliced")
		}
	})
}

func TestALongResponseIsResumedOnItsOwnServerIfNoOtherAnswers(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.b.kill()
		r.c.kill()
		whole := strings.Repeat("x", 1<<20)
		r.a.set(func(w http.ResponseWriter, req *http.Request) {
			r.a.set(reply(200, whole))
			then(whole[:len(whole)/2], abort)(w, req)
		})
		r.expect(podsPath, whole)

		r.a.set(then(whole[:len(whole)/2], abort))
		if _, err := r.do(http.MethodGet, podsPath, nil); err == nil {
			t.Error("a response that always breaks off was taken as whole")
		}
	})
}

func TestTroubleEverywhereAddsLittleLoad(t *testing.T) {
	simulate(t, func(t *testing.T) {
		for _, status := range []int{429, 503} {
			r := newRig(t, clientlb.Options{})
			for _, f := range []*fake{r.a, r.b, r.c} {
				f.set(reply(status, "no"))
			}
			for range 200 {
				r.expect(podPath, "no")
			}
			if sent := len(r.a.seen()) + len(r.b.seen()) + len(r.c.seen()); sent > 200*104/100+4 {
				t.Errorf("%d: %d requests for 200 reads", status, sent)
			}
		}
	})
}

func TestResponsesThatBreakOffEverywhereAddLittleLoad(t *testing.T) {
	long := `{"metadata":{"resourceVersion":"7"},"items":["` + strings.Repeat("x", 300_000)
	for name, test := range map[string]struct {
		answer http.HandlerFunc
		call   func(*rig)
	}{
		"a read":              {then(`{"meta`, abort), func(r *rig) { r.expectBreak(podPath, `{"meta`) }},
		"a long list":         {then(long, abort), func(r *rig) { r.expectBreak(podsPath, long) }},
		"a conditional write": {then(`{"meta`, abort), func(r *rig) { r.put(podPath, versioned) }},
		"a watch":             {then(`{"type`, abort), func(r *rig) { r.expect(podsPath+"?watch=1&resourceVersion=5", "") }},
	} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.setAll(test.answer)
			for range 100 {
				test.call(r)
			}
			if sent := r.sent(); sent > 104+4 {
				t.Errorf("%s: %d requests for 100 calls", name, sent)
			}
		})
	}
}

// expectBreak wants what plain client-go gets. After an error in place of the response, it would try ten more times.
func (r *rig) expectBreak(path, start string) {
	r.t.Helper()
	if got, err := r.do(http.MethodGet, path, nil); got != start || err == nil {
		r.t.Errorf("GET %s: got %d bytes and %v, want %d and an error", path, len(got), err, len(start))
	}
}

func TestALongAnswerArrivesWhole(t *testing.T) {
	long := `{"metadata":{"resourceVersion":"7"},"data":"` + strings.Repeat("x", 7<<20) + `"}`
	for _, status := range []int{200, 422} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.expect(podPath+"?resourceVersion=0", object("1"))
			r.setAll(reply(status, long))
			if got := r.put(podPath, versioned); got != fmt.Sprint(status, " ", long) {
				t.Errorf("a write's %d has %d bytes of %d", status, len(got), len(long))
			}
			r.expect(podPath, long)
		})
	}
}

func TestServersThatAllLookBadGetLittleMoreLoad(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		// Each is found unready while the next is still well, and the last refuses new connections.
		for i, f := range []*fake{r.a, r.b, r.c} {
			f.set(abort)
			f.setReady(reply(500, "busy"))
			if f == r.c {
				f.setReady(hang)
				r.refuse.Store(new(f.address()))
				f.CloseClientConnections()
			}
			eventually(t, "it looks bad", func() bool {
				_, _ = r.do(http.MethodGet, podPath, nil)
				return len(slices.DeleteFunc(r.lb.Status().Servers, func(s clientlb.ServerStatus) bool { return s.Health < clientlb.Unhealthy })) > i
			})
		}
		r.refuse.Store(nil)
		for _, f := range []*fake{r.a, r.b, r.c} {
			f.seen()
			f.set(func(w http.ResponseWriter, req *http.Request) {
				time.Sleep(700 * time.Millisecond)
				reply(200, "late")(w, req)
			})
		}
		var reads sync.WaitGroup
		for range 20 {
			reads.Go(func() { r.expect(podPath, "late") })
		}
		reads.Wait()
		if sent := len(r.a.seen()) + len(r.b.seen()) + len(r.c.seen()); sent > 20+4 {
			t.Errorf("%d requests for 20 reads", sent)
		}
	})
}

func TestAListThatIsSlowEverywhereIsNotHedged(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.set(func(w http.ResponseWriter, req *http.Request) {
			time.Sleep(600 * time.Millisecond)
			reply(200, "big")(w, req)
		})
		r.expect(podsPath, "big")
		expectSeen(t, r.b)
	})
}

func TestAClientLeavesAServerThatShedsItsWrites(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.set(reply(429, "no"))
		for _, step := range []struct{ path, want string }{{podPath + "/eviction", "no no no no "}, {podsPath, "no no no " + object("1") + " "}} {
			var got string
			for range 4 {
				text, _ := r.do(http.MethodPost, step.path, nil)
				got += text + " "
			}
			if got != step.want {
				t.Errorf("%s: got %q, want %q", step.path, got, step.want)
			}
		}
	})
}

func TestAWriteIsSentAtMostOnce(t *testing.T) {
	simulate(t, func(t *testing.T) {
		for _, test := range []struct{ method, path string }{
			{http.MethodPost, podsPath},
			{http.MethodPut, podPath},
			{http.MethodPatch, podPath},
			{http.MethodDelete, podPath},
			{http.MethodGet, podPath + "/proxy/x"},
			{http.MethodGet, podPath + "/exec"},
			{http.MethodGet, podPath + "/attach"},
			{http.MethodGet, podPath + "/portforward"},
		} {
			r := newRig(t, clientlb.Options{})
			r.a.set(abort)
			if _, err := r.do(test.method, test.path, nil); !clientlb.IsOutcomeUnknown(err) {
				t.Errorf("%v: got %v", test, err)
			}
			expectSeen(t, r.a, test.method)
			expectSeen(t, r.b)
		}
	})
}

func TestAWriteThatReachedNobodyGoesOn(t *testing.T) {
	simulate(t, func(t *testing.T) {
		for _, body := range []io.Reader{strings.NewReader("body"), io.MultiReader(strings.NewReader("body"))} {
			r := newRig(t, clientlb.Options{})
			r.a.kill()
			r.b.kill()
			if _, err := r.do(http.MethodPost, podsPath, body); err != nil {
				t.Error(err)
			}
			expectSeen(t, r.c, "POST body")
			r.c.kill()
			eventually(t, "a plain error when all are down", func() bool {
				_, err := r.do(http.MethodPost, podsPath, nil)
				return err != nil && !clientlb.IsOutcomeUnknown(err)
			})
		}
	})
}

func TestAWriteWaitsForTheOnlyServerThatIsMerelySlowToConnect(t *testing.T) {
	simulate(t, func(t *testing.T) {
		f := newFake(t, "127.0.0.1")
		config := configFor("https://127.0.0.1:1")
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if address == f.address() {
				time.Sleep(1500 * time.Millisecond)
			}
			return dial(ctx, network, address)
		}
		if _, err := open(t, config, clientlb.Options{Servers: []string{f.URL}}).do(http.MethodPost, podsPath, nil); err != nil {
			t.Error(err)
		}
		expectSeen(t, f, "POST")
	})
}

func TestAWatchEndsOnceItsTokenHasExpired(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		// A hedge must not win.
		r.b.set(hang)
		r.c.set(hang)
		r.a.set(then(event("ADDED", "6"), func(w http.ResponseWriter, req *http.Request) {
			for _, f := range []*fake{r.a, r.b, r.c} {
				f.set(reply(401, ""))
				f.setReady(reply(401, ""))
			}
			hang(w, req)
		}))
		r.expect(podsPath+"?watch=true&resourceVersion=5", event("ADDED", "6"))
	})
}

func TestAWriteOutlastsAServerThatIsOnlyUnready(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.setReady(reply(500, "[-]shutdown failed"))
		r.a.set(func(w http.ResponseWriter, req *http.Request) {
			for r.lb.Status().Preferred == r.a.URL && req.Context().Err() == nil {
				time.Sleep(10 * time.Millisecond)
			}
			reply(201, "made")(w, req)
		})
		if got, err := r.do(http.MethodPost, podsPath, nil); got != "made" {
			t.Errorf("got %q, %v", got, err)
		}
	})
}

func event(kind, version string) string {
	return `{"type":"` + kind + `","object":` + object(version) + "}\n"
}

// from serves a watch from version 5 with start, and one from a later version with resume.
func from(start, resume http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		map[string]http.HandlerFunc{"5": start, "6": resume, "7": resume}[req.URL.Query().Get("resourceVersion")](w, req)
	}
}

func TestAWatchIsSplicedAtItsLastWholeEvent(t *testing.T) {
	simulate(t, func(t *testing.T) {
		// Any server may be asked from any version passed: by a hedge, by a move that
		// starts before the last event is read, or because a ping has cleared it.
		r := newRig(t, clientlb.Options{})
		r.a.set(from(then(event("MODIFIED", "6")+event("BOOKMARK", "7")+`{"type":"MOD`, abort), abort))
		r.b.set(from(hang, reply(200, `{"type":"ERROR","object":{"code":410}}`+"\n")))
		r.c.set(from(hang, reply(200, event("DELETED", "8"))))
		// The caller asked for no bookmarks, and gets none.
		r.expect(podsPath+"?watch=true&resourceVersion=5", event("MODIFIED", "6")+event("DELETED", "8"))
	})
}

func TestAWatchThatCannotBeResumedEndsAsAReflectorNeeds(t *testing.T) {
	simulate(t, func(t *testing.T) {
		// Among the initial events there is no version to resume from.
		r := newRig(t, clientlb.Options{})
		r.a.set(then(event("ADDED", "9")+event("ADDED", "3"), hang))
		r.a.setReady(hang)
		r.b.set(hang)
		r.c.set(hang)
		r.expect(podsPath+"?watch=true&sendInitialEvents=true", event("ADDED", "9")+event("ADDED", "3"))

		// When no server can resume it, the caller must hear so, and the watch must end whether or not the server's has yet.
		r = newRig(t, clientlb.Options{})
		gone := `{"type":"ERROR","object":{"code":410}}` + "\n"
		for _, f := range []*fake{r.a, r.b, r.c} {
			f.set(then(gone, hang))
		}
		for i := 0; i < 20 && !t.Failed(); i++ {
			r.expect(podsPath+"?watch=true&resourceVersion=5", gone)
		}
	})
}

func TestAWatchGoesToAServerThatIsSittingOutItsHoldRatherThanRelist(t *testing.T) {
	simulate(t, func(t *testing.T) {
		for _, recovered := range []bool{true, false} {
			r := newRig(t, clientlb.Options{})
			r.a.setReady(reply(500, "[-]etcd failed"))
			r.a.set(reply(500, ""))
			eventually(t, "the client gives the server up", func() bool {
				_, _ = r.do(http.MethodGet, podPath, nil)
				return len(r.logged("no_storage")) > 0
			})
			want := `{"type":"ERROR","object":{"code":410}}` + "\n"
			r.b.set(reply(200, want))
			r.c.set(reply(200, want))
			r.a.set(reply(200, event("MODIFIED", "6")))
			if recovered {
				r.a.setReady(reply(200, "ok"))
				want = event("MODIFIED", "6")
			}
			r.expect(podsPath+"?watch=true&resourceVersion=5", want)
		}
	})
}

// There is one server, so that nothing is hedged and the requests can be compared exactly.
func TestCachedReadsAskForTheNewestVersionSeen(t *testing.T) {
	simulate(t, func(t *testing.T) {
		f := newFake(t, "127.0.0.1")
		r := open(t, configFor(f.URL), clientlb.Options{})
		for _, step := range []struct {
			path   string
			status int
			body   string
			want   string
		}{
			{podPath + "?resourceVersion=0", 200, object("5"), "GET"},
			{podPath + "?resourceVersion=0", 200, object("5"), "GET resourceVersion=5"},
			{podsPath + "/other?resourceVersion=0", 200, object("2"), "GET"},
			{podsPath + "?resourceVersion=0&limit=500", 200, object("10"), "GET"},
			{podPath, 200, object("12"), "GET"},
			{podsPath + "?resourceVersion=0", 200, object("12"), "GET resourceVersion=12&resourceVersionMatch=NotOlderThan"},
			{podsPath + "?watch=1&resourceVersion=0", 200, event("ADDED", "15"), "GET allowWatchBookmarks=true&watch=1"},
			{podsPath + "/third?resourceVersion=0", 404, "", "GET resourceVersion=15"},
			{podsPath + "/third?resourceVersion=0", 404, "", "GET"},
			{podsPath + "?resourceVersion=0", 200, object("opaque"), "GET"},
			{podsPath + "?resourceVersion=0", 200, object("20"), "GET"},
			{podsPath + "?resourceVersion=3", 200, object("20"), "GET resourceVersion=3"},
		} {
			f.set(reply(step.status, step.body))
			r.expect(step.path, step.body)
			expectSeen(t, f, step.want)
		}
		// etcd is restored from a backup, so no cache will reach the floor.
		f.set(func(w http.ResponseWriter, req *http.Request) {
			reply(map[bool]int{true: 504, false: 200}[req.URL.Query().Has("resourceVersion")], object("4"))(w, req)
		})
		r.expect(podPath+"?resourceVersion=0", object("4"))
		expectSeen(t, f, "GET resourceVersion=20", "GET")
	})
}

func TestAnIdleClientPingsOnceInFiveSeconds(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.set(then("", hang))
		r.client.Timeout = 0
		for range 5 {
			resp, err := r.client.Get(r.host + podsPath + "?watch=true&resourceVersion=1")
			if err != nil {
				t.Fatal(err)
			}
			defer resp.Body.Close()
		}
		time.Sleep(10 * time.Minute)
		// One more a minute measures the round trip, and keeps the connection open.
		if own, other := r.a.pinged(), r.b.pinged(); own < 118 || own > 120+11 || other < 9 || other > 11 {
			t.Errorf("in ten minutes, %d pings of its own server and %d of another", own, other)
		}
	})
}

func TestNothingElseChanges(t *testing.T) {
	simulate(t, func(t *testing.T) {
		f, elsewhere := newFake(t, "127.0.0.1"), newFake(t, "127.0.0.1")
		config, wrapped := configFor("https://127.0.0.1:1"), 0
		config.Wrap(func(next http.RoundTripper) http.RoundTripper {
			return roundTripFunc(func(req *http.Request) (*http.Response, error) { wrapped++; return next.RoundTrip(req) })
		})
		r := open(t, config, clientlb.Options{Servers: []string{config.Host, f.URL}})
		f.set(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "7")
			w.Header().Set("Warning", `299 - "old"`)
			w.WriteHeader(http.StatusTooManyRequests)
		})
		resp, err := r.client.Get(r.host + podPath)
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		if got := fmt.Sprint(resp.StatusCode, resp.Header["Retry-After"], resp.Header["Warning"], wrapped); got != `429 [7] [299 - "old"] 1` {
			t.Errorf("got %s", got)
		}

		f.set(hang)
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
			req, _ := http.NewRequestWithContext(ctx, method, r.host+podPath, nil)
			if _, err := r.client.Do(req); !errors.Is(err, context.DeadlineExceeded) || clientlb.IsOutcomeUnknown(err) { //nolint:bodyclose // It fails.
				t.Errorf("%s: a timeout came back as %v", method, err)
			}
			cancel()
		}

		r.host = elsewhere.URL
		r.expect(podPath+"?resourceVersion=0", object("1"))
		expectSeen(t, elsewhere, "GET resourceVersion=0")
	})
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// Plain client-go would not wait at all, since the config's own server works.
func TestANewClientsFirstListLeavesAServerThatFinishesNoHandshake(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.TLS.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			<-t.Context().Done()
			return nil, t.Context().Err()
		}
		began := time.Now()
		r.expect(podsPath, object("1"))
		if took := time.Since(began); took > time.Second {
			t.Errorf("it took %v", took)
		}
	})
}

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

// flaw is what a broken balancer does with a request, which it may change.
type flaw func(next http.RoundTripper, req *http.Request) (*http.Response, error)

// only has the flaw for the requests that match.
func (f flaw) only(match func(*http.Request) bool) flaw {
	return func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		if match(req) {
			return f(next, req)
		}
		return next.RoundTrip(req)
	}
}

func isWrite(req *http.Request) bool { return req.Method != http.MethodGet }
func isWatch(req *http.Request) bool { return req.URL.Query().Has("watch") }

func isRenewal(req *http.Request) bool {
	return isWrite(req) && strings.Contains(req.URL.Path, "/leases/")
}

func sendAndDrop(next http.RoundTripper, req *http.Request) {
	if resp, err := next.RoundTrip(req.Clone(req.Context())); err == nil {
		resp.Body.Close()
	}
	req.Body, _ = req.GetBody()
}

func sendsTwice(next http.RoundTripper, req *http.Request) (*http.Response, error) {
	sendAndDrop(next, req)
	return next.RoundTrip(req)
}

func hidesTheAnswer(next http.RoundTripper, req *http.Request) (*http.Response, error) {
	sendAndDrop(next, req)
	return nil, context.Canceled
}

func onlyPretends(next http.RoundTripper, req *http.Request) (*http.Response, error) {
	req.URL.RawQuery = "dryRun=All"
	return next.RoundTrip(req)
}

func neverAnswers(_ http.RoundTripper, req *http.Request) (*http.Response, error) {
	<-req.Context().Done()
	return nil, req.Context().Err()
}

// deliversLate sends each write again after the next, as a server that wakes with an abandoned copy applies it.
func deliversLate() flaw {
	var abandoned *http.Request
	return func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		resp, err := next.RoundTrip(req)
		if abandoned != nil {
			sendAndDrop(next, abandoned)
		}
		abandoned = req.Clone(context.WithoutCancel(req.Context()))
		abandoned.Body, _ = req.GetBody()
		return resp, err
	}
}

// resumesFrom ends each watch after a second, and resumes it from the wrong version.
func resumesFrom(version func(first string) string) flaw {
	var first atomic.Pointer[string]
	return func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		query := req.URL.Query()
		query.Set("timeoutSeconds", "1")
		if !query.Has("sendInitialEvents") {
			first.CompareAndSwap(nil, new(query.Get("resourceVersion")))
			query.Set("resourceVersion", version(*first.Load()))
		}
		req.URL.RawQuery = query.Encode()
		return next.RoundTrip(req)
	}
}

// stallsOnce holds the first request for longer than is allowed, however busy the machine is.
func stallsOnce(ctx context.Context, run *traffic.Run) flaw {
	var stalled atomic.Bool
	return func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		first, start := !stalled.Swap(true), time.Now()
		for first && run.Waited(start) <= traffic.MaxWait && ctx.Err() == nil {
			time.Sleep(100 * time.Millisecond)
		}
		return next.RoundTrip(req)
	}
}

// replays gives every second request the first answer, as a server with a stalled cache would.
func replays() flaw {
	var first atomic.Pointer[[]byte]
	var count atomic.Int64
	return func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		resp, err := next.RoundTrip(req)
		if err != nil {
			return nil, err
		}
		body, err := io.ReadAll(resp.Body)
		resp.Body.Close()
		if err != nil {
			return nil, err
		}
		first.CompareAndSwap(nil, &body)
		if count.Add(1)%2 == 0 {
			body = *first.Load()
		}
		resp.Body = io.NopCloser(bytes.NewReader(body))
		return resp, nil
	}
}

// takesBack lets one read succeed for each key, and spoils the later ones, as a move to a server that lags would.
func takesBack(key func(*http.Request) string, spoil func(*http.Request)) flaw {
	var granted sync.Map
	return func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		name := key(req)
		if _, again := granted.Load(name); again {
			spoil(req)
		}
		resp, err := next.RoundTrip(req)
		if err == nil && resp.StatusCode == http.StatusOK {
			granted.Store(name, true)
		}
		return resp, err
	}
}

// Each check must be able to fail, so each is run on a client that is broken in its way.
func TestTheChecksCatchBrokenBalancers(t *testing.T) {
	c := shared(t)
	run := traffic.Start(t, c)
	// wants has the check that each group must fail.
	wants := map[string]string{"absent": "there was no traffic to judge", "unbalanced": "reads failed"}
	run.Add("unbalanced", c.Config(cluster.Address(cluster.IP(9))), traffic.Cached)
	broken := func(group, want string, mix traffic.Mix, match func(*http.Request) bool, f flaw) {
		// The first server started with an empty etcd, so for a while no version is too old for it.
		config := c.Config(c.Servers[1].Address)
		config.ContentType = "application/json"
		config.Wrap(func(next http.RoundTripper) http.RoundTripper {
			return roundTripFunc(func(req *http.Request) (*http.Response, error) { return f.only(match)(next, req.Clone(req.Context())) })
		})
		run.Add(group, config, mix)
		wants[group] = want
	}
	busy := traffic.Mix{ReadEvery: 200 * time.Millisecond, WriteEvery: 300 * time.Millisecond}
	fresh := traffic.Mix{FreshEvery: 2 * time.Second, NoInformer: true}
	always := func(*http.Request) bool { return true }
	user := func(req *http.Request) string { return req.Header.Get("Impersonate-User") }
	path := func(req *http.Request) string { return req.URL.Path }

	broken("repeats", "writes were applied twice", busy, isWrite, sendsTwice)
	broken("hides", "writes were applied, and failed without saying that their outcome is unknown", busy, isWrite, hidesTheAnswer)
	broken("loses", "acknowledged writes were lost", busy, isWrite, onlyPretends)
	broken("reorders", "objects stepped back", traffic.Mix{CountEvery: 300 * time.Millisecond, NoInformer: true}, isWrite, deliversLate())
	broken("rewinds", "events were repeated", traffic.WatchOnly, isWatch, resumesFrom(func(first string) string { return first }))
	broken("expires", "relists", traffic.WatchOnly, isWatch, resumesFrom(func(string) string { return "1" }))
	broken("skips", "events were missed", traffic.WatchOnly, isWatch, resumesFrom(func(string) string { time.Sleep(time.Second); return "0" }))
	broken("stalls", "a read stalled", traffic.Cached, always, stallsOnce(t.Context(), run))
	broken("replays", "reads went back in time", traffic.Cached, always, replays())
	broken("freezes", "an informer was stale", traffic.Mix{ClassicList: true}, isWatch, neverAnswers)
	broken("never lists", "an informer was stale", busy, isWatch, neverAnswers)
	broken("drops renewals", "lease renewals failed", traffic.Mix{UpdateEvery: time.Second, NoInformer: true}, isRenewal,
		func(http.RoundTripper, *http.Request) (*http.Response, error) { return nil, context.Canceled })
	broken("forgets rights", "uses of a fresh RoleBinding failed", fresh, func(req *http.Request) bool { return user(req) != "" },
		takesBack(user, func(req *http.Request) { req.Header.Set("Impersonate-User", "stranger") }))
	broken("forgets resources", "uses of a fresh CRD failed", fresh, func(req *http.Request) bool { return strings.HasSuffix(path(req), "/things") },
		takesBack(path, func(req *http.Request) { req.URL.Path += "-unknown" }))
	run.Add("sound", c.Config(c.Servers[0].Address), traffic.Mix{ReadEvery: 200 * time.Millisecond, WriteEvery: time.Second, UpdateEvery: time.Second, CountEvery: 300 * time.Millisecond})

	// What became of the writes is known only at the end.
	atTheEnd := []string{"repeats", "hides", "loses"}
	cluster.Eventually(t, "each client has gone wrong", func() error {
		h := run.Peek()
		for group, want := range wants {
			s := h.Judge(group)
			switch {
			case slices.Contains(atTheEnd, group) && s.Writes > 0:
			case group == "reorders" && s.Kinds[traffic.Count].Count-s.Kinds[traffic.Count].Failed > 1:
			case !strings.Contains(fmt.Sprint(s.Broken()), want):
				return fmt.Errorf("%s has not: %+v", group, s)
			}
		}
		return nil
	})
	h := run.Finish()
	for group, want := range wants {
		contains(t, fmt.Sprint(group, ": ", h.Judge(group).Broken()), want)
	}
	for _, check := range traffic.Checks() {
		if !slices.Contains(slices.Collect(maps.Values(wants)), check) {
			t.Errorf("no client here trips the check %q", check)
		}
	}
	h.Keeps(t, "sound")
	h.Allowing(2*cluster.Patience).Keeps(t, "freezes")
}

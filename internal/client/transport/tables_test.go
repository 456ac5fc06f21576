package transport

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/utils/lru"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

func newCall(method, target string) *call {
	req := httptest.NewRequest(method, target, http.NoBody)
	return &call{req: req, request: classify(req, req.URL.Path, false)}
}

func TestClassify(t *testing.T) {
	for _, test := range []struct {
		method, target   string
		class            class
		resource, object string
		stored           bool
	}{
		{"GET", "/api/v1/namespaces/n/pods/p", classGet, "/pods", "n/p", true},
		{"GET", "/api/v1/namespaces/n/pods/p?resourceVersion=0", classGet, "/pods", "n/p", false},
		{"GET", "/api/v1/namespaces/n", classGet, "/namespaces", "/n", true},
		{"GET", "/api/v1/namespaces/n/status", classGet, "/namespaces", "/n", true},
		{"GET", "/apis/apps/v1/deployments", classList, "apps/deployments", "", true},
		{"GET", "/apis/apps/v1/deployments?watch=False", classList, "apps/deployments", "", true},
		{"GET", "/apis/apps/v1/deployments?watch", classWatch, "apps/deployments", "", false},
		{"GET", "/api/v1/watch/namespaces/n/pods/p", classWatch, "/pods", "n/p", false},
		{"GET", "/api/v1/namespaces/n/pods/p/log", classStream, "/pods", "n/p", true},
		{"GET", "/api/v1/namespaces/n/pods/p/proxy/x", classOnce, "/pods", "n/p", false},
		{"GET", "/apis/kubevirt.io/v1/namespaces/n/vms/v/restart", classOnce, "kubevirt.io/vms", "n/v", true},
		{"POST", "/apis/authentication.k8s.io/v1/tokenreviews", classOnce, "authentication.k8s.io/tokenreviews", "", false},
		{"DELETE", "/api/v1/nodes/a", classOnce, "/nodes", "/a", true},
		{"GET", "/apis/apps/v1", classGet, "", "", false},
		{"GET", "/openapi/v3", classList, "", "", false},
		{"GET", "/readyz", classStream, "", "", false},
	} {
		c := newCall(test.method, test.target)
		if c.class != test.class || c.resource != test.resource || c.object != test.object || c.stored(c.query) != test.stored {
			t.Errorf("%s %s: got %+v, stored %t", test.method, test.target, c.request, c.stored(c.query))
		}
	}
}

func TestWhereAWatchResumes(t *testing.T) {
	added, bookmark, modified := wire.Event{Type: "ADDED", Version: "9"}, wire.Event{Type: "BOOKMARK", Version: "10"}, wire.Event{Type: "MODIFIED", Version: "11"}
	for _, test := range []struct {
		query  string
		events []wire.Event
		want   string
	}{
		{"resourceVersion=5", nil, "resourceVersion=5"},
		{"resourceVersion=5", []wire.Event{added}, "resourceVersion=9"},
		{"", nil, "start again"},
		{"", []wire.Event{added}, "nowhere"},
		{"", []wire.Event{added, modified}, "resourceVersion=11"},
		{"sendInitialEvents=true&resourceVersionMatch=NotOlderThan&resourceVersion=5", []wire.Event{added, modified}, "nowhere"},
		{"sendInitialEvents=true&resourceVersionMatch=NotOlderThan", []wire.Event{added, bookmark}, "resourceVersion=10"},
		{"sendInitialEvents=false", []wire.Event{added}, "resourceVersion=9"},
		{"resourceVersion=5&timeoutSeconds=60", []wire.Event{bookmark}, "resourceVersion=10&timeoutSeconds=50"},
	} {
		synctest.Test(t, func(t *testing.T) {
			query, _ := url.ParseQuery(test.query)
			c := newCursor(query, nil)
			for _, e := range test.events {
				c.advance(e)
			}
			time.Sleep(10 * time.Second)
			got := "nowhere"
			if c.resumable() {
				got = strings.TrimPrefix(c.query().Encode(), "allowWatchBookmarks=true&")
			} else if c.restartable() {
				got = "start again"
			}
			if got != test.want {
				t.Errorf("%q after %v: got %s, want %s", test.query, test.events, got, test.want)
			}
		})
	}
}

func TestFloorsForgetOnlyWhatWasUsedLongestAgo(t *testing.T) {
	f := &floors{byResource: lru.New(maxResources)}
	read := func(name string) (asked string) {
		g := f.guard(newCall("GET", "/api/v1/nodes/"+name+"?resourceVersion=0"))
		g.sawData(wire.For("application/json"), []byte(`{"metadata":{"resourceVersion":"7"}}`), g.query(true))
		return g.query(true).Encode()
	}
	read("old")
	read("kept")
	for i := range maxObjects {
		if read(fmt.Sprint(i)); read("kept") != "resourceVersion=7" {
			t.Fatalf("an object in use was forgotten after %d others", i)
		}
	}
	if asked := read("old"); asked != "" {
		t.Errorf("an object that was forgotten was asked for as %q", asked)
	}
}

func TestWhenAReadIsOverdue(t *testing.T) {
	const ms = time.Millisecond
	for _, test := range []struct {
		rtt   time.Duration
		times []time.Duration
		want  time.Duration
	}{
		{0, nil, 200 * ms},
		{0, []time.Duration{ms, ms, 900 * ms}, 100 * ms},
		{0, []time.Duration{ms, ms, 90 * ms, 90 * ms, 90 * ms}, 270 * ms},
		{150 * ms, []time.Duration{155 * ms}, 400 * ms},
		// It is slow every time, so it is compared with another server's.
		{ms, []time.Duration{300 * ms}, 52 * ms},
	} {
		u, k := usualTimes{times: lru.New(maxKinds)}, kind{class: classGet}
		for _, took := range test.times {
			u.observe(k, took, test.rtt, false)
		}
		if got, _ := u.overdue(k, test.rtt); got != test.want {
			t.Errorf("%+v: got %v", test, got)
		}
	}
}

func TestPathsToServersThatAreGoneAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, r := pool.New(pool.Config{}), &route{}
		defer p.Close()
		for i := range 10 {
			name := fmt.Sprint("server-", i, ":1")
			p.Update(snapshot.Snapshot{Members: []snapshot.Member{{Address: name, Endpoint: balancer.Endpoint{Name: name}}}})
			time.Sleep(time.Hour)
			r.pathTo(p.Home())
		}
		for s := range r.paths.Range {
			if s != p.Home() {
				t.Errorf("it keeps %v", s.(*pool.Server).Target())
			}
		}
	})
}

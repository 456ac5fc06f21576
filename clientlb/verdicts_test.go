package clientlb_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/testutil/testxds"
)

func TestWhatAServerOnlyPassesOnIsNotHeldAgainstIt(t *testing.T) {
	for name, test := range map[string]struct {
		path   string
		answer http.HandlerFunc
	}{
		"an aggregated API dies halfway": {"/apis/metrics.k8s.io/v1beta1/nodes", then(`{"items":[`, abort)},
		"a pod answers 429":              {podPath + "/proxy/", reply(429, "")},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				r := newRig(t, clientlb.Options{})
				r.a.set(test.answer)
				for range 5 {
					_, _ = r.do(http.MethodGet, test.path, nil)
				}
				time.Sleep(10 * time.Second)
				if len(r.logged("")) > 0 {
					t.Errorf("got %q", r.logged(""))
				}
			})
		})
	}
}

func TestABrokenConnectionDoesNotWorsenAHold(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		broken := make(chan struct{})
		r.a.set(func(w http.ResponseWriter, req *http.Request) {
			if req.Method == http.MethodPut {
				<-broken
				abort(w, req)
			}
			reply(429, "")(w, req)
		})
		go func() { _, _ = r.do(http.MethodPut, podPath, nil) }()
		time.Sleep(10 * time.Millisecond)
		for range 3 {
			_, _ = r.do(http.MethodPost, podsPath, nil)
		}
		close(broken)
		time.Sleep(2 * time.Second)
		for _, s := range r.lb.Status().Servers {
			if s.URL == r.a.URL && (s.Health != clientlb.Degraded || !strings.HasPrefix(s.Reason, "shedding")) {
				t.Errorf("got %+v", s)
			}
		}
	})
}

func TestAPingThatWasCancelledDoesNotShowThatAServerIsReady(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.set(reply(403, "starting"))
		r.a.setReady(hang)
		// The first is hedged, which cancels its ping.
		for range 3 {
			r.expect(podPath, object("1"))
		}
	})
}

func TestALogThatIsStuckHoldsNothingUp(t *testing.T) {
	simulate(t, func(t *testing.T) {
		stuck, live := make(chan struct{}), newFake(t, "127.0.0.1")
		lb, err := clientlb.New(t.Context(), configFor(live.URL), clientlb.Options{
			Servers: []string{"https://127.0.0.1:1", "https://127.0.0.1:2"}, Logger: funcr.New(func(_, _ string) { <-stuck }, funcr.Options{}),
		})
		if err != nil {
			t.Fatal(err)
		}
		defer lb.Close()
		defer close(stuck)
		r := &rig{t: t, host: live.URL}
		r.client, _ = rest.HTTPClientFor(lb.Config())
		r.expect(podPath, object("1"))
	})
}

// It is so, too, if a release of client-go keeps its transport in a holder that is not known here.
func TestATransportThatCannotVerifyAdvertisedServersSaysSo(t *testing.T) {
	advertised, configured := newFake(t, sharedName), newFake(t, "127.0.0.1")
	config := &rest.Config{Host: configured.URL, Transport: roundTripFunc((&http.Transport{TLSClientConfig: ca.Config(nil), DialContext: dial}).RoundTrip)}
	r := open(t, config, clientlb.Options{Bootstrap: testxds.Start(t, testxds.Member(advertised.address())).Bootstrap})
	r.awaitPreferred(advertised.URL)
	r.expect(podPath, object("1"))
	if status := r.lb.Status(); status.Preferred != configured.URL || !strings.Contains(fmt.Sprint(status), "untrusted") {
		t.Errorf("got %+v", status)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !strings.Contains(fmt.Sprint(r.logs), "Not using the advertised servers") {
		t.Errorf("it logged %q", r.logs)
	}
}

func TestAWatchDoesNotWaitLongForAServerThatHungBeforeItsReturn(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.refuse.Store(new(r.a.address()))
		asked := make(chan time.Time, 100)
		r.a.set(func(w http.ResponseWriter, req *http.Request) {
			r.a.setReady(hang)
			asked <- time.Now()
			hang(w, req)
		})
		var since time.Time
		r.b.set(then(event("ADDED", "6"), func(w http.ResponseWriter, req *http.Request) {
			r.refuse.Store(nil)
			since = <-asked
			reply(200, event("ADDED", "7"))(w, req)
		}))
		r.expect(podsPath+"?watch=true&resourceVersion=5", event("ADDED", "6")+event("ADDED", "7"))
		if time.Since(since) > 700*time.Millisecond {
			t.Errorf("an event was held up for %v", time.Since(since))
		}
	})
}

package clientlb_test

import (
	"bufio"
	"context"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
)

// countDials gives the rig a client whose connections take a moment to open, and returns their count.
func (r *rig) countDials() *atomic.Int64 {
	dials, config := new(atomic.Int64), r.lb.Config()
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		time.Sleep(5 * time.Millisecond)
		return dial(ctx, network, address)
	}
	r.client, _ = rest.HTTPClientFor(config)
	return dials
}

// watchMany opens that many watches at once, and returns the count of their events. They end with the test.
func (r *rig) watchMany(n int) *atomic.Int64 {
	events := new(atomic.Int64)
	for range n {
		go func() {
			req, _ := http.NewRequestWithContext(r.t.Context(), http.MethodGet, r.host+podsPath+"?watch=1&resourceVersion=5", nil)
			resp, err := r.client.Do(req)
			if err != nil {
				r.t.Error(err)
				return
			}
			defer resp.Body.Close()
			for lines := bufio.NewScanner(resp.Body); lines.Scan(); {
				events.Add(1)
			}
		}()
	}
	return events
}

// watchesOr serves watches with the first handler, and all else with the second.
func watchesOr(watch, other http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Query().Has("watch") {
			watch(w, req)
		} else {
			other(w, req)
		}
	}
}

func TestManyWatchesOpenAndMoveOverFewConnections(t *testing.T) {
	const watches, needed = 600, 600 / streamsPerConnection
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		dials, ok := r.countDials(), reply(200, object("5"))
		r.setAll(watchesOr(after(2*time.Second, reply(200, event("BOOKMARK", "5"))), ok))
		r.a.set(watchesOr(then("", hang), ok))
		events := r.watchMany(watches)
		// Each server has a connection for pings too.
		time.Sleep(2 * time.Minute)
		if n, sent := dials.Swap(0), r.sent(); n > needed+3 || sent > watches+needed {
			t.Errorf("opening them and two quiet minutes took %d connections and %d requests", n, sent)
		}

		r.setAll(watchesOr(after(20*time.Millisecond, then(event("ADDED", "6"), hang)), ok))
		r.a.set(hang)
		r.a.setReady(hang)
		var writes sync.WaitGroup
		for range 30 {
			time.Sleep(100 * time.Millisecond)
			onTheMove := r.lb.Status().Preferred != r.a.URL
			writes.Go(func() {
				start := time.Now()
				if got := r.put(podPath, versioned); got != "200 "+object("5") || onTheMove && time.Since(start) > 10*time.Millisecond {
					t.Errorf("a write got %q after %v", got, time.Since(start))
				}
			})
		}
		writes.Wait()
		if events.Load() != watches || dials.Load() > needed+2 || len(r.logged("Failing over")) != 1 {
			t.Errorf("after 3 s, %d watches have moved, over %d connections, and the log has %.900s", events.Load(), dials.Load(), strings.Join(r.logged(""), "\n"))
		}
	})
}

func TestWatchesThatAreSlowToOpenHoldOthersUpOnlyBriefly(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.setAll(func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Path == podsPath {
				time.Sleep(10 * time.Second)
			}
			reply(200, event("ADDED", "6"))(w, req)
		})
		r.watchMany(50)
		time.Sleep(time.Millisecond)
		start := time.Now()
		r.expect("/api/v1/nodes?watch=1&resourceVersion=5&timeoutSeconds=5", event("ADDED", "6"))
		if took := time.Since(start); took > 300*time.Millisecond {
			t.Errorf("it took %v", took)
		}
		time.Sleep(time.Minute)
	})
}

func TestMoreReadsThanTheBudgetPaysForSurviveTheirServer(t *testing.T) {
	for name, fault := range map[string]func(*fake, chan struct{}){
		"it dies":            func(f *fake, _ chan struct{}) { f.kill() },
		"it breaks them off": func(_ *fake, broken chan struct{}) { close(broken) },
	} {
		simulate(t, func(t *testing.T) {
			r, broken := newRig(t, clientlb.Options{}), make(chan struct{})
			r.setAll(after(5*time.Millisecond, reply(200, "ok")))
			r.a.set(then("o", func(w http.ResponseWriter, req *http.Request) {
				select {
				case <-broken:
					abort(w, req)
				case <-req.Context().Done():
				}
			}))
			var reads sync.WaitGroup
			for range 80 {
				reads.Go(func() {
					if got, err := r.do(http.MethodGet, podPath, nil); got != "ok" {
						t.Errorf("%s: got %q, %v", name, got, err)
					}
				})
			}
			time.Sleep(50 * time.Millisecond)
			fault(r.a, broken)
			reads.Wait()
		})
	}
}

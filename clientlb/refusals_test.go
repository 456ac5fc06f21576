package clientlb_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/clientlb"
)

var affinities = []clientlb.Affinity{clientlb.AffinityClient, clientlb.AffinityNone, clientlb.AffinityLocal, clientlb.AffinityResource}

func after(d time.Duration, next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		select {
		case <-time.After(d):
			next(w, req)
		case <-req.Context().Done():
		}
	}
}

// forPods answers for pods with the first handler, and for all else with an object.
func forPods(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if strings.HasPrefix(req.URL.Path, podsPath) {
			next(w, req)
		} else {
			reply(200, object("1"))(w, req)
		}
	}
}

func (r *rig) setAll(handler http.HandlerFunc) {
	for _, f := range []*fake{r.a, r.b, r.c} {
		f.set(handler)
	}
}

func (r *rig) sent() int { return len(r.a.seen()) + len(r.b.seen()) + len(r.c.seen()) }

const nodePath = "/api/v1/nodes/n"

func TestARefusalNeverWinsAHedge(t *testing.T) {
	for _, status := range []int{401, 403, 404} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.setAll(reply(status, "no"))
			r.a.set(after(2*time.Second, reply(200, "yes")))
			r.expect(podPath, "yes")
			expectSeen(t, r.a, "GET")
			expectSeen(t, r.b, "GET")
		})
	}
}

func TestARefusalDoesNotWaitLongForASilentServer(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.expect(nodePath, object("1"))
		time.Sleep(5 * time.Second)
		r.setAll(reply(403, "no"))
		r.a.set(hang)
		r.a.setReady(hang)
		start := time.Now()
		r.expect(podPath, "no")
		if time.Since(start) > time.Second {
			t.Errorf("it took %v", time.Since(start))
		}
	})
}

func TestAClientThatIsRightlyRefusedCostsLittle(t *testing.T) {
	for _, affinity := range affinities {
		for _, status := range []int{401, 403, 404} {
			simulate(t, func(t *testing.T) {
				r := newRig(t, clientlb.Options{Affinity: affinity})
				r.setAll(forPods(reply(status, "no")))
				if status == 401 {
					r.setAll(reply(status, "no"))
				}
				for range 500 {
					time.Sleep(200 * time.Millisecond)
					_, _ = r.do(http.MethodPut, nodePath, nil)
					r.expect(podPath, "no")
				}
				if sent := r.sent(); sent > 1050 {
					t.Errorf("%s, %d: %d requests for 1,000 calls", affinity, status, sent)
				}
			})
		}
	}
}

func TestWhatWasRevokedIsNotSoughtElsewhere(t *testing.T) {
	for _, affinity := range affinities {
		for _, status := range []int{401, 403, 404} {
			tested := false
			for try := 0; try < 50 && !tested; try++ {
				simulate(t, func(t *testing.T) { tested = revoke(newRig(t, clientlb.Options{Affinity: affinity}), status) })
			}
			if !tested {
				t.Errorf("%s, %d: affinity always led straight to the server that lags", affinity, status)
			}
		}
	}
}

// revoke takes a right away on two servers. It reports false if affinity led straight to the third, which shows nothing.
func revoke(r *rig, status int) (tested bool) {
	for range 20 {
		r.expect(nodePath, object("1"))
	}
	r.sent()
	r.expect(podPath, object("1"))
	// One server has not heard, and it is not the one that allowed it.
	behind := r.c
	if len(behind.seen()) > 0 {
		behind = r.b
	}
	r.sent()
	r.setAll(reply(status, "no"))
	behind.set(reply(200, "still"))
	if got, _ := r.do(http.MethodGet, podPath, nil); got == "still" && r.sent() == 1 {
		return false
	} else if got != "no" {
		r.t.Errorf("%d: got %q", status, got)
	}
	for range 50 {
		r.expect(podPath, "no")
	}
	return true
}

func TestARefusalIsCheckedWithTheServerThatTookAWrite(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{Affinity: clientlb.AffinityNone})
		r.setAll(forPods(reply(403, "no")))
		for range 10 {
			r.expect(podPath, "no")
			r.sent()
			_, _ = r.do(http.MethodPost, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", nil)
			for _, f := range []*fake{r.a, r.b, r.c} {
				if len(f.seen()) > 0 {
					f.set(reply(200, "yes"))
				}
			}
			r.expect(podPath, "yes")
			r.setAll(forPods(reply(403, "no")))
			time.Sleep(time.Minute)
		}
	})
}

func TestAGrantOutlivesItsServer(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.setAll(reply(403, "no"))
		r.a.set(reply(200, "yes"))
		r.expect(nodePath, "yes")
		r.a.kill()
		time.AfterFunc(time.Second, func() { r.setAll(reply(200, "yes")) })
		r.expect(podPath, "yes")
	})
}

// A kubelet lists each of its Secrets by name, and may read no others.
func TestAGrantIsKeptApartFromADenialOfAnotherObject(t *testing.T) {
	for name, as := range map[string]func(who string, req *http.Request){
		"a field selector": func(who string, req *http.Request) { req.URL.RawQuery = "fieldSelector=metadata.name%3D" + who },
		"a label selector": func(who string, req *http.Request) { req.URL.RawQuery = "labelSelector=" + who },
		"a UID":            func(who string, req *http.Request) { req.Header.Set("Impersonate-Uid", who) },
		"an extra":         func(who string, req *http.Request) { req.Header.Set("Impersonate-Extra-Scopes", who) },
	} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			list := func(who string) int {
				req, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, r.host+podsPath, nil)
				as(who, req)
				resp, err := r.client.Do(req)
				if err != nil {
					t.Fatal(err)
				}
				resp.Body.Close()
				return resp.StatusCode
			}
			r.setAll(reply(403, "no"))
			r.a.set(reply(200, "yes"))
			list("mine")
			r.a.set(reply(403, "no"))
			list("other")
			r.a.kill()
			time.AfterFunc(time.Second, func() { r.setAll(reply(200, "yes")) })
			if status := list("mine"); status != 200 {
				t.Errorf("%s: got %d", name, status)
			}
		})
	}
}

func TestADeniedSessionIsNotOpenedElsewhere(t *testing.T) {
	for _, subresource := range []string{"exec", "attach", "portforward"} {
		for _, status := range []int{401, 404} {
			simulate(t, func(t *testing.T) {
				r := newRig(t, clientlb.Options{})
				r.setAll(reply(status, "no"))
				if got, _ := r.do(http.MethodPost, podPath+"/"+subresource, nil); got != "no" || r.sent() != 1 {
					t.Errorf("%s, %d: got %q, or it was sent again", subresource, status, got)
				}
			})
		}
	}
}

func TestARefusedWriteGoesToTheServerThatHasItsResource(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.setAll(reply(404, "404 page not found"))
		r.c.set(reply(201, "made"))
		for range 3 {
			if got, err := r.do(http.MethodPost, podsPath, strings.NewReader("body")); got != "made" {
				t.Errorf("got %q, %v", got, err)
			}
		}
		expectSeen(t, r.a, "POST body")
		expectSeen(t, r.c, "POST body", "POST body", "POST body")

		// A pod may have acted before it refused.
		if got, _ := r.do(http.MethodPost, podPath+"/proxy/x", nil); got == "made" {
			t.Error("a request for a pod was sent twice")
		}
	})
}

func TestAWatchMovesPastAServerThatLacksItsResource(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.set(from(then(event("MODIFIED", "6"), abort), abort))
		r.b.set(reply(404, ""))
		r.c.set(from(hang, reply(200, event("DELETED", "8"))))
		r.expect(podsPath+"?watch=true&resourceVersion=5", event("MODIFIED", "6")+event("DELETED", "8"))
	})
}

func TestAWatchOutlastsAnotherServersRejectionOfItsToken(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.b.setReady(reply(401, ""))
		r.a.set(from(then(event("MODIFIED", "6"), after(2*time.Minute, reply(200, event("DELETED", "7")))), abort))
		r.client.Timeout = 0
		r.expect(podsPath+"?watch=true&resourceVersion=5", event("MODIFIED", "6")+event("DELETED", "7"))
	})
}

func TestAWriteIsNotSentAgainAfterAnAggregatedAPIs404(t *testing.T) {
	for resources, want := range map[string]string{`{"name":"things"}`: "no", `{"name":"things","storageVersionHash":"x"}`: "made", "": "made"} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.setAll(reply(201, "made"))
			r.a.set(func(w http.ResponseWriter, req *http.Request) {
				if req.Method == http.MethodGet {
					reply(200, `{"resources":[`+resources+`]}`)(w, req)
				} else {
					reply(404, "no")(w, req)
				}
			})
			if got, err := r.do(http.MethodPost, "/apis/example.com/v1/things", nil); got != want {
				t.Errorf("%s: got %q, %v", resources, got, err)
			}
		})
	}
}

func TestTheTroubleOfTheOnlyServerWithAResourceReachesTheCaller(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.setAll(reply(404, "no"))
		r.b.set(reply(200, "yes"))
		r.expect(podPath, "yes")
		r.b.set(reply(429, "later"))
		for range 5 {
			r.expect(podPath, "later")
		}
	})
}

func TestTheFirstServerToSeeATokenExpireIsNotLeft(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{Affinity: clientlb.AffinityNone})
		for range 50 {
			r.expect(podPath, object("1"))
		}
		r.a.set(reply(401, "no"))
		for range 50 {
			_, _ = r.do(http.MethodGet, podPath, nil)
		}
		if lines := r.logged(""); len(lines) > 0 {
			t.Errorf("got %q", lines)
		}
	})
}

func TestAServerThatLacksAWatchedResourceIsSeldomAsked(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.setAll(reply(404, ""))
		r.a.set(func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Query().Has("watch") {
				then(event("ADDED", "6"), after(10*time.Minute, reply(200, "")))(w, req)
			} else {
				reply(200, object("5"))(w, req)
			}
		})
		r.client.Timeout = 0
		r.expect("/apis/example.com/v1/things?watch=1&resourceVersion=5", event("ADDED", "6"))
		// About ten would start its cache, and five are its turn at the comparisons.
		if asked := len(r.b.seen()); asked == 0 || asked > 17 {
			t.Errorf("it was asked %d times in ten minutes", asked)
		}
	})
}

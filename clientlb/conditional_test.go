package clientlb_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apilb/apilb/clientlb"
)

const versioned = `{"metadata":{"uid":"u","resourceVersion":"5"}}`

// put returns the status and the body, or "unknown".
func (r *rig) put(path, body string) string {
	req, _ := http.NewRequestWithContext(r.t.Context(), http.MethodPut, r.host+path, strings.NewReader(body))
	req.Header.Set("Content-Type", "application/json")
	resp, err := r.client.Do(req)
	if clientlb.IsOutcomeUnknown(err) {
		return "unknown"
	} else if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, " ", string(text))
}

func TestWhatTwoCopiesOfAWriteAddUpTo(t *testing.T) {
	late := func(next http.HandlerFunc) http.HandlerFunc { return after(time.Second, next) }
	first, second, conflict := reply(200, "first"), reply(200, "second"), reply(409, "conflict")
	for name, test := range map[string]struct {
		a, b, c http.HandlerFunc
		want    string
	}{
		"the first is lost":                     {abort, second, nil, "200 second"},
		"the first is stuck":                    {hang, second, nil, "200 second"},
		"two are lost":                          {abort, abort, reply(200, "third"), "200 third"},
		"all are lost":                          {abort, abort, abort, "unknown"},
		"the first may have caused a conflict":  {abort, conflict, nil, "unknown"},
		"the second is forbidden":               {abort, reply(403, "quota"), nil, "unknown"},
		"the second is shed":                    {abort, reply(429, ""), reply(200, "third"), "200 third"},
		"the first did cause it":                {late(first), conflict, nil, "200 first"},
		"the second caused one":                 {late(conflict), late(second), hang, "200 second"},
		"the second may have caused one":        {late(conflict), late(abort), abort, "unknown"},
		"another client caused both":            {late(conflict), conflict, nil, "409 conflict"},
		"the first times out":                   {late(reply(504, "timeout")), conflict, nil, "504 timeout"},
		"a quick conflict needs no second copy": {conflict, nil, nil, "409 conflict"},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				r := newRig(t, clientlb.Options{})
				for f, handler := range map[*fake]http.HandlerFunc{r.a: test.a, r.b: test.b, r.c: test.c} {
					f.set(handler)
					if handler == nil {
						defer expectSeen(t, f)
					}
				}
				if got := r.put(podPath, versioned); got != test.want {
					t.Errorf("got %q, want %q", got, test.want)
				}
			})
		})
	}
}

func TestOnlyAResourceInARegistryGetsASecondCopy(t *testing.T) {
	for hash, want := range map[string]string{"abc=": "200 second", "": "unknown"} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.a.set(abort)
			r.b.set(func(w http.ResponseWriter, req *http.Request) {
				if req.URL.Path == "/apis/example.com/v1" {
					fmt.Fprintf(w, `{"resources":[{"name":"others","storageVersionHash":"x"},{"name":"things","storageVersionHash":%q}]}`, hash)
				} else {
					fmt.Fprint(w, "second")
				}
			})
			if got := r.put("/apis/example.com/v1/things/t/status", versioned); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}

func TestAReadSettlesOnlyTheCallersOwnRenewal(t *testing.T) {
	lease := func(version, holder string) string {
		return fmt.Sprintf(`{"metadata":{"uid":"u","resourceVersion":%q},"spec":{"holderIdentity":%q,"renewTime":"2000-01-01T00:00:00.000001Z"}}`, version, holder)
	}
	for holder, want := range map[string]string{"me": "200 " + lease("6", "me"), "rival": "unknown"} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.a.set(abort)
			r.b.set(func(w http.ResponseWriter, req *http.Request) {
				reply(map[string]int{"PUT": 409, "GET": 200}[req.Method], lease("6", holder))(w, req)
			})
			if got := r.put("/apis/coordination.k8s.io/v1/namespaces/n/leases/l", lease("5", "me")); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}

func TestWritesThatAreSlowEverywhereGetFewCopies(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.setAll(after(3*time.Second, reply(200, "late")))
		var writes sync.WaitGroup
		for range 50 {
			writes.Go(func() { r.put(podPath, versioned) })
		}
		writes.Wait()
		if sent := r.sent(); sent > 50+4 {
			t.Errorf("%d requests for 50 writes", sent)
		}
	})
}

func TestCachedReadsAskForTheNewestVersionWritten(t *testing.T) {
	simulate(t, func(t *testing.T) {
		f := newFake(t, "127.0.0.1")
		r := open(t, configFor(f.URL), clientlb.Options{})
		for _, step := range []struct {
			method string
			answer http.HandlerFunc
			want   string
		}{
			{http.MethodPatch, reply(200, object("3")), "GET"},
			{http.MethodPatch, reply(200, object("7")), "GET resourceVersion=7"},
			{http.MethodPatch, reply(409, object("9")), "GET resourceVersion=7"},
			{http.MethodPatch, reply(200, `{"metadata":{"resourceVersion":"7","deletionTimestamp":"2000-01-01T00:00:00Z"}}`), "GET"},
			{http.MethodDelete, reply(200, object("7")), "GET"},
			{http.MethodPut, reply(504, ""), "GET"},
			{http.MethodPut, abort, "GET"},
		} {
			f.set(step.answer)
			_, _ = r.do(step.method, podPath, nil)
			f.set(reply(200, object("1")))
			r.expect(podPath+"?resourceVersion=0", object("1"))
			expectSeen(t, f, step.method, step.want)
		}
	})
}

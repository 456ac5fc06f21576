package clientlb_test

import (
	"context"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/clientlb"
)

// pauseDuringAWrite stops the server, for that long, once it has the next write whole.
func (f *fake) pauseDuringAWrite(lasts time.Duration) {
	f.set(func(w http.ResponseWriter, req *http.Request) {
		f.set(reply(200, "awake"))
		wakes := time.Now().Add(lasts)
		f.setBefore(func(http.ResponseWriter, *http.Request) bool {
			time.Sleep(time.Until(wakes))
			return true
		})
		time.Sleep(lasts)
		reply(200, "late")(w, req)
	})
}

// send returns "done", "unknown", "held" or another error.
func (r *rig) send(ctx context.Context, method, path, body string) string {
	req, _ := http.NewRequestWithContext(ctx, method, r.host+path, strings.NewReader(body))
	req.Header.Set("Content-Type", "application/json")
	resp, err := r.client.Do(req)
	switch {
	case clientlb.IsOutcomeUnknown(err):
		return "unknown"
	case err != nil && strings.Contains(err.Error(), "earlier write"):
		return "held"
	case err != nil:
		return err.Error()
	}
	defer resp.Body.Close()
	_, _ = io.ReadAll(resp.Body)
	return "done"
}

func (r *rig) expectSend(method, path, body, want string) {
	r.t.Helper()
	if got := r.send(r.t.Context(), method, path, body); got != want {
		r.t.Errorf("%s %s %s: got %q, want %q", method, path, body, got, want)
	}
}

// heldFor patches the pod until that is done, and returns how long it took.
func (r *rig) heldFor() time.Duration {
	start := time.Now()
	for got := "held"; got != "done" && time.Since(start) < 2*time.Minute; {
		began := time.Now()
		got = r.send(r.t.Context(), http.MethodPatch, podPath, "{}")
		if got != "done" && (got != "held" || time.Since(began) > 300*time.Millisecond) {
			r.t.Fatalf("got %q after %v", got, time.Since(began))
		}
	}
	return time.Since(start)
}

func TestNothingOvertakesAWriteInDoubt(t *testing.T) {
	// The first is answered in the end, and the second outlasts the promise.
	for pause, until := range map[time.Duration]time.Duration{20 * time.Second: 20 * time.Second, 100 * time.Second: 49 * time.Second} {
		eachProtocol(t, func(t *testing.T, r *rig) {
			r.a.pauseDuringAWrite(pause)
			start := time.Now()
			// A caller ends its context once it has its error.
			ctx, cancel := context.WithCancel(t.Context())
			got := r.send(ctx, http.MethodPatch, podPath, "{}")
			cancel()
			if got != "unknown" || time.Since(start) > 5*time.Second {
				t.Errorf("got %q after %v", got, time.Since(start))
			}
			r.heldFor()
			if took := time.Since(start); (took-until).Abs() > time.Second || took < min(pause, 45*time.Second) {
				t.Errorf("after a pause of %v, writes were held for %v", pause, took)
			}
			time.Sleep(2 * pause)
		})
	}
}

func TestWhatAWriteInDoubtHoldsUp(t *testing.T) {
	type write struct{ method, path, body string }
	var (
		patch, status = write{"PATCH", podPath, "{}"}, write{"PATCH", podPath + "/status", "{}"}
		create        = write{"POST", podsPath, `{"metadata":{"name":"p"}}`}
		generate      = write{"POST", podsPath, `{"metadata":{"generateName":"p"}}`}
		update        = write{"PUT", podPath, versioned}
		remove, purge = write{"DELETE", podPath, "{}"}, write{"DELETE", podsPath, "{}"}
		dryRun, other = write{"PATCH", podPath + "?dryRun=All", "{}"}, write{"PATCH", podsPath + "/other", "{}"}
		elsewhere     = write{"PATCH", "/api/v1/namespaces/m/pods/p", "{}"}
		token         = write{"POST", podPath + "/token", "{}"}
	)
	for inDoubt, held := range map[write][]write{
		patch:    {patch, status, create, update, remove, purge},
		remove:   {patch, status, create, update, remove, purge},
		purge:    {patch, status, create, update, remove, purge, other},
		create:   {remove, purge},
		generate: nil,
		update:   nil,
		dryRun:   nil,
		token:    nil,
	} {
		simulate(t, func(t *testing.T) {
			r := newRig(t, clientlb.Options{})
			r.setAll(reply(409, ""))
			r.a.pauseDuringAWrite(30 * time.Second)
			r.expectSend(inDoubt.method, inDoubt.path, inDoubt.body, "unknown")
			for _, later := range []write{patch, status, create, generate, update, remove, purge, dryRun, other, elsewhere, token} {
				want := map[bool]string{true: "held", false: "done"}[slices.Contains(held, later)]
				if got := r.send(t.Context(), later.method, later.path, later.body); got != want {
					t.Errorf("%v after %v: got %q, want %q", later, inDoubt, got, want)
				}
			}
			time.Sleep(time.Minute)
		})
	}
}

func TestWritesGoOnOnceTheProcessIsGone(t *testing.T) {
	eachProtocol(t, func(t *testing.T, r *rig) {
		r.a.set(func(w http.ResponseWriter, req *http.Request) {
			r.a.Listener.Close()
			go r.a.CloseClientConnections()
			hang(w, req)
		})
		r.expectSend(http.MethodPatch, podPath, "{}", "unknown")
		r.expectSend(http.MethodPatch, podPath, "{}", "done")
		expectSeen(t, r.b, "PATCH {}")
	})
}

// Plain client-go's next write goes to the same server, and so is either stuck or in order.
func TestAWriteThatItsCallerGaveUpIsFollowedOnlyOnItsOwnServer(t *testing.T) {
	for _, pauses := range []bool{false, true} {
		eachProtocol(t, func(t *testing.T, r *rig) {
			r.a.set(func(w http.ResponseWriter, req *http.Request) {
				r.a.set(reply(200, ""))
				hang(w, req)
			})
			if pauses {
				r.a.pauseDuringAWrite(20 * time.Second)
			}
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
			defer cancel()
			if got := r.send(ctx, http.MethodPatch, podPath, "{}"); !strings.Contains(got, "deadline exceeded") {
				t.Errorf("got %q", got)
			}
			if took := r.heldFor(); pauses && (took < 18*time.Second || took > 25*time.Second) || !pauses && took > 10*time.Millisecond {
				t.Errorf("with a pause %t, writes were held for %v", pauses, took)
			}
			expectSeen(t, r.b)
			time.Sleep(time.Minute)
		})
	}
}

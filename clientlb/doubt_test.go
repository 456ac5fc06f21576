package clientlb_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/apilb/apilb/clientlb"
)

// queue makes each write wait before it is asked for its body. Pings pass, as they do under priority and fairness.
func (f *fake) queue(wait time.Duration) {
	f.setBefore(func(_ http.ResponseWriter, req *http.Request) bool {
		if req.Method != http.MethodGet {
			time.Sleep(wait)
		}
		return true
	})
}

// A patch or an apply leaves the UID as it is, so the late delete would remove what the caller was told is stored.
func TestNothingOvertakesADeleteOfOneUID(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.pauseDuringAWrite(30 * time.Second)
		r.b.set(abort)
		r.c.set(abort)
		r.expectSend(http.MethodDelete, podPath, `{"preconditions":{"uid":"u"}}`, "unknown")
		r.b.set(reply(200, ""))
		r.c.set(reply(200, ""))
		r.expectSend(http.MethodPatch, podPath, "{}", "held")
		time.Sleep(time.Minute)
	})
}

func TestADeleteWhoseSecondCopyFoundNothingHoldsNothingUp(t *testing.T) {
	simulate(t, func(t *testing.T) {
		r := newRig(t, clientlb.Options{})
		r.a.pauseDuringAWrite(30 * time.Second)
		r.b.set(reply(404, `{"code":404,"details":{"name":"p"}}`))
		r.expectSend(http.MethodDelete, podPath, `{"preconditions":{"uid":"u"}}`, "unknown")
		r.expectSend(http.MethodPatch, podPath, "{}", "done")
	})
}

func TestAWebhookThatWasDownHoldsNothingUp(t *testing.T) {
	simulate(t, func(t *testing.T) {
		const create = `{"metadata":{"name":"p"}}`
		r := newRig(t, clientlb.Options{})
		r.setAll(reply(500, `{"kind":"Status","code":500,"reason":"InternalError","message":"Internal error occurred: failed calling webhook \"w\""}`))
		r.expectSend(http.MethodPost, podsPath, create, "done")
		r.a.queue(400 * time.Millisecond)
		r.expectSend(http.MethodPost, podsPath, create, "done")
		r.a.setBefore(nil)
		r.setAll(reply(200, ""))
		r.expectSend(http.MethodPost, podsPath, create, "done")
		time.Sleep(30 * time.Second)
		r.expectSend(http.MethodDelete, podPath, "{}", "done")
	})
}

func TestAWriteWhoseConnectionEndsBeforeItIsAskedForGoesOn(t *testing.T) {
	eachProtocol(t, func(t *testing.T, r *rig) {
		r.a.setBefore(func(_ http.ResponseWriter, req *http.Request) bool {
			if req.Method == http.MethodPost {
				r.a.setBefore(nil)
				go r.a.CloseClientConnections()
				time.Sleep(10 * time.Millisecond)
			}
			return req.Method != http.MethodPost
		})
		r.expectSend(http.MethodPost, podsPath, "body", "done")
		stored := r.sent()
		if stored != 1 {
			t.Errorf("it was stored %d times, want once", stored)
		}
	})
}

func TestTheFirstWriteOnAConnectionLeavesAQueue(t *testing.T) {
	eachProtocol(t, func(t *testing.T, r *rig) {
		r.a.queue(10 * time.Second)
		start := time.Now()
		r.expectSend(http.MethodPost, podsPath, "body", "done")
		took := time.Since(start)
		if took > 500*time.Millisecond {
			t.Errorf("it took %v", took)
		}
		time.Sleep(time.Minute)
	})
}

package maintain

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/kube/policy"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// emptying starts the first line of progress after a's drain.
const emptying = a + ": 0.0 requests"

func TestRoll(t *testing.T) {
	cutOff := func(w *world) { w.unreached = []error{errors.New("replica 2")} }
	scenarios(t, map[string]func(*world){
		"all is well": func(w *world) {
			w.expect("abc", "")
			if r := w.policy().Records; r.Lock != nil || len(r.Drains)+len(r.Unchecked) > 0 {
				w.t.Errorf("it left %+v", r)
			}
		},
		"one is unhealthy": func(w *world) { sicken(w.server(c)); w.expect("cab", "") },
		"two are out": func(w *world) {
			sicken(w.server(b))
			sicken(w.server(c))
			w.expect("", "", "only [a:1] would be serving", "left no server drained")
		},
		"another fails in the drain": func(w *world) {
			w.on(emptying, func() { sicken(w.server(c)) })
			w.expect("", "a", "only [b:1] would be serving", "a:1 is left drained")
		},
		"it does not come back": func(w *world) {
			w.downFor = time.Hour
			w.expect("a", "a", "a:1 is not back after 1m0s: not healthy: connection refused", "left: [a:1 b:1 c:1]")
		},
		"a replica cannot be reached": func(w *world) { cutOff(w); w.expect("", "", "cannot ask replica 2") },
		"a replica goes in the drain": func(w *world) {
			w.on(emptying, func() { cutOff(w) })
			w.expect("", "a", "unknown for replica 2")
		},
		"a client stays": func(w *world) {
			w.server(a).OpenStreams = 3
			w.status.Clients = []*apilbv1.ClientStatus{
				{Id: "idle", Servers: []*apilbv1.ClientLoad{{Name: a}}},
				{Id: "elsewhere", Servers: []*apilbv1.ClientLoad{{Name: b, OpenStreams: 1}}},
				{Id: "node-7", Kind: "envoy", Peer: "10.0.0.7:1", Servers: []*apilbv1.ClientLoad{{Name: a, OpenStreams: 3}}},
			}
			w.expect("", "a", "held by node-7 (envoy at 10.0.0.7:1, 3 open)")
		},
		"the operator's check fails": func(w *world) {
			w.Verify = func(_ context.Context, s *server) error {
				return map[string]error{b: errors.New("no good")}[s.GetName()]
			}
			w.expect("ab", "b", "no good", "b:1 is left drained", "left: [b:1 c:1]")
		},
		"writes fail before the drain": func(w *world) {
			w.server(a).Version = ""
			w.after(time.Second, func() { w.writeErr = errors.New("etcd is full") })
			w.expect("", "", "etcd is full", "left no server drained")
		},
		"writes fail before the undrain": func(w *world) {
			w.on(a+": running", func() { w.locked(func() { w.writeErr = errors.New("etcd is full") }) })
			w.expect("a", "a", "etcd is full", "a:1 is left drained")
			w.expectSaid("cannot release the lock")
		},
	})
}

func TestARollLiftsOnlyItsOwnDrains(t *testing.T) {
	annDrains := func(w *world, name string) {
		w.change(func(p *policy.Policy) { p.Drain(name, policy.Drain{Owner: "ann", Reason: "a fan"}) })
	}
	failOnce := func(w *world) {
		w.command = func(context.Context, *server) error { return errors.New("no route") }
		w.expect("a", "a", "no route")
		w.command = w.restart
	}
	scenarios(t, map[string]func(*world){
		"drained before": func(w *world) {
			annDrains(w, b)
			w.expect("", "b", "b:1 is drained by ann (a fan)", "--include-drained")
			w.IncludeDrained, w.MinServing = true, 1
			w.expect("bac", "b")
		},
		"drained before, in every entry": func(w *world) {
			w.earlierRelease("b", true)
			w.earlierRelease(b, true)
			w.IncludeDrained = true
			w.expect("b", "b", "only [c:1] would be serving")
		},
		"drained before its turn": func(w *world) {
			w.on(a+": running", func() { w.earlierRelease(b, true) })
			w.expect("a", "b", "b:1 is drained by someone who is not on record", "left: [b:1 c:1]")
		},
		"drained while it empties": func(w *world) {
			w.on(emptying, func() { annDrains(w, a) })
			w.expect("", "a", "a:1 is drained by ann")
		},
		"drained while it restarts": func(w *world) {
			w.on(c+": running", func() { w.earlierRelease(c, true) })
			w.expect("abc", "c")
			w.expectSaid("c:1: stays drained by someone")
		},
		"drained while it restarts, on a host with two servers": func(w *world) {
			w.server(b).Node = "c"
			w.on(c+": running", func() { annDrains(w, c) })
			w.expect("abc", "c")
		},
		"undrained while it empties": func(w *world) {
			w.on(emptying, func() { w.earlierRelease("a", false) })
			w.expect("", "", "left no server drained")
		},
		"left by an earlier roll": func(w *world) { failOnce(w); w.expect("abc", "") },
		"left by an earlier roll, lifted, and made again": func(w *world) {
			failOnce(w)
			w.earlierRelease("a", false)
			w.earlierRelease("a", true)
			w.expect("", "a", "not on record")
		},
	})
}

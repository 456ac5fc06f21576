package controlplane

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"

	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/server/history"
	"github.com/apilb/apilb/internal/server/roster"
	"github.com/apilb/apilb/internal/server/xdsserver"
	"github.com/apilb/apilb/pkg/snapshot"
)

func TestWhatIsPublishedAndWhatAnOperatorSees(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var failing sync.Map
		check := health.Check{Name: "a check", Run: func(_ context.Context, address string) health.Result {
			time.Sleep(time.Millisecond)
			if _, fails := failing.Load(address); fails {
				return health.Result{Failure: "refused", Certain: true}
			}
			return health.Result{}
		}}
		rules, err := policy.Parse("version: 1\nservers:\n  c:1: {drain: true}\n")
		if err != nil {
			t.Fatal(err)
		}
		found, published := make(chan []discovery.Member), make(chan snapshot.Snapshot, 1000)
		c := &ControlPlane{XDS: xdsserver.New(1, logr.Discard()), events: history.NewEvents(nil, "")}
		p := c.newPipeline(snapshot.APIServers, Backend{Checks: []health.Check{check}, Source: func(_ context.Context, update func([]discovery.Member)) {
			for members := range found {
				update(members)
			}
		}}, func() (policy.Policy, bool) { return rules, true })
		p.onPublish = func(s snapshot.Snapshot) { published <- s }
		go p.run(t.Context())
		defer close(found)
		// Time stops with the test, so a check that has just begun needs some in which to end.
		t.Cleanup(func() { time.Sleep(time.Second) })

		var last snapshot.Snapshot
		expect := func(when, want string) {
			t.Helper()
			for time.Sleep(3 * time.Second); len(published) > 0; {
				last = <-published
			}
			var got string
			for i, s := range c.describe(p) {
				got += fmt.Sprintf("%s %s %s; ", s.GetName(), last.Members[i].Health, s.GetReason())
			}
			if got != want {
				t.Errorf("%s: got %q, want %q", when, got, want)
			}
		}
		found <- []discovery.Member{{Address: "c:1"}, {Address: "a:1"}, {Address: "b:1"}, {Address: "a:1"}}
		expect("at first", "a:1 healthy ; b:1 healthy ; c:1 draining ; ")
		found <- nil
		failing.Store("a:1", true)
		expect("with an empty list, and one down", "a:1 unhealthy refused; b:1 healthy ; c:1 draining ; ")
		failing.Store("b:1", true)
		failing.Store("c:1", true)
		expect("with the rest down together", "a:1 unhealthy refused; b:1 healthy refused; c:1 draining refused; ")
		failing.Delete("a:1")
		expect("with one back", "a:1 healthy ; b:1 unhealthy refused; c:1 unhealthy refused; ")
	})
}

func TestRecalledMembersAreServedButNotExpected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		found := make(chan []discovery.Member)
		check := health.Check{Name: "a check", Run: func(context.Context, string) health.Result { return health.Result{} }}
		c := &ControlPlane{XDS: xdsserver.New(1, logr.Discard()), events: history.NewEvents(nil, "")}
		p := c.newPipeline(snapshot.APIServers, Backend{Checks: []health.Check{check}, Source: func(_ context.Context, update func([]discovery.Member)) {
			update(<-found)
		}}, func() (policy.Policy, bool) { return policy.Policy{}, true })
		p.recall = func(context.Context) []discovery.Member {
			return []discovery.Member{{Address: "a:1"}, {Address: "gone:1"}}
		}
		p.roster = roster.NewKeeper()
		c.apiservers = p
		go p.run(t.Context())

		time.Sleep(5 * time.Second)
		if len(p.view()) != 2 {
			t.Errorf("before the source speaks, got %v", p.view())
		}
		found <- []discovery.Member{{Address: "a:1"}}
		time.Sleep(time.Minute)
		if len(p.view()) != 1 || len(p.roster.Roster()) != 1 {
			t.Errorf("got %v, and %v are expected", p.view(), p.roster.Roster())
		}
		for _, change := range c.history.Newest(history.Limit) {
			if kind := change.GetKind(); kind == lost || kind == stopped || kind == removed {
				t.Errorf("%s is missed", change.GetServer())
			}
		}
	})
}

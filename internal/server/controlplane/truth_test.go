package controlplane

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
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
	"github.com/apilb/apilb/internal/server/survey"
	"github.com/apilb/apilb/internal/server/xdsserver"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// replica runs on synctest's clock, with servers that are named by one letter.
type replica struct {
	*ControlPlane
	t          *testing.T
	dead, half sync.Map
	update     func([]discovery.Member)
	stop       func()
}

func startReplica(t *testing.T, historyPath string) *replica {
	r := &replica{t: t, ControlPlane: &ControlPlane{
		XDS: xdsserver.New(1, logr.Discard()), events: history.NewEvents(nil, ""), failovers: newFailoverCounter(),
		surveyor: survey.NewSurveyor(nil), historyFile: history.File{Path: historyPath},
	}}
	check := func(failing *sync.Map, failure string) health.Check {
		return health.Check{Name: failure, Kind: apilbv1.ProblemKind_PROBLEM_KIND_CHECK, Run: func(_ context.Context, address string) health.Result {
			if _, fails := failing.Load(address[:1]); fails {
				return health.Result{Failure: failure, Certain: true}
			}
			return health.Result{}
		}}
	}
	source := func(_ context.Context, update func([]discovery.Member)) { r.update = update }
	r.apiservers = r.newPipeline(snapshot.APIServers, Backend{source, []health.Check{check(&r.dead, "refused")}},
		func() (policy.Policy, bool) { return policy.Policy{}, true })
	r.apiservers.roster = roster.NewKeeper()
	r.apiservers.prober.SetFunctional([]health.Check{check(&r.half, "half works")})

	ctx, cancel := context.WithCancel(t.Context())
	r.noteStart(ctx, time.Now())
	var running sync.WaitGroup
	running.Go(func() { r.apiservers.run(ctx) })
	running.Go(func() { r.recordFindings(ctx) })
	running.Go(func() { r.keepHistory(ctx) })
	r.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(r.stop)
	synctest.Wait()
	r.list("abc", time.Minute)
	return r
}

func (r *replica) list(letters string, then time.Duration) {
	var members []discovery.Member
	for _, letter := range letters {
		members = append(members, discovery.Member{Address: string(letter) + ":1"})
	}
	r.update(members)
	time.Sleep(then)
}

func (r *replica) kill(letters string, then time.Duration) {
	for _, letter := range letters {
		r.dead.Store(string(letter), true)
	}
	time.Sleep(then)
}

// told requires exactly these lines in the history, after the first.
func (r *replica) told(want ...string) {
	r.t.Helper()
	var got []string
	for _, c := range r.history.Newest(history.Limit)[1:] {
		line := strings.TrimSpace(fmt.Sprint(c.GetServer(), " ", history.Word(c.GetKind()), " ", c.GetCause()))
		for _, m := range c.GetMoves() {
			line += " >" + m.GetTo()
		}
		got = append(got, strings.ReplaceAll(line, r.name(), "NAME"))
	}
	if !slices.Equal(got, want) {
		r.t.Errorf("the history is\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func (r *replica) report(from, to, cause, request string, age time.Duration) {
	r.noteFailover(xdsserver.Failover{Client: "x", Cluster: snapshot.APIServers, Time: time.Now().Add(-age), From: from, To: to, Cause: cause, Request: request})
}

func (r *replica) problemsOf(i int) (details []string) {
	for _, p := range r.Servers()[i].GetProblems() {
		details = append(details, p.GetDetail())
	}
	return details
}

func TestAServerThatWorksIsNotLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startReplica(t, "")
		for _, listed := range []string{"", "a", "b", "abc"} {
			r.list(listed, 10*time.Second)
			if len(r.Servers()) != 3 {
				t.Errorf("with %q listed, the members are %v", listed, r.Servers())
			}
		}
		r.told()

		r.list("bc", time.Minute)
		r.list("c", 100*time.Millisecond)
		r.kill("b", time.Second)
		r.told("a:1 removed no longer listed, though it passes its probes", "serving 2 of 2 serving",
			"b:1 lost no longer a member; last seen: it withdrew while healthy, as in a graceful stop", "serving 1 of 2 serving")
	})
}

func TestTheHistoryOfAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startReplica(t, "")
		r.kill("a", 20*time.Second)
		r.list("bc", 10*time.Second)
		r.kill("b", 5*time.Second)
		r.kill("c", 2*time.Second)
		// Both come late. The first is from when c worked.
		r.report("b:1", "c:1", "unreachable", "", 6*time.Second)
		r.report("c:1", "b:1", "unreachable", "", time.Second)
		time.Sleep(23 * time.Second)
		r.dead.Delete("c")
		time.Sleep(30 * time.Second)
		r.dead.Delete("a")
		r.list("abc", time.Minute)
		r.told("a:1 unhealthy refused", "serving 2 of 3 serving", "a:1 lost no longer a member; last seen: refused",
			"b:1 unhealthy refused", "serving 1 of 3 serving", "b:1 failover it could not be reached >c:1",
			"c:1 unhealthy refused", "serving 0 of 3 serving", "c:1 failover it could not be reached >",
			"c:1 healthy back after 25s", "serving 1 of 3 serving, after 25s with none", "a:1 joined back after 1m30s")
	})
}

func TestAProblemIsToldAsItBeginsAndEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startReplica(t, "")
		r.half.Store("b", true)
		time.Sleep(10 * time.Second)
		series := ""
		r.perKind(func(s *apilbv1.ServerStatus) []string { return kindsOf(s.GetProblems(), "PROBLEM_KIND_") })(func(v float64, labels ...string) { series += fmt.Sprint(v, labels) })
		if series != "1 [kube-apiserver b:1 check]" {
			t.Errorf("the series are %s", series)
		}
		r.kill("b", time.Minute)
		r.dead.Delete("b")
		time.Sleep(time.Minute)
		r.half.Delete("b")
		time.Sleep(time.Minute)
		count := map[apilbv1.ChangeKind]int{}
		for _, c := range r.history.Newest(history.Limit) {
			count[c.GetKind()]++
		}
		if count[problem] != 1 || count[resolved] != 1 || count[apilbv1.ChangeKind_CHANGE_KIND_HEALTHY] != 1 {
			t.Errorf("got %v", r.history.Newest(history.Limit))
		}
	})
}

func TestADifferenceIsToldOnceWhateverTheCount(t *testing.T) {
	told, now := findings{}, time.Now()
	var got []string
	for _, detail := range []string{"unlike 2 of 3", "unlike 1 of 2", "", "", ""} {
		s := &apilbv1.ServerStatus{Name: "a:1"}
		if detail != "" {
			s.Differences = []*apilbv1.Difference{{Kind: apilbv1.DifferenceKind_DIFFERENCE_KIND_API_GROUPS, Detail: detail}}
		}
		now = now.Add(resolvedAfter)
		for _, c := range told.update(now, []*apilbv1.ServerStatus{s}) {
			got = append(got, history.Word(c.GetKind())+" "+c.GetCause())
		}
	}
	if want := []string{"differs unlike 2 of 3", "resolved no longer: unlike 1 of 2"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWhatClientsReport(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := startReplica(t, "")
		r.report("a:1", "b:1", "webhook", "create configmaps", 0)
		r.report("a:1", "b:1", "stale", "\x1b[2J"+strings.Repeat("x", 9000), 0)
		r.report("a:1", "b:1", "slow", "get pods", 0)
		want := []string{
			`cannot call an admission webhook for "create configmaps", say its clients`, "sends no events for requests that another server has, say its clients",
		}
		time.Sleep(10 * time.Minute)
		if !slices.Equal(r.problemsOf(0), want) || r.Servers()[0].GetHealth() != apilbv1.Health_HEALTH_HEALTHY {
			t.Errorf("got %v", r.Servers()[0])
		}
		r.report("a:1", "b:1", "webhook", "create configmaps", 0)
		time.Sleep(10 * time.Minute)
		if !slices.Equal(r.problemsOf(0), want[:1]) {
			t.Errorf("with one repeated, got %q", r.problemsOf(0))
		}

		for i := range 100 {
			r.report("a:1", "b:1", "failing", fmt.Sprint("get r", i), 0)
		}
		if got := r.problemsOf(0); len(got) != maxReports || len(r.problemsOf(1)) > 0 {
			t.Errorf("got %q", got)
		}

		r.kill("a", 3*time.Second)
		r.dead.Delete("a")
		time.Sleep(5 * time.Second)
		r.report("a:1", "b:1", "failing", "get late", 10*time.Second)
		if got := r.problemsOf(0); len(got) > 0 {
			t.Errorf("after a restart, got %q", got)
		}
	})
}

func TestARestartOfTheReplica(t *testing.T) {
	path := filepath.Join(t.TempDir(), "history")
	synctest.Test(t, func(t *testing.T) {
		first := startReplica(t, path)
		since := first.Servers()[0].GetSince().AsTime()
		first.kill("c", time.Second)
		first.stop()
		time.Sleep(90 * time.Second)

		second := startReplica(t, path)
		second.told("c:1 unhealthy refused", "serving 2 of 3 serving", "stopped NAME", "started NAME; it saw nothing for 1m30s")
		a, c := second.Servers()[0], second.Servers()[2]
		if !a.GetSince().AsTime().Equal(since) || time.Since(c.GetSince().AsTime()) > time.Minute {
			t.Errorf("got %v and %v", a, c)
		}
		second.stop()
		time.Sleep(maxBlind + time.Second)

		if got := startReplica(t, path).Servers()[0].GetSince().AsTime(); time.Since(got) > time.Minute {
			t.Errorf("after a long stop, it is healthy since %v", got)
		}
	})
}

func TestWhenACertificateIsAboutToExpire(t *testing.T) {
	const day = 24 * time.Hour
	now := time.Now()
	for _, test := range []struct {
		life, left time.Duration
		want       int
	}{{365 * day, 8 * day, 0}, {365 * day, 6 * day, 1}, {365 * day, -time.Second, 0}, {day, 8 * time.Hour, 0}, {day, time.Hour, 1}} {
		if got := expiring(now, health.Validity{NotBefore: now.Add(test.left - test.life), NotAfter: now.Add(test.left)}); len(got) != test.want {
			t.Errorf("%+v: got %v", test, got)
		}
	}
}

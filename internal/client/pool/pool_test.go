package pool

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// user is a stream whose pings get the faults that are set, by address.
type user struct {
	faults  sync.Map
	mu      sync.Mutex
	actions []detector.Action
}

func (u *user) Reconsider(a detector.Action) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.actions = slices.Compact(append(u.actions, a))
}

func (u *user) told() []detector.Action {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.actions)
}

func (u *user) Pinger() Pinger {
	return func(ctx context.Context, s *Server, _ detector.Question) (detector.Fault, string) {
		time.Sleep(time.Millisecond)
		set, _ := u.faults.Load(s.Target().HostPort)
		fault, _ := set.(detector.Fault)
		if fault == detector.Silent {
			<-ctx.Done()
		}
		return fault, ""
	}
}

func members(healths ...balancer.Health) (s snapshot.Snapshot) {
	for i, h := range healths {
		name := fmt.Sprintf("%c:1", 'a'+i)
		s.Members = append(s.Members, snapshot.Member{Address: name, Endpoint: balancer.Endpoint{Name: name, Health: h, Node: name}})
	}
	return s
}

// withUser runs a test on two healthy servers, with a stream on the first.
func withUser(t *testing.T, test func(t *testing.T, p *Pool, u *user, failovers *[]string)) {
	synctest.Test(t, func(t *testing.T) {
		var failovers []string
		p := New(Config{Client: balancer.Client{Node: "a:1"}, Affinity: balancer.AffinityLocal, OnFailover: func(server, cause string) {
			failovers = append(failovers, server+" "+cause)
		}})
		defer p.Close()
		p.Update(members(balancer.Healthy, balancer.Healthy))
		u := &user{}
		p.Home().Begin(u, Stream)
		test(t, p, u, &failovers)
	})
}

func TestWhatUsersAreTold(t *testing.T) {
	pushed := func(healths ...balancer.Health) func(*Pool, *user) {
		return func(p *Pool, _ *user) { p.Update(members(healths...)) }
	}
	pinged := func(fault detector.Fault) func(*Pool, *user) {
		return func(_ *Pool, u *user) { u.faults.Store("a:1", fault) }
	}
	for name, test := range map[string]struct {
		do    func(*Pool, *user)
		want  []detector.Action
		cause string
	}{
		"drained":           {pushed(balancer.Draining, balancer.Healthy), []detector.Action{detector.Leave}, "draining"},
		"degraded":          {pushed(balancer.Degraded, balancer.Healthy), []detector.Action{detector.MoveReads}, "degraded"},
		"nothing is better": {pushed(balancer.Unhealthy, balancer.Unhealthy), []detector.Action{detector.Keep}, ""},
		"withdrawn": {func(p *Pool, _ *user) {
			p.Update(snapshot.Snapshot{Members: members(0, 0).Members[1:]})
		}, []detector.Action{detector.Leave}, "withdrawn"},
		"unready":   {pinged(detector.Unready), []detector.Action{detector.MoveReads}, "unready"},
		"lost etcd": {pinged(detector.NoStorage), []detector.Action{detector.FailWrites}, "no_storage"},
		"silent":    {pinged(detector.Silent), []detector.Action{detector.MoveReads, detector.CloseConns}, "suspect"},
	} {
		withUser(t, func(t *testing.T, p *Pool, u *user, failovers *[]string) {
			test.do(p, u)
			time.Sleep(20 * time.Second)
			got := u.told()
			var want []string
			p.Close()
			if test.cause != "" {
				want = []string{"a:1 " + test.cause}
			}
			if !slices.Equal(got, test.want) || !slices.Equal(*failovers, want) {
				t.Errorf("%s: told %v, with failovers %q", name, got, *failovers)
			}
		})
	}
}

func TestAServerSitsOutItsHoldOnlyWhileAnotherIsWell(t *testing.T) {
	withUser(t, func(t *testing.T, p *Pool, u *user, _ *[]string) {
		a, b := p.Servers()[0], p.Servers()[1]
		b.Failed(detector.Unreachable, "refused")
		time.Sleep(time.Second)
		if b.Health() != balancer.Degraded {
			t.Fatalf("a server that has just returned is %s", b.Health())
		}
		p.Update(members(balancer.Degraded, balancer.Healthy))
		if p.Home() != b || a.Action() != detector.MoveReads {
			t.Errorf("beside a slow server, the users were told %v: %+v", u.told(), p.Status())
		}
	})
}

func TestAWithdrawnServerIsForgottenOnceItIsUnused(t *testing.T) {
	withUser(t, func(t *testing.T, p *Pool, u *user, _ *[]string) {
		a := p.Home()
		p.Update(snapshot.Snapshot{Members: members(0, 0).Members[1:]})
		time.Sleep(2 * linger)
		if a.Forgotten() || p.Len() != 1 || !p.Status()[0].Withdrawn {
			t.Errorf("with a user: %+v", p.Status())
		}
		a.End(u)
		time.Sleep(linger)
		if !a.Forgotten() || len(p.Status()) != 1 {
			t.Errorf("with none: %+v", p.Status())
		}
	})
}

func TestCloseDropsVerdictsAndKeepsPicks(t *testing.T) {
	withUser(t, func(t *testing.T, p *Pool, _ *user, _ *[]string) {
		a := p.Home()
		a.Failed(detector.Unreachable, "refused")
		if p.Pick(Choice{}) == a {
			t.Error("a pick does not reflect the report")
		}
		p.Close()
		a.Failed(detector.Unreachable, "refused")
		if p.Pick(Choice{}) != a {
			t.Errorf("after Close: %+v", p.Status())
		}
	})
}

func TestConfiguredServersStandByOnceOthersAreAdvertised(t *testing.T) {
	server := func(hostPort string) address.Server { return address.Server{Scheme: "https", HostPort: hostPort} }
	p := New(Config{Primary: server("p:1"), Servers: []address.Server{server("a:1"), server("s:1")}})
	defer p.Close()
	describe := func() (text string) {
		for _, s := range p.Status() {
			text += fmt.Sprintln(s.Target.HostPort, s.Health, s.Target.Source == trust.Advertised)
		}
		return text
	}
	if got := describe(); got != "a:1 healthy false\np:1 standby false\ns:1 healthy false\n" {
		t.Errorf("at first:\n%s", got)
	}
	p.Update(members(balancer.Healthy, balancer.Draining))
	p.Update(snapshot.Snapshot{})
	if got := describe(); got != "a:1 healthy false\nb:1 draining true\np:1 standby false\ns:1 standby false\n" {
		t.Errorf("after a push, and an empty one:\n%s", got)
	}
}

func TestAReportOfAForgottenServerIsDropped(t *testing.T) {
	withUser(t, func(t *testing.T, p *Pool, u *user, _ *[]string) {
		a := p.Home()
		a.End(u)
		p.Update(snapshot.Snapshot{Members: members(0, 0).Members[1:]})
		time.Sleep(2 * linger)
		a.Failed(detector.Unreachable, "late")
		if a.record.Verdict().State != detector.Up {
			t.Error("the detector was told of a server that it was not given")
		}
	})
}

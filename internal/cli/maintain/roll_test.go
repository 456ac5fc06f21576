package maintain

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/cli/fleet"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// plane is one replica's view of the servers a, b and c. Each is down for a time after its restart.
type plane struct {
	status    *apilbv1.GetStatusResponse
	unreached []error
	// stops and downFor count from a restart.
	stops, downFor time.Duration
	restarted      map[string]time.Time
	onDrain        func()
	steps          []string
}

func (p *plane) server(name string) *apilbv1.ServerStatus {
	return fleet.Find(p.status.GetServers(), name)
}

func (p *plane) roll(t *testing.T) error {
	step := func(what, name string) {
		p.steps = append(p.steps, what+" "+name)
		if at, restarted := p.restarted[name]; what == "undrain" && restarted && time.Since(at) < p.stops+p.downFor {
			t.Errorf("%s was undrained before it was back", name)
		}
	}
	return Roll{
		MinServing: 2, Settle: 10 * time.Second, Done: func(string) {},
		Waiter: Waiter{Timeout: time.Minute, Report: func(_, _ string) {}, Ask: func(context.Context) (fleet.View, error) {
			for name, at := range p.restarted {
				p.server(name).Health = apilbv1.Health_HEALTH_HEALTHY
				if since := time.Since(at); since >= p.stops && since < p.stops+p.downFor {
					p.server(name).Health = apilbv1.Health_HEALTH_UNHEALTHY
				}
			}
			return fleet.View{Status: p.status, Replicas: []*apilbv1.GetStatusResponse{p.status}, Unreached: p.unreached}, nil
		}},
		Drain: func(name string, _ func([]string) error) error {
			step("drain", name)
			p.server(name).Draining = true
			p.onDrain()
			return nil
		},
		Undrain: func(name string) error {
			step("undrain", name)
			p.server(name).Draining = false
			return nil
		},
		Restart: func(_ context.Context, s *apilbv1.ServerStatus) error {
			step("restart", s.GetName())
			p.restarted[s.GetName()] = time.Now()
			return nil
		},
	}.Run(t.Context(), Order(p.status.GetServers()))
}

func TestRoll(t *testing.T) {
	whole := func(names ...string) (steps []string) {
		for _, name := range names {
			steps = append(steps, "drain "+name, "restart "+name, "undrain "+name)
		}
		return steps
	}
	sicken := func(s *apilbv1.ServerStatus) { s.Health = apilbv1.Health_HEALTH_UNHEALTHY }
	cutOff := func(p *plane) { p.unreached = []error{errors.New("replica 2")} }
	for name, test := range map[string]struct {
		arrange func(*plane)
		steps   []string
		problem string
		drained bool
	}{
		"all is well":                 {arrange: func(*plane) {}, steps: whole("a", "b", "c")},
		"the old server stops late":   {arrange: func(p *plane) { p.stops = 8 * time.Second }, steps: whole("a", "b", "c")},
		"one was left drained":        {arrange: func(p *plane) { p.server("b").Draining = true }, steps: whole("b", "a", "c")},
		"one is unhealthy":            {arrange: func(p *plane) { sicken(p.server("c")) }, steps: whole("c", "a", "b")},
		"two are out":                 {arrange: func(p *plane) { sicken(p.server("b")); sicken(p.server("c")) }, problem: "only [a] would be serving"},
		"another fails in the drain":  {func(p *plane) { p.onDrain = func() { sicken(p.server("c")) } }, whole("a")[:1], "only [b] would be serving", true},
		"it does not come back":       {func(p *plane) { p.downFor = time.Hour }, whole("a")[:2], "a is not healthy after 1m", true},
		"a replica cannot be reached": {arrange: cutOff, problem: "cannot ask replica 2"},
		"a replica goes in the drain": {func(p *plane) { p.onDrain = func() { cutOff(p) } }, whole("a")[:1], "unknown for replica 2", true},
		"a client stays": {func(p *plane) {
			p.server("a").OpenStreams = 3
			p.status.Clients = []*apilbv1.ClientStatus{
				{Id: "idle", Servers: []*apilbv1.ClientLoad{{Name: "a"}}},
				{Id: "elsewhere", Servers: []*apilbv1.ClientLoad{{Name: "b", OpenStreams: 1}}},
				{Id: "node-7", Kind: "envoy", Peer: "10.0.0.7:1", Servers: []*apilbv1.ClientLoad{{Name: "a", OpenStreams: 3}}},
			}
		}, whole("a")[:1], "held by node-7 (envoy at 10.0.0.7:1, 3 open)", true},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := &plane{status: &apilbv1.GetStatusResponse{}, downFor: 30 * time.Second, restarted: map[string]time.Time{}, onDrain: func() {}}
			for _, name := range []string{"a", "b", "c"} {
				p.status.Servers = append(p.status.Servers, &apilbv1.ServerStatus{Name: name, Health: apilbv1.Health_HEALTH_HEALTHY})
			}
			test.arrange(p)
			err := p.roll(t)
			stopped, is := errors.AsType[*Stopped](err)
			if !slices.Equal(p.steps, test.steps) || is != (test.problem != "") || is && (!strings.Contains(err.Error(), test.problem) || stopped.Drained != test.drained) {
				t.Errorf("%s: did %q, and ended with %+v", name, p.steps, stopped)
			}
		})
	}
}

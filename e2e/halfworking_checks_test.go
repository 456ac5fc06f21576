package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/halfworking"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// reactionLimit tells a reaction from none. No fault here ends by itself, so a client gains nothing by waiting.
const reactionLimit = 30 * time.Second

// reacts is Eventually, except that after reactionLimit the test fails and goes on to its other checks.
func reacts(t *testing.T, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(reactionLimit)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Errorf("waiting until %s: %v", what, err)
			return
		}
		cluster.Sleep(t, 100*time.Millisecond)
	}
}

// cause describes a problem by its kind and a part of its detail.
type cause struct {
	kind apilbv1.ProblemKind
	text string
}

// operator has an xds-server's status, and a Prometheus with the shipped alerts.
type operator struct {
	x          *cluster.XDS
	prometheus *cluster.Prometheus
}

func newOperator(t *testing.T, x *cluster.XDS) operator {
	t.Helper()
	rules, _ := shippedRules(t, func(time.Duration) time.Duration { return time.Second })
	return operator{x, cluster.StartPrometheus(t, rules, x.Address)}
}

// isTold requires that the status and the alert name one server, and no other.
func (o operator) isTold(t *testing.T, victim *cluster.APIServer, want cause) {
	t.Helper()
	statusNames(t, o.x, victim, want)
	reacts(t, "the alert fires for "+victim.Advertised+" alone", func() error {
		alerts, err := o.prometheus.Query(t, `count by (server) (ALERTS{alertname="ApilbServerHalfWorking",alertstate="firing"})`)
		return cluster.Expect(len(alerts) == 1 && alerts[0]["server"] == victim.Advertised, "it fires for %v (%v)", alerts, err)
	})
}

func statusNames(t *testing.T, x *cluster.XDS, victim *cluster.APIServer, want cause) {
	t.Helper()
	matches := func(p *apilbv1.Problem) bool {
		return p.GetKind() == want.kind && strings.Contains(p.GetDetail(), want.text) && !p.GetShared()
	}
	reacts(t, fmt.Sprintf("the status has %v %q for %s alone", want.kind, want.text, victim.Advertised), func() error {
		now := must(x.Status(t))(t)
		for _, s := range now.GetServers() {
			if slices.ContainsFunc(s.GetProblems(), matches) != (s.GetName() == victim.Advertised) {
				return fmt.Errorf("%s has the problems %v", s.GetName(), s.GetProblems())
			}
		}
		problems := server(now, victim).GetProblems()
		detail, printed := problems[slices.IndexFunc(problems, matches)].GetDetail(), ask(t, x, "status")
		for line := range strings.Lines(printed) {
			if strings.Contains(line, victim.Advertised) && strings.Contains(line, detail) {
				t.Log(strings.Join(strings.Fields(line), " "))
				return nil
			}
		}
		return fmt.Errorf("no line has the server and %q:\n%s", detail, printed)
	})
}

// stayed reports whether a caller's home got its calls. A few may be missing, if a hedge won before the request had arrived.
func stayed(requests halfworking.Requests, caller *halfworking.Caller, calls int) bool {
	return requests.Count(caller, func(r halfworking.Request) bool { return r.Server == caller.Home })*10 >= calls*9
}

// trial is one try at a test in which nothing may move.
type trial struct {
	*testing.T
	last bool
}

// undisturbed runs a trial again if skipIfStarved ended it. The third is judged whatever happened.
func undisturbed(t *testing.T, name string, run func(trial)) {
	t.Helper()
	for try, again := 1, true; again && try <= 3; try++ {
		again = false
		t.Run(name, func(t *testing.T) {
			defer func() { again = t.Skipped() }()
			run(trial{t, try == 3})
		})
	}
}

// skipIfStarved ends a trial in which a server was late to answer. No fault here
// does that, but a busy machine does, and leaving such a server is right.
func (t trial) skipIfStarved(since time.Time, planes ...*cluster.XDS) {
	t.Helper()
	for _, x := range planes {
		for _, change := range x.History(t) {
			if !t.last && change.GetTime().AsTime().After(since) && lateness.MatchString(change.GetCause()) {
				t.Skipf("the machine is too busy for %s: %s", change.GetServer(), change.GetCause())
			}
		}
	}
}

var lateness = regexp.MustCompile(`did not answer|was slow|which takes`)

// stillness finds any move since it was made.
type stillness struct {
	f     *halfworking.Field
	since time.Time
	// watches go through each sidecar that passes TLS through, and end if it closes their connection.
	watches map[string]watch.Interface
}

func watchForMoves(t cluster.T, c *cluster.Cluster, f *halfworking.Field) stillness {
	t.Helper()
	s, namespace := stillness{f: f, watches: map[string]watch.Interface{}}, c.Namespace(t)
	for _, contender := range blind {
		for n, home := range c.Servers {
			w := must(clientFor(f.Config(contender, n)).CoreV1().Services(namespace).Watch(t.Context(), metav1.ListOptions{}))(t)
			t.Cleanup(w.Stop)
			s.watches[fmt.Sprint(contender, " to ", home.Name)] = w
		}
	}
	s.since = time.Now()
	return s
}

// check must be called after the callers have stopped, and before the fault ends.
func (s stillness) check(t trial) {
	t.Helper()
	planes := slices.Compact([]*cluster.XDS{s.f.XDS, s.f.Checked})
	t.skipIfStarved(s.since, planes...)
	for name, w := range s.watches {
		select {
		case event := <-w.ResultChan():
			t.Errorf("the connection of %s was cut: %+v", name, event)
		default:
		}
	}
	requests := s.f.Requests(s.since)
	for _, caller := range s.f.Callers(slices.Concat(blind, seeing)...) {
		calls := caller.Calls(s.since)
		if slices.ContainsFunc(calls, func(call halfworking.Call) bool { return call.Moved }) {
			t.Errorf("a client of %s stopped preferring %s", caller.Contender, caller.Home.Name)
		} else if !stayed(requests, caller, len(calls)) {
			t.Errorf("a client of %s sent its calls elsewhere than to %s", caller.Contender, caller.Home.Name)
		}
	}
	publishedNoChange(t, s.since, planes...)
}

// publishedNoChange requires that every server has been healthy since a moment, and that no client has reported leaving one.
func publishedNoChange(t cluster.T, since time.Time, planes ...*cluster.XDS) {
	t.Helper()
	for _, x := range planes {
		for _, s := range must(x.Status(t))(t).GetServers() {
			if s.GetHealth() != apilbv1.Health_HEALTH_HEALTHY || s.GetSince().AsTime().After(since) {
				t.Errorf("the health of %s changed, and is %v: %s", s.GetName(), s.GetHealth(), s.GetReason())
			}
		}
		for _, change := range x.History(t) {
			if change.GetKind() == apilbv1.ChangeKind_CHANGE_KIND_FAILOVER && change.GetTime().AsTime().After(since) {
				t.Errorf("clients left %s: %s", change.GetServer(), change.GetCause())
			}
		}
	}
}

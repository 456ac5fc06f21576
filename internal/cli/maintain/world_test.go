package maintain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/kube/policy"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

type server = apilbv1.ServerStatus

const a, b, c = "a:1", "b:1", "c:1"

// world has the servers a, b and c, one replica and a policy. It runs on synctest's clock.
type world struct {
	t      *testing.T
	client *fake.Clientset
	// Roll has the options of the next roll.
	Roll
	// stops and downFor count from the command. Then comesBack changes the new process.
	stops, downFor time.Duration
	comesBack      func(*server)
	// older makes the replica one that tells no keys, API versions, start times or problems.
	older bool
	// onReport is called with each line of progress, and command in place of a restart.
	onReport func(line string)
	command  func(context.Context, *server) error

	editing sync.Mutex

	mu        sync.Mutex
	status    *apilbv1.GetStatusResponse
	unreached []error
	writeErr  error
	events    []event
	restarted []string
	said      []string
}

type event struct {
	at time.Time
	do func()
}

func newWorld(t *testing.T) *world {
	w := &world{t: t, client: fake.NewClientset(), status: &apilbv1.GetStatusResponse{Instance: "x"}, downFor: 20 * time.Second}
	w.comesBack, w.onReport, w.command = func(*server) {}, func(string) {}, w.restart
	for _, name := range []string{a, b, c} {
		w.status.Servers = append(w.status.Servers, good(name))
	}
	time.Sleep(time.Hour)
	say := func(line string) {
		w.locked(func() { w.said = append(w.said, line) })
		w.onReport(line)
	}
	w.Roll = Roll{
		Waiter:     Waiter{Ask: w.ask, Timeout: time.Minute, Report: func(name, progress string) { say(name + ": " + progress) }},
		MinServing: 2, Settle: 10 * time.Second, Edit: w.edit, Notify: say, Done: func(string) {},
		Restart: func(ctx context.Context, s *server) error {
			w.locked(func() { w.restarted = append(w.restarted, s.GetName()) })
			if !slices.Contains(w.drained(), s.GetName()) {
				t.Errorf("%s was restarted with no drain", s.GetName())
			}
			say(s.GetName() + ": running")
			return w.command(ctx, s)
		},
	}
	return w
}

func good(name string) *server {
	return &server{
		Name: name, Health: apilbv1.Health_HEALTH_HEALTHY, Since: timestamppb.Now(), Started: timestamppb.Now(),
		Version: "v1.34.3", ServiceAccountKeys: []string{"k1"}, ApiVersions: []string{"batch/v1", "v1"},
	}
}

func sicken(s *server) {
	name := s.GetName()
	proto.Reset(s)
	s.Name, s.Health, s.Reason, s.Since = name, apilbv1.Health_HEALTH_UNHEALTHY, "connection refused", timestamppb.Now()
}

func (w *world) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

func (w *world) server(name string) *server { return fleet.Find(w.status.GetServers(), name) }

// after changes the status later. Its caller holds mu, or no roll is running.
func (w *world) after(d time.Duration, do func()) {
	w.events = append(w.events, event{time.Now().Add(d), do})
}

func (w *world) restart(_ context.Context, target *server) error {
	w.locked(func() {
		s := w.server(target.GetName())
		w.after(w.stops, func() { sicken(s) })
		w.after(w.stops+w.downFor, func() {
			proto.Merge(s, good(s.GetName()))
			w.comesBack(s)
		})
	})
	return nil
}

func (w *world) ask(context.Context) (fleet.View, error) {
	p := w.policy()
	w.mu.Lock()
	defer w.mu.Unlock()
	for i := 0; i < len(w.events); i++ {
		if e := w.events[i]; e.do != nil && !e.at.After(time.Now()) {
			w.events[i].do = nil
			e.do()
		}
	}
	status := proto.CloneOf(w.status)
	for _, s := range status.GetServers() {
		_, s.Draining = p.For(s.GetName(), "")
		if w.older {
			s.Started, s.ServiceAccountKeys, s.ApiVersions, s.Problems = nil, nil, nil, nil
		}
	}
	return fleet.View{Status: status, Replicas: []*apilbv1.GetStatusResponse{status}, Unreached: w.unreached}, nil
}

// edit takes turns, since the fake client detects no conflicts.
func (w *world) edit(ctx context.Context, change func(*policy.Policy) error) error {
	w.editing.Lock()
	defer w.editing.Unlock()
	return policy.Edit(ctx, w.client, "ns", func(p *policy.Policy) error {
		err := change(p)
		w.locked(func() { err = cmp.Or(err, w.writeErr) })
		return err
	})
}

func (w *world) policy() policy.Policy {
	cm, err := w.client.CoreV1().ConfigMaps("ns").Get(w.t.Context(), policy.Name, metav1.GetOptions{})
	if err != nil {
		return policy.Policy{}
	}
	p, err := policy.FromConfigMap(cm)
	w.must(err)
	return p
}

func (w *world) must(err error) {
	if err != nil {
		w.t.Error(err)
	}
}

func (w *world) change(do func(*policy.Policy)) {
	w.must(w.edit(w.t.Context(), func(p *policy.Policy) error { do(p); return nil }))
}

// earlierRelease sets an entry as a release does that knows of no records. It writes only what changes.
func (w *world) earlierRelease(key string, drain bool) {
	w.editing.Lock()
	defer w.editing.Unlock()
	configMaps, options := w.client.CoreV1().ConfigMaps("ns"), metav1.UpdateOptions{FieldManager: "apilb"}
	_, _ = configMaps.Create(w.t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: policy.Name}}, metav1.CreateOptions{})
	cm, err := configMaps.Get(w.t.Context(), policy.Name, metav1.GetOptions{})
	w.must(err)
	p := policy.Policy{Servers: map[string]policy.Server{}}
	maps.Copy(p.Servers, w.policy().Servers)
	if p.Servers[key].Drain == drain {
		return
	}
	p.Servers[key] = policy.Server{Drain: drain}
	text, _ := p.Marshal()
	cm.Data = map[string]string{policy.Key: text}
	_, err = configMaps.Update(w.t.Context(), cm, options)
	w.must(err)
}

func (w *world) drained() []string {
	p := w.policy()
	return slices.DeleteFunc([]string{a, b, c}, func(name string) bool { return !drained(&p, &server{Name: name}) })
}

// on does something once, when a line of progress first starts with some text.
func (w *world) on(prefix string, do func()) {
	once := sync.OnceFunc(do)
	w.onReport = func(line string) {
		if strings.HasPrefix(line, prefix) {
			once()
		}
	}
}

func (w *world) allow(values ...string) {
	var err error
	w.Allowed, err = ParseAllowed(values)
	w.must(err)
}

// run rolls every server, and returns all that the error tells.
func (w *world) run(holder string) string {
	r := w.Roll
	r.Holder = holder
	view, _ := w.ask(w.t.Context())
	err := r.Run(w.t.Context(), Order(view.Status.GetServers()))
	if stopped, is := errors.AsType[*Stopped](err); is {
		return fmt.Sprint(err, stopped.State, " left: ", stopped.Left)
	} else if err != nil {
		return err.Error()
	}
	return ""
}

// expect runs a roll. It names servers by their letters. With no words to look for, the roll must finish.
func (w *world) expect(restarted, drained string, words ...string) {
	w.t.Helper()
	w.restarted = nil
	got := w.run(fmt.Sprint("the roll at ", time.Now().Format(time.TimeOnly)))
	letters := func(names []string) string { return strings.ReplaceAll(strings.Join(names, ""), ":1", "") }
	missing := slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(got, word) })
	if letters(w.restarted) != restarted || letters(w.drained()) != drained || missing || (got == "") != (len(words) == 0) {
		w.t.Errorf("restarted %q, left %q drained, and ended with %q, after:\n%s", w.restarted, w.drained(), got, strings.Join(w.said, "\n"))
	}
}

func (w *world) expectSaid(text string) {
	w.t.Helper()
	if all := strings.Join(w.said, "\n"); !strings.Contains(all, text) {
		w.t.Errorf("%q is not in:\n%s", text, all)
	}
}

func scenarios(t *testing.T, all map[string]func(*world)) {
	for name, scenario := range all {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { scenario(newWorld(t)) }) })
	}
}

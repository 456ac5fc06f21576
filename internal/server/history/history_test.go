package history

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	lost      = apilbv1.ChangeKind_CHANGE_KIND_LOST
	unhealthy = apilbv1.ChangeKind_CHANGE_KIND_UNHEALTHY
)

func change(second int, kind apilbv1.ChangeKind) *apilbv1.Change {
	return &apilbv1.Change{Time: timestamppb.New(time.Unix(int64(second), 0)), Kind: kind, Cluster: "kube-apiserver", Server: "a:1"}
}

func move(second int, client string) *apilbv1.Change {
	c := change(second, apilbv1.ChangeKind_CHANGE_KIND_FAILOVER)
	c.Moves, c.MoveCount = []*apilbv1.Move{{Client: client}}, 1
	return c
}

func describe(changes []*apilbv1.Change) string {
	var all []string
	for _, c := range changes {
		all = append(all, fmt.Sprintf("%d %s %d/%d", c.GetTime().GetSeconds(), Word(c.GetKind()), len(c.GetMoves()), c.GetMoveCount()))
	}
	return strings.Join(all, ", ")
}

func TestAFleetsFailoverIsOneLine(t *testing.T) {
	var h History
	h.Add(change(101, unhealthy))
	for i := range 5000 {
		h.Add(move(102-i%3, fmt.Sprint(i)))
	}
	h.Add(move(100, "0"))
	h.Add(move(200, "0"))
	if got, want := describe(h.Newest(9)), "100 failover 20/5000, 101 unhealthy 0/0, 200 failover 1/1"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestFailoversCannotPushOutTheRest(t *testing.T) {
	var h History
	h.Add(change(0, lost))
	for i := range 2 * Limit {
		h.Add(move(60*i+1, "noisy"))
	}
	if got := h.Newest(9 * Limit); len(got) != 1+Limit/2 || got[0].GetKind() != lost {
		t.Errorf("%d are kept, from %v", len(got), got[0])
	}
	for i := range 2 * Limit {
		h.Add(change(i, unhealthy))
	}
	if got := len(h.Newest(9 * Limit)); got != Limit {
		t.Errorf("%d are kept", got)
	}
}

func TestMerge(t *testing.T) {
	first := []*apilbv1.Change{move(9, "x"), change(10, unhealthy), change(30, lost)}
	second := []*apilbv1.Change{move(8, "y"), change(11, unhealthy), change(12, unhealthy), change(30, lost)}
	if got, want := describe(Merge(first, second)), "8 failover 2/2, 10 unhealthy 0/0, 12 unhealthy 0/0, 30 lost 0/0"; got != want || first[0].GetMoveCount() != 1 {
		t.Errorf("got %s, want %s", got, want)
	}
	here, there := change(1, apilbv1.ChangeKind_CHANGE_KIND_DEGRADED), change(2, apilbv1.ChangeKind_CHANGE_KIND_DEGRADED)
	here.Cause, there.Cause = "slow, and takes 312ms", "slow, and takes 309ms"
	if got := Merge([]*apilbv1.Change{here}, []*apilbv1.Change{there}); len(got) != 1 {
		t.Errorf("one slowness gave %s", describe(got))
	}
}

func TestMergeKeepsEachReplicasStopAndNoneOfItsMeasurements(t *testing.T) {
	seenBy := func(second int, took string) []*apilbv1.Change {
		back, serving, stop := change(second, apilbv1.ChangeKind_CHANGE_KIND_HEALTHY), change(second, apilbv1.ChangeKind_CHANGE_KIND_SERVING),
			change(second, apilbv1.ChangeKind_CHANGE_KIND_STOPPED)
		back.Cause, serving.Cause, stop.Server = "back after "+took, "1 of 3 serving, after "+took+" with none", ""
		return []*apilbv1.Change{back, serving, stop}
	}
	if got, want := describe(Merge(seenBy(1, "9s"), seenBy(2, "10s"))), "1 healthy 0/0, 1 serving 0/0, 1 stopped 0/0, 2 stopped 0/0"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestTheFileTellsWhenAReplicaThatCrashedLastRan(t *testing.T) {
	if past := (File{"testdata/version1.json", "prod"}).Load(t.Context(), new(History)); !past.Ran.IsZero() {
		t.Errorf("the time of a file that nobody kept current counts: %+v", past)
	}
	f := File{filepath.Join(t.TempDir(), "history"), "prod"}
	synctest.Test(t, func(t *testing.T) {
		var h History
		h.SetHealth("kube-apiserver", []*apilbv1.SavedHealth{{Server: "a:1"}})
		go f.Keep(t.Context(), &h)
		time.Sleep(time.Hour + time.Millisecond)
		if past := f.Load(t.Context(), new(History)); past.Stopped || len(past.Servers) != 1 || time.Since(past.Ran).Abs() > touchEvery+saveEvery {
			t.Errorf("got %+v at %v", past, time.Now())
		}
	})
}

func TestTheFile(t *testing.T) {
	// testdata/version1.json must open in every later release.
	var h, again History
	File{"testdata/version1.json", "staging"}.Load(t.Context(), &h)
	File{"testdata/version1.json", "prod"}.Load(t.Context(), &h)
	if got := describe(h.Newest(9)); got != "1577934245 failover 1/7" {
		t.Fatalf("got %s", got)
	}
	// A file in the folder's place stops even root, until it is removed.
	folder := filepath.Join(t.TempDir(), "apilb")
	f := File{filepath.Join(folder, "history"), "prod"}
	synctest.Test(t, func(t *testing.T) {
		err := os.WriteFile(folder, nil, 0o600)
		go f.Keep(t.Context(), &h)
		time.Sleep(time.Minute + time.Millisecond)
		if err := errors.Join(err, os.Remove(folder)); err != nil {
			t.Fatal(err)
		}
	})
	f.Load(t.Context(), &again)
	if len(again.changes) != 1 || !proto.Equal(again.changes[0], h.changes[0]) {
		t.Errorf("got %v", again.changes)
	}
}

// eventStore takes Events as an apiserver does, or fails.
type eventStore struct {
	mu     sync.Mutex
	events map[string]*corev1.Event
	err    error
	calls  int
}

func (s *eventStore) recorder(ctx context.Context) *Events {
	client := fake.NewClientset()
	client.PrependReactor("create", "events", func(action clienttesting.Action) (bool, runtime.Object, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		create := action.(clienttesting.CreateActionImpl)
		event := create.Object.(*corev1.Event)
		s.calls++
		switch {
		case s.err != nil:
			return true, nil, s.err
		case s.events[event.Name] != nil:
			return true, nil, apierrors.NewAlreadyExists(corev1.Resource("events"), event.Name)
		case len(create.CreateOptions.DryRun) == 0:
			s.events[event.Name] = event
		}
		return true, event, nil
	})
	e := NewEvents(client, "ns")
	go e.Run(ctx)
	return e
}

func (s *eventStore) after(d time.Duration, err error) (events, calls int) {
	time.Sleep(d)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
	return len(s.events), s.calls
}

func seen(kind apilbv1.ChangeKind) *apilbv1.Change {
	c := change(0, kind)
	c.Time = timestamppb.Now()
	return c
}

func TestReplicasTogetherMakeOneEventForEachChange(t *testing.T) {
	for offset := time.Duration(0); offset < slot; offset += 300 * time.Millisecond {
		synctest.Test(t, func(t *testing.T) {
			store := &eventStore{events: map[string]*corev1.Event{}}
			replicas := []*Events{store.recorder(t.Context()), store.recorder(t.Context()), store.recorder(t.Context())}
			time.Sleep(offset)
			for _, kind := range []apilbv1.ChangeKind{unhealthy, unhealthy, lost} {
				for _, e := range replicas {
					e.Add(seen(kind))
					time.Sleep(400 * time.Millisecond)
				}
			}
			if got, _ := store.after(time.Minute, nil); got != 3 {
				t.Errorf("at %v into a slot: %d Events", offset, got)
			}
		})
	}
}

func TestAnEventWaitsForAnOutageButNotForPermission(t *testing.T) {
	for err, want := range map[error]int{errors.New("refused"): 1, apierrors.NewForbidden(corev1.Resource("events"), "", errors.New("RBAC")): 0} {
		synctest.Test(t, func(t *testing.T) {
			store := &eventStore{events: map[string]*corev1.Event{}, err: err}
			store.recorder(t.Context()).Add(seen(lost))
			store.after(time.Hour, nil)
			if got, calls := store.after(time.Minute, nil); got != want || want == 0 && calls > 2 {
				t.Errorf("%v: %d Events, from %d calls", err, got, calls)
			}
		})
	}
}

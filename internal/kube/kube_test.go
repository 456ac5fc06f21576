package kube

import (
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
)

func node(name, zone string) *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"zone": zone}},
		Spec:       corev1.NodeSpec{ProviderID: " untrimmed"},
	}
}

// A reflector's watch waits on a global channel, which synctest cannot see past.
func TestFollowReportsAllThatMatchAfterEachChange(t *testing.T) {
	client, events := fake.NewSimpleClientset(node("a", "1"), node("elsewhere", "9")), watch.NewFakeWithChanSize(3, false)
	client.PrependWatchReactor("nodes", clienttesting.DefaultWatchReactor(events, nil))
	events.Add(node("b", "1"))
	events.Modify(node("a", "2"))
	events.Delete(node("b", "1"))
	reports := make(chan string, 10)
	go Follow(t.Context(), client.CoreV1().Nodes(), Follower[*corev1.Node]{
		Labels:  "zone!=9",
		Trim:    func(n *corev1.Node) { n.Spec = corev1.NodeSpec{} },
		OnError: func(err error) { reports <- err.Error() },
		OnChange: func(all []*corev1.Node) {
			var names []string
			for _, n := range all {
				names = append(names, n.Name+n.Labels["zone"]+n.Spec.ProviderID)
			}
			slices.Sort(names)
			reports <- strings.Join(names, " ")
		},
	})
	for _, want := range []string{"a1", "a1 b1", "a2 b1", "a2"} {
		if got := <-reports; got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	}
}

func TestFollowDoesNotBackOffInALongOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset()
		// A reflector would retry this error by itself, ever more slowly.
		client.PrependWatchReactor("*", func(clienttesting.Action) (bool, watch.Interface, error) { return true, nil, syscall.ECONNREFUSED })
		var failures atomic.Int32
		go Follow(t.Context(), client.CoreV1().Nodes(), Follower[*corev1.Node]{
			OnChange: func([]*corev1.Node) {}, OnError: func(error) { failures.Add(1) },
		})
		time.Sleep(time.Minute)
		if n := failures.Load(); n < 30 || n > 61 {
			t.Errorf("%d tries in a minute", n)
		}
	})
}

func TestCreateInMakesAMissingNamespace(t *testing.T) {
	for name, test := range map[string]struct {
		refusal error
		creates int
	}{
		"made":             {nil, 2},
		"made by another":  {apierrors.NewAlreadyExists(corev1.Resource("namespaces"), "ours"), 2},
		"may not make one": {apierrors.NewForbidden(corev1.Resource("namespaces"), "ours", errors.New("no")), 1},
	} {
		client, creates := fake.NewSimpleClientset(), 0
		client.PrependReactor("create", "namespaces", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, test.refusal })
		err := CreateIn(t.Context(), client, "ours", func() error {
			creates++
			if len(client.Actions()) == 0 {
				return apierrors.NewNotFound(corev1.Resource("namespaces"), "ours")
			}
			return nil
		})
		if creates != test.creates || (err != nil) != (test.creates == 1) {
			t.Errorf("%s: got %v after %d tries", name, err, creates)
		}
	}
}

package writeback

import (
	"fmt"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

func member(name string, health balancer.Health) snapshot.Member {
	return snapshot.Member{Endpoint: balancer.Endpoint{Name: name, Health: health}}
}

func TestChoose(t *testing.T) {
	good, slow, down := member("10.0.0.1:1", balancer.Healthy), member("10.0.0.2:1", balancer.Degraded), member("10.0.0.3:1", balancer.Unhealthy)
	for name, test := range map[string]struct {
		members []snapshot.Member
		ipv6    bool
		want    string
	}{
		"only the best":             {[]snapshot.Member{slow, down, good}, false, "[10.0.0.1] 1"},
		"slow beats nothing":        {[]snapshot.Member{down, slow}, false, "[10.0.0.2] 1"},
		"none works":                {[]snapshot.Member{down}, false, "[] 0"},
		"a drained one is left out": {[]snapshot.Member{member("10.0.0.4:1", balancer.Draining), good}, false, "[10.0.0.1] 1"},
		"one port":                  {[]snapshot.Member{good, member("10.0.0.4:2", balancer.Healthy)}, false, "[10.0.0.1] 1"},
		"one family":                {[]snapshot.Member{good, member("[fd00::1]:2", balancer.Degraded)}, true, "[fd00::1] 2"},
	} {
		if got := fmt.Sprint(choose(test.members, test.ipv6)); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

func TestTheWriterNeverEmptiesTheListAndStandsBackForAnApiserver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, writes := fake.NewSimpleClientset(&corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "kubernetes"}}), 0
		// The fake gives objects no versions of its own.
		client.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
			if write, is := action.(clienttesting.CreateAction); is {
				writes++
				write.GetObject().(metav1.Object).SetResourceVersion(strconv.Itoa(writes))
			}
			return false, nil, nil
		})
		w, slices := New(client, "ours"), client.DiscoveryV1().EndpointSlices("default")
		go w.Run(t.Context())
		expect := func(after time.Duration, want string, standingBack bool) {
			t.Helper()
			time.Sleep(after)
			synctest.Wait()
			slice, err := slices.Get(t.Context(), "kubernetes", metav1.GetOptions{})
			if err != nil || len(slice.Endpoints) != 1 || slice.Endpoints[0].Addresses[0] != want || w.StandingBack() != standingBack {
				t.Fatalf("got %v, %v, standing back %v; want %s", slice, err, w.StandingBack(), want)
			}
		}
		set := func(m snapshot.Member) { w.Set(snapshot.Snapshot{Members: []snapshot.Member{m}}) }

		set(member("10.0.0.1:6443", balancer.Healthy))
		expect(0, "10.0.0.1", false)
		set(member("10.0.0.1:6443", balancer.Unhealthy))
		expect(checkEvery, "10.0.0.1", false)
		set(member("10.0.0.2:6443", balancer.Healthy))
		expect(0, "10.0.0.2", false)
		if old, err := client.CoreV1().Endpoints("default").Get(t.Context(), "kubernetes", metav1.GetOptions{}); err != nil || old.Subsets[0].Addresses[0].IP != "10.0.0.2" {
			t.Errorf("the Endpoints are %v, %v", old, err)
		}

		theirs, _ := slices.Get(t.Context(), "kubernetes", metav1.GetOptions{})
		theirs.Endpoints[0].Addresses[0] = "10.0.0.9"
		theirs.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: "kube-apiserver", FieldsV1: &metav1.FieldsV1{Raw: []byte(`{"f:endpoints":{}}`)}}}
		if _, err := slices.Update(t.Context(), theirs, metav1.UpdateOptions{}); err != nil {
			t.Fatal(err)
		}
		expect(standBack-time.Second, "10.0.0.9", true)
		expect(3*checkEvery, "10.0.0.2", false)
	})
}

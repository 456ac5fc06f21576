package e2e

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/internal/kube/policy"
)

func TestDrainRestartUndrainFailsNoRequest(t *testing.T) {
	c := shared(t)
	x, run := c.XDS(t), traffic.Start(t, c)
	for i, affinity := range append(affinities, clientlb.AffinityClient, clientlb.AffinityClient) {
		options := optionsOn(c, x, c.Servers[i%3])
		options.Affinity = affinity
		run.Add("all", cluster.Balance(t, c.Config(c.Servers[0].Address), options).Config(), traffic.Mixed)
	}
	// This watch sees no event until the end, so its version is older than every restarted server.
	quiet := clientFor(on(t, c, x, c.Servers[0]).Config()).CoreV1().Secrets(run.Namespace)
	w := must(quiet.Watch(t.Context(), metav1.ListOptions{ResourceVersion: must(quiet.List(t.Context(), metav1.ListOptions{}))(t).ResourceVersion}))(t)
	defer w.Stop()
	run.Await()

	for _, s := range c.Servers {
		result := c.Operate(t, x, "drain", s.Advertised, "--wait", "--reason", "a new disk")
		contains(t, result.OK(t), s.Advertised+" drained")
		contains(t, ask(t, x, "status"), "a new disk")
		contains(t, result.Stderr, "0 watches")
		drained := time.Now()
		cluster.Stop.Inject(t, s)()
		x.AwaitHealthy(t, c.Servers...)
		run.Await()
		// A read that is late on both the others may be hedged to it.
		if n := run.Peek().Between("all", drained, time.Now()).Written[s.Name]; n > 0 {
			t.Errorf("%s served %d writes while drained", s.Name, n)
		}
		c.Operate(t, x, "undrain", strings.TrimSuffix(s.Advertised, ":6443")).OK(t)
	}

	must(quiet.Create(t.Context(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "at-last"}}, metav1.CreateOptions{}))(t)
	if event := <-w.ResultChan(); event.Type != watch.Added {
		t.Errorf("the quiet watch got %+v", event)
	}
	h := run.Finish()
	h.Keeps(t, "all")
	if h.Judge("all").FailedWrites > 0 {
		t.Errorf("writes failed: %+v", h.Judge("all"))
	}
}

func writePolicy(t *testing.T, c *cluster.Cluster, x *cluster.XDS, text string) {
	t.Helper()
	configMaps := c.Servers[0].Admin.CoreV1().ConfigMaps(x.Namespace)
	cm := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: policy.Name}, Data: map[string]string{policy.Key: text}}
	if _, err := configMaps.Update(t.Context(), cm, metav1.UpdateOptions{}); err != nil {
		must(configMaps.Create(t.Context(), cm, metav1.CreateOptions{}))(t)
	}
}

func TestPolicy(t *testing.T) {
	c := shared(t)
	x := c.XDS(t, "--affinity=Resource", "--state-file="+cluster.Dir(t)+"/state.json")
	follower := on(t, c, x)
	own := cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap, Affinity: clientlb.AffinityLocal})
	uses := func(want clientlb.Affinity) {
		t.Helper()
		cluster.Eventually(t, "the client follows", func() error { return cluster.Expect(follower.Status().Affinity == want, "%+v", follower.Status()) })
	}
	uses(clientlb.AffinityResource)
	writePolicy(t, c, x, "\ufeffVersion: 1\r\naffinity: ' NONE'\r\n")
	uses(clientlb.AffinityNone)
	if got := own.Status().Affinity; got != clientlb.AffinityLocal {
		t.Errorf("the client's own choice became %s", got)
	}

	t.Run("edits at once lose none", func(t *testing.T) {
		var editing sync.WaitGroup
		for i, s := range c.Servers {
			editing.Go(func() { contains(t, c.Operate(t, x, "weight", s.Advertised, fmt.Sprint(i+1)).Stdout, "weight") })
		}
		editing.Wait()
		x.AwaitStatus(t, "has all three weights", func(s *status) bool {
			return server(s, c.Servers[0]).GetOperatorWeight() == 1 && server(s, c.Servers[1]).GetOperatorWeight() == 2 && server(s, c.Servers[2]).GetOperatorWeight() == 3
		})
	})
	t.Run("the last healthy server is kept", func(t *testing.T) {
		results := make([]cluster.Result, 3)
		var editing sync.WaitGroup
		for i, s := range c.Servers {
			editing.Go(func() { results[i] = c.Operate(t, x, "drain", s.Advertised) })
		}
		editing.Wait()
		if refused := results[0].Code + results[1].Code + results[2].Code; refused != 1 {
			t.Fatalf("%d of three drains were refused, want 1: %+v", refused, results)
		}
		for i, result := range results {
			if result.Code != 0 {
				contains(t, result.Stderr, "would leave no healthy apiserver", "--force")
				c.Operate(t, x, "drain", c.Servers[i].Advertised, "--force").OK(t)
			}
		}
		must(whoAmI(t.Context(), clientFor(follower.Config())))(t)
		contains(t, c.Operate(t, x, "drain", "no-such-node").Stderr, "the servers are "+c.Servers[0].Advertised)
	})
	t.Run("an invalid one is reported, and the last good one stays", func(t *testing.T) {
		writePolicy(t, c, x, "version: 1\naffinity: sticky\n")
		x.AwaitStatus(t, "reports it", func(s *status) bool { return strings.Contains(s.GetPolicyError(), "client, none, local, resource") })
		contains(t, cluster.APILB(t, "status", "--xds-server", x.Address).Stderr, `"sticky"`)
		contains(t, c.Operate(t, x, "undrain", c.Servers[0].Advertised).Stderr, "mend it first")
		cluster.Eventually(t, "there is an Event", func() error {
			events := must(c.Servers[0].Admin.CoreV1().Events(x.Namespace).List(t.Context(), metav1.ListOptions{FieldSelector: "reason=InvalidPolicy"}))(t)
			return cluster.Expect(len(events.Items) == 1, "there are %d", len(events.Items))
		})
		if s := must(x.Status(t))(t); !server(s, c.Servers[0]).GetDraining() || follower.Status().Affinity != clientlb.AffinityNone {
			t.Errorf("the last good policy is gone: %v", s)
		}
		x.Stop(t)
		x.Start(t)
		x.AwaitStatus(t, "keeps it across a restart", func(s *status) bool {
			return s.GetPolicyError() != "" && server(s, c.Servers[1]).GetDraining() && server(s, c.Servers[1]).GetOperatorWeight() == 2
		})
	})
}

func TestLocalAffinity(t *testing.T) {
	c := shared(t)
	for i, s := range c.Servers {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: s.Name, Labels: map[string]string{corev1.LabelTopologyZone: fmt.Sprint("zone-", i)}}}
		node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: strings.TrimSuffix(s.Advertised, ":6443")}}
		must(s.Admin.CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{}))(t)
		defer func() { cluster.Must(t, s.Admin.CoreV1().Nodes().Delete(t.Context(), s.Name, metav1.DeleteOptions{})) }()
	}
	x := c.XDS(t, "--affinity=local")
	// By its ID alone, each of these would choose the first server.
	placed := func(node, zone string) *clientlb.Balancer {
		options := optionsOn(c, x, c.Servers[0])
		options.Node, options.Zone = node, zone
		return cluster.Balance(t, c.Config(c.Servers[0].Address), options)
	}
	awaitPreferred(t, placed(c.Servers[1].Name, "zone-2"), c.Servers[1])
	awaitPreferred(t, placed("worker", "zone-2"), c.Servers[2])
	awaitPreferred(t, placed("worker", "elsewhere"), c.Servers[0])
	for _, start := range []func(cluster.T, ...string) *cluster.Sidecar{cluster.Envoy, cluster.Proxy} {
		awaitServedBy(t, c, start(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, c.Servers[0]), "--zone", "zone-2"), c.Servers[2])
	}

	var crowd []*clientlb.Balancer
	for i := range 40 {
		crowd = append(crowd, cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap, ID: fmt.Sprint(i), Zone: "zone-1"}))
	}
	cluster.Eventually(t, "a crowded zone spills over", func() error {
		near := 0
		for _, lb := range crowd {
			if lb.Status().Preferred == c.URLs()[1] {
				near++
			}
		}
		return cluster.Expect(near > 10 && near < 30, "%d of 40 are on the near server", near)
	})
}

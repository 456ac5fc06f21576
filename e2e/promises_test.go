package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

var (
	affinities   = []clientlb.Affinity{clientlb.AffinityClient, clientlb.AffinityNone, clientlb.AffinityLocal, clientlb.AffinityResource}
	contentTypes = []string{"application/json", "application/vnd.kubernetes.protobuf", "application/cbor"}
)

// everyKind starts clients in every affinity mode, with and without a control
// plane, which between them use every format and both kinds of list.
func everyKind(t *testing.T, c *cluster.Cluster, x *cluster.XDS, run *traffic.Run, mix traffic.Mix) (groups []string) {
	t.Helper()
	for _, plane := range []*cluster.XDS{x, nil} {
		for i, affinity := range append([]clientlb.Affinity{clientlb.AffinityClient, clientlb.AffinityClient}, affinities...) {
			options := optionsOn(c, plane, c.Servers[0], c.Servers[1])
			options.Affinity = affinity
			config := cluster.Balance(t, c.Config(c.Servers[0].Address), options).Config()
			config.ContentType, mix.ClassicList = contentTypes[i%3], plane == nil
			groups = append(groups, fmt.Sprintf("%s/%s/xds=%t/%d", affinity, config.ContentType, plane != nil, i))
			run.Add(groups[len(groups)-1], config, mix)
		}
	}
	run.Await()
	return groups
}

func TestPromisesHoldThroughEachFault(t *testing.T) { throughEachFault(t, everyKind) }

// throughEachFault judges the groups of clients that start returns.
func throughEachFault(t *testing.T, start func(*testing.T, *cluster.Cluster, *cluster.XDS, *traffic.Run, traffic.Mix) []string) {
	t.Helper()
	for _, fault := range []cluster.Fault{cluster.Kill, cluster.Stop, cluster.Hang, cluster.BlackHole, cluster.LoseEtcd} {
		t.Run(fault.Name, func(t *testing.T) {
			c := shared(t)
			run := traffic.Start(t, c)
			groups := start(t, c, c.XDS(t), run, traffic.Mixed)
			heal := fault.Inject(t, c.Servers[0])
			// Every client must get fresh reads and events while the fault lasts, and none may wait for its end.
			run.Outlast()
			run.Await()
			heal()
			run.Finish().Keeps(t, groups...)
		})
	}
}

func TestClientsLeaveASlowServer(t *testing.T) {
	c := shared(t)
	x, run := c.XDS(t), traffic.Start(t, c)
	alone := run.Add("alone", on(t, c, nil, c.Servers[0], c.Servers[1]).Config(), traffic.Steady)
	idle := on(t, c, x, c.Servers[0], c.Servers[1])
	run.Await()
	defer cluster.SlowEtcd.Inject(t, c.Servers[0])()
	alone.AwaitServer(t, c.Servers[1])
	x.AwaitLog(t, "far slower than its peers")
	awaitPreferred(t, idle, c.Servers[1])
	run.Finish().Keeps(t, "alone")
}

func awaitPreferred(t *testing.T, lb *clientlb.Balancer, s *cluster.APIServer) {
	t.Helper()
	cluster.Eventually(t, "the client prefers "+s.Name, func() error {
		return cluster.Expect(lb.Status().Preferred == "https://"+s.Address, "%+v", lb.Status())
	})
}

func TestWatchOnlyClientManagesAlone(t *testing.T) {
	for _, fault := range []cluster.Fault{cluster.Hang, cluster.LoseEtcd} {
		t.Run(fault.Name, func(t *testing.T) {
			c := shared(t)
			run := traffic.Start(t, c)
			run.Add("watcher", on(t, c, nil, c.Servers[0]).Config(), traffic.WatchOnly)
			run.Await()
			defer fault.Inject(t, c.Servers[0])()
			cluster.Sleep(t, 500*time.Millisecond)
			run.Await()
			run.Finish().Allowing(traffic.UnhedgedWait).Keeps(t, "watcher")
		})
	}
}

func TestCachedReadsNeverGoBackInTime(t *testing.T) {
	c := shared(t)
	run := traffic.Start(t, c)
	groups := everyKind(t, c, c.XDS(t), run, traffic.Cached)
	// This one has no guard, and no verdict that could steer it past the server that lags.
	naive := c.Config(c.Servers[0].Address)
	dial := naive.Dial
	naive.ServerName, naive.Dial = cluster.SharedName, func(ctx context.Context, network, address string) (net.Conn, error) {
		if conn, err := dial(ctx, network, address); err == nil {
			return conn, nil
		}
		return dial(ctx, network, c.Servers[1].Address)
	}
	run.Add("naive", naive, traffic.Cached)
	heal := cluster.LoseEtcd.Inject(t, c.Servers[1])
	cluster.Sleep(t, time.Second)
	run.Await()
	c.Servers[0].Kill()
	// This one starts on the server that lags.
	run.Add("late", on(t, c, nil, c.Servers[1]).Config(), traffic.Cached)
	run.Await()
	heal()
	h := run.Finish()
	h.Keeps(t, append(groups, "late")...)
	if h.Judge("naive").Backwards == 0 {
		t.Error("a client without the guard never went backwards, so the scenario proves nothing")
	}
}

func TestCustomResourcesNeverGoBackInTime(t *testing.T) {
	c := shared(t)
	ctx, cached := t.Context(), "0"
	widgets := func(config *rest.Config) dynamic.ResourceInterface {
		return dynamic.NewForConfigOrDie(config).Resource(schema.GroupVersionResource{Group: "example.com", Version: "v1", Resource: "widgets"})
	}
	installWidgets(t, c)
	direct, lagging := widgets(c.Config(c.Servers[0].Address)), widgets(c.Config(c.Servers[1].Address))
	widget := must(direct.Create(ctx, &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "example.com/v1", "kind": "Widget", "metadata": map[string]any{"generateName": "w-"},
	}}, metav1.CreateOptions{}))(t)
	stale := func() error {
		_, err := lagging.Get(ctx, widget.GetName(), metav1.GetOptions{ResourceVersion: cached})
		return err
	}
	cluster.Eventually(t, "the second server has it", func() error { _, _ = lagging.List(ctx, metav1.ListOptions{}); return stale() })

	// A 404 names no version, and is the hardest answer not to fall behind.
	client := widgets(on(t, c, nil, c.Servers[0], c.Servers[1]).Config())
	must(client.List(ctx, metav1.ListOptions{ResourceVersion: cached}))(t)
	defer c.Servers[1].EtcdLink.Cut()()
	cluster.Must(t, direct.Delete(ctx, widget.GetName(), metav1.DeleteOptions{}))
	if _, err := client.Get(ctx, widget.GetName(), metav1.GetOptions{}); err == nil {
		t.Fatal("the widget was not deleted")
	}
	c.Servers[0].Kill()
	cluster.Must(t, stale())
	if _, err := client.Get(ctx, widget.GetName(), metav1.GetOptions{ResourceVersion: cached}); err == nil {
		t.Error("a cached GET brought the widget back")
	}
	for _, item := range must(client.List(ctx, metav1.ListOptions{ResourceVersion: cached}))(t).Items {
		if item.GetName() == widget.GetName() {
			t.Error("a cached LIST brought the widget back")
		}
	}
}

func installWidgets(t *testing.T, c *cluster.Cluster) {
	t.Helper()
	cluster.Command(t, kubectl(t), "--kubeconfig", c.Kubeconfig(t), "apply", "-f", "testdata/widgets.yaml").OK(t)
	for _, s := range c.Servers {
		cluster.Eventually(t, s.Name+" serves widgets", func() error {
			return s.Admin.Discovery().RESTClient().Get().AbsPath("/apis/example.com/v1/widgets").Do(t.Context()).Error()
		})
	}
}

func TestWriteWhoseServerHangsEndsWithOutcomeUnknown(t *testing.T) {
	c := shared(t)
	expectUnknownOutcomeInAHang(t, c, on(t, c, nil, c.Servers[0]).Config())
}

// expectUnknownOutcomeInAHang takes the config of a client that prefers the first server, which hangs once it has taken a create.
func expectUnknownOutcomeInAHang(t *testing.T, c *cluster.Cluster, config *rest.Config) {
	t.Helper()
	namespace := c.Namespace(t)
	g, configMaps := newGate(t, c, namespace), clientFor(config).CoreV1().ConfigMaps(namespace)
	create := func() error {
		_, err := configMaps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "once-"}}, metav1.CreateOptions{})
		return err
	}
	cluster.Must(t, create())
	ended := make(chan error, 1)
	_, resumeOthers := g.catch(1, func() { go func() { ended <- create() }() })
	defer cluster.Hang.Inject(t, c.Servers[0])()
	resumeOthers()
	err := <-ended
	if !clientlb.IsOutcomeUnknown(err) || !strings.Contains(err.Error(), c.Servers[0].Address) {
		t.Errorf("got %v, want an unknown outcome that names the server", err)
	}
	cluster.Must(t, create())
	if n := len(must(configMaps.List(t.Context(), metav1.ListOptions{}))(t).Items); n != 2 {
		t.Errorf("%d objects exist, want the 2 that were acknowledged", n)
	}
}

func TestListsSurviveTheirServer(t *testing.T) {
	c := shared(t)
	ctx, namespace := t.Context(), c.Namespace(t)
	create := func(name string) {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"x": strings.Repeat(name, 900_000/len(name))}}
		must(c.Servers[2].Admin.CoreV1().ConfigMaps(namespace).Create(ctx, object, metav1.CreateOptions{}))(t)
	}
	for i := range 20 {
		create(fmt.Sprint("big-", i))
	}
	var bodies []io.ReadCloser
	var wants [][]byte
	for _, contentType := range contentTypes[:2] {
		config := on(t, c, nil, c.Servers[0]).Config()
		config.DisableCompression = true
		request := clientFor(config).CoreV1().RESTClient().Get().Namespace(namespace).Resource("configmaps").SetHeader("Accept", contentType)
		body := must(request.Stream(ctx))(t)
		defer body.Close()
		bodies = append(bodies, body)
		wants = append(wants, must(request.DoRaw(ctx))(t))
	}
	pages := clientFor(on(t, c, nil, c.Servers[0]).Config()).CoreV1().ConfigMaps(namespace)
	first := must(pages.List(ctx, metav1.ListOptions{Limit: 1}))(t)

	// Flow control holds the rest of each body on the server. The cluster then moves on.
	c.Servers[0].Kill()
	create("a-later")
	for i, body := range bodies {
		got := must(io.ReadAll(body))(t)
		if len(got) != len(wants[i]) || string(got[1000:]) != string(wants[i][1000:]) {
			t.Errorf("%s: got %d bytes that differ from the %d expected", contentTypes[i], len(got), len(wants[i]))
		}
	}
	if second := must(pages.List(ctx, metav1.ListOptions{Limit: 1, Continue: first.Continue}))(t); second.Items[0].Name != "big-1" {
		t.Errorf("the second page starts with %s", second.Items[0].Name)
	}
	cluster.Must(t, pages.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
}

func TestRandomFaults(t *testing.T) {
	c := shared(t)
	c.Servers[0].RestartWith(t, cluster.GoAway)
	x, run := c.XDS(t), traffic.Start(t, c)
	mix := traffic.Mixed
	mix.UpdateEvery, mix.CountEvery = time.Second, 500*time.Millisecond
	groups := everyKind(t, c, x, run, mix)
	for _, lb := range inEveryMode(t, c, nil) {
		run.Add(groups[0], lb.Config(), traffic.Mix{FreshEvery: 8 * time.Second, NoInformer: true})
	}
	throughRandomFaults(t, c, x, run, groups)
}

// throughRandomFaults judges groups that renew a Lease and count, among their other traffic.
func throughRandomFaults(t *testing.T, c *cluster.Cluster, x *cluster.XDS, run *traffic.Run, groups []string) {
	t.Helper()
	chaos := traffic.NewChaos(t, c, x, traffic.Seed(t, 1), "make test TESTFLAGS='-run "+t.Name()+"'")
	// So short a series may draw no pause by itself.
	chaos.RoundOf(t, cluster.Pause)
	for range 3 {
		chaos.Round(t)
	}
	run.Await()
	h := run.Finish()
	chaos.ExplainFailedUpdates(t, h)
	h.Keeps(t, groups...)
	for _, group := range groups {
		if h.Judge(group).Kinds[traffic.Renewal].Count == 0 {
			t.Errorf("%s renewed no Lease, so none could fail", group)
		}
		counts := h.Judge(group).Kinds[traffic.Count]
		if counts.Count-counts.Failed < 2 {
			t.Errorf("%s did not count, so nothing could step back", group)
		}
	}
}

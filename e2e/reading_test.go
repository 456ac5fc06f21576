package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
)

// readingOn returns a reading proxy that prefers the servers in their order. With a nil x it has only seeds.
func readingOn(t *testing.T, c *cluster.Cluster, x *cluster.XDS, flags ...string) *cluster.Reading {
	t.Helper()
	source := []string{"--xds-server", cluster.Address(cluster.IP(9)), "--apiserver-endpoints", strings.Join(c.URLs(), ",")}
	if x != nil {
		source = []string{"--xds-server", x.Address}
	}
	return c.ReadingProxy(t, append(append(source, "--id", c.IDFor(0, x != nil, c.Servers...)), flags...)...)
}

// everyCaller starts plain clients behind reading proxies, with and without a control plane. Between
// them they use every format, both kinds of list, both versions of HTTP, a token and a certificate.
func everyCaller(t *testing.T, c *cluster.Cluster, x *cluster.XDS, run *traffic.Run, mix traffic.Mix) (groups []string) {
	t.Helper()
	tester := newHolder(t, c, "tester")
	for i, way := range []struct {
		plane    *cluster.XDS
		affinity string
	}{{x, "client"}, {x, "none"}, {nil, "client"}} {
		proxy := readingOn(t, c, way.plane, "--apiserver-affinity", way.affinity, "--identity", tester.kubeconfig)
		for j, protocol := range []string{"h2", "http/1.1"} {
			config := proxy.Config()
			config.NextProtos, config.ContentType, mix.ClassicList = []string{protocol}, contentTypes[(i+j)%3], way.plane == nil
			if (i+j)%2 == 0 {
				config = tester.sign(config)
			}
			groups = append(groups, fmt.Sprintf("%s/xds=%t/%s/%s", way.affinity, way.plane != nil, protocol, config.ContentType))
			run.Add(groups[len(groups)-1], config, mix)
		}
	}
	run.Await()
	return groups
}

func TestReadingProxyKeepsThePromisesThroughEachFault(t *testing.T) {
	throughEachFault(t, everyCaller)
}

func TestReadingProxyInRandomFaults(t *testing.T) {
	c := shared(t)
	c.Servers[0].RestartWith(t, cluster.GoAway)
	x, run, mix := c.XDS(t), traffic.Start(t, c), traffic.Mixed
	mix.UpdateEvery, mix.CountEvery = time.Second, 500*time.Millisecond
	groups := everyCaller(t, c, x, run, mix)
	run.Add(groups[0], readingOn(t, c, nil, "--apiserver-affinity=none").Config(), traffic.Mix{FreshEvery: 8 * time.Second, NoInformer: true})
	throughRandomFaults(t, c, x, run, groups)
}

func TestReadingProxyNeverGoesBackInTime(t *testing.T) {
	c := shared(t)
	run := traffic.Start(t, c)
	groups := everyCaller(t, c, c.XDS(t), run, traffic.Cached)
	// This proxy has no CA and no control plane, so it does not learn that the second server lags.
	run.Add("passed through", c.Config(cluster.Proxy(t, "--xds-server", cluster.Address(cluster.IP(9)),
		"--apiserver-endpoints", strings.Join(c.URLs(), ","), "--id", c.IDFor(0, false, c.Servers...)).Address), traffic.Cached)
	heal := cluster.LoseEtcd.Inject(t, c.Servers[1])
	cluster.Sleep(t, time.Second)
	run.Await()
	c.Servers[0].Kill()
	run.Await()
	heal()
	h := run.Finish()
	h.Keeps(t, groups...)
	if h.Judge("passed through").Backwards == 0 {
		t.Error("a client that was passed through never went backwards, so the scenario proves nothing")
	}
}

func TestReadingProxyCutsNothingInAStallOfEtcd(t *testing.T) {
	c := shared(t)
	run := traffic.Start(t, c)
	groups := everyCaller(t, c, c.XDS(t), run, traffic.Mix{ReadEvery: time.Second, WriteEvery: time.Second})
	from := time.Now()
	c.StallEtcd(t, time.Second, 6*time.Second)
	run.Await()
	h := run.Finish()
	for _, group := range groups {
		if s := h.Between(group, from, h.End); s.CutShort+s.CutWatches+s.Relists+s.Twice > 0 || s.Writes == s.FailedWrites {
			t.Errorf("%s: %+v", group, s)
		}
	}
}

func TestReadingProxyReportsAnUnknownOutcomeThatIsNotRetried(t *testing.T) {
	c := shared(t)
	expectUnknownOutcomeInAHang(t, c, readingOn(t, c, nil).Config())
}

func TestReadingProxyFinishesAListWhoseServerDies(t *testing.T) {
	c := shared(t)
	ctx, namespace, config := t.Context(), c.Namespace(t), readingOn(t, c, nil).Config()
	configMaps := clientFor(config).CoreV1().ConfigMaps(namespace)
	for i := range 20 {
		name := fmt.Sprint("big-", i)
		must(configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"x": strings.Repeat(name, 900_000/len(name))}}, metav1.CreateOptions{}))(t)
	}
	list := func(config *rest.Config) *rest.Request {
		return clientFor(config).CoreV1().RESTClient().Get().Namespace(namespace).Resource("configmaps").SetHeader("Accept", contentTypes[0])
	}
	// client-go asks for gzip unless it is told not to.
	want := must(list(config).DoRaw(ctx))(t)
	config.DisableCompression = true
	body := must(list(config).Stream(ctx))(t)
	defer body.Close()
	// Flow control holds the rest of the body on the server.
	c.Servers[0].Kill()
	if got := must(io.ReadAll(body))(t); len(got) < 17_000_000 || !strings.HasSuffix(string(got), string(want[1000:])) {
		t.Errorf("got %d bytes that differ from the %d expected", len(got), len(want))
	}
	cluster.Must(t, configMaps.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
}

// All of it happens while the proxy's preferred server is dead.
func TestReadingProxyCarriesStreamingCalls(t *testing.T) {
	c := shared(t)
	k, tester := webPod(t, c), newHolder(t, c, "tester")
	proxy := readingOn(t, c, nil, "--identity", tester.kubeconfig)
	c.Servers[0].Kill()
	for name, way := range map[string]struct {
		config     *rest.Config
		kubeconfig string
	}{"token": {proxy.Config(), c.Kubeconfig(t)}, "certificate": {tester.sign(proxy.Config()), tester.kubeconfig}} {
		t.Run(name, func(t *testing.T) {
			execs := k.Execs.Load()
			for _, protocol := range protocols {
				contains(t, execute(t, way.config, k, protocol, "exec"), "ran date\nhello")
				contains(t, execute(t, way.config, k, protocol, "attach"), "hello")
				contains(t, forward(t, way.config, k, protocol), "from the pod")
			}
			if n := k.Execs.Load() - execs; n != 2 {
				t.Errorf("the command ran %d times, want once for each protocol", n)
			}
			logs := must(clientFor(way.config).CoreV1().Pods(k.Namespace).GetLogs("p", &corev1.PodLogOptions{Follow: true}).Stream(t.Context()))(t)
			defer logs.Close()
			lines := bufio.NewReader(logs)
			contains(t, must(lines.ReadString('\n'))(t)+must(lines.ReadString('\n'))(t), "line 1\nline 2\n")

			env := "KUBECONFIG=" + proxy.Kubeconfig(t, way.kubeconfig)
			// The pod echoes the archive that it is sent.
			copied := cluster.File(t, "notes", []byte(strings.Repeat("x", 5<<20)+"the end of the file"))
			if out := cluster.Command(t, env, kubectl(t), "-n", k.Namespace, "cp", copied, "p:/tmp").OK(t); !strings.Contains(out, "the end of the file") {
				t.Errorf("kubectl cp got %d bytes back, without the file's end", len(out))
			}
			contains(t, cluster.Command(t, env, cluster.Program(t, programs.Python), "testdata/client.py", k.Namespace).OK(t), "python saw ADDED")
		})
	}

	// On the same port, another name still reaches an apiserver itself.
	awaitServedBy(t, c, proxy.Sidecar, c.Servers[1])
	open, err := must(rest.HTTPClientFor(proxy.Config()))(t).Get(proxy.Config().Host + "/api/v1/namespaces?watch=1")
	cluster.Must(t, err)
	defer open.Body.Close()
	if code := proxy.Stop(t); code != 0 || open.StatusCode != http.StatusOK {
		t.Errorf("with a watch open (%s), SIGTERM gave exit code %d", open.Status, code)
	}
}

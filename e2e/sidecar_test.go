package e2e

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
)

var sidecars = map[string]func(cluster.T, ...string) *cluster.Sidecar{"envoy": cluster.Envoy, "proxy": cluster.Proxy}

// awaitServedBy waits until a new connection through the sidecar reaches a server.
func awaitServedBy(t *testing.T, c *cluster.Cluster, sidecar *cluster.Sidecar, s *cluster.APIServer) {
	t.Helper()
	sidecar.Await(t, "leads to "+s.Name, func() error {
		config := c.Config(sidecar.Address)
		config.Timeout = 3 * time.Second
		client := must(rest.HTTPClientFor(config))(t)
		req := must(http.NewRequestWithContext(t.Context(), http.MethodGet, config.Host+"/version", nil))(t)
		req.Close = true
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		return cluster.Expect(cluster.AnsweredBy(resp) == s.Name, "it leads to %s", cluster.AnsweredBy(resp))
	})
}

func kubeconfigVia(t *testing.T, c *cluster.Cluster, sidecar *cluster.Sidecar) string {
	t.Helper()
	return cluster.File(t, "sidecar.conf", []byte(cluster.APILB(t, "kubeconfig", "--kubeconfig", c.Kubeconfig(t), "--sidecar", sidecar.Address).OK(t)))
}

// Without a rescue, client-go would notice only after 45 s, and the reads would fail at 10 s.
func TestSidecarsRescueOpenConnections(t *testing.T) {
	for _, test := range []struct {
		fault  cluster.Fault
		withCA bool
	}{{cluster.Hang, false}, {cluster.LoseEtcd, true}} {
		t.Run(test.fault.Name, func(t *testing.T) {
			c := shared(t)
			x, run := c.XDS(t), traffic.Start(t, c)
			flags := []string{"--xds-server", x.Address, "--id", c.IDFor(0, true, c.Servers[0])}
			if test.withCA {
				flags = append(flags, "--certificate-authority", c.CAFile)
			}
			for name, start := range sidecars {
				sidecar := start(t, flags...)
				awaitServedBy(t, c, sidecar, c.Servers[0])
				run.Add(name, c.Config(sidecar.Address), traffic.Mix{ReadEvery: 200 * time.Millisecond})
			}
			run.Await()
			heal := test.fault.Inject(t, c.Servers[0])
			cluster.Sleep(t, time.Second)
			run.Await()
			heal()
			run.Finish().Allowing(traffic.UnhedgedWait).Keeps(t, "envoy", "proxy")
		})
	}
}

func TestSidecarsFollowThePolicyAndStartWithoutAControlPlane(t *testing.T) {
	c := shared(t)
	x := c.XDS(t)
	hostile := "a\"b\nadmin: {address: x} # <b>"
	for name, start := range sidecars {
		t.Run(name, func(t *testing.T) {
			writePolicy(t, c, x, "version: 1")
			sidecar := start(t, "--xds-server", cluster.Address(cluster.IP(9)), "--xds-server", x.Address, "--id", hostile+name)
			for i, s := range c.Servers[:2] {
				writePolicy(t, c, x, fmt.Sprintf("version: 1\nservers: {%q: {drain: true}, %q: {drain: true}}", c.Servers[2].Advertised, c.Servers[1-i].Advertised))
				awaitServedBy(t, c, sidecar, s)
			}
			run := traffic.Start(t, c)
			run.Add(name, c.Config(sidecar.Address), traffic.WatchOnly)
			x.AwaitStatus(t, "has its ID as text, its ACK and its load", func(s *status) bool {
				return len(s.GetClients()) == 1 && s.GetClients()[0].GetId() == hostile+name && s.GetStaleClientCount() == 0 && server(s, c.Servers[1]).GetOpenStreams() == 1
			})

			awaitServedBy(t, c, start(t, "--xds-server", cluster.Address(cluster.IP(9)), "--apiserver-endpoints", cluster.IP(9)+":6443,"+c.Servers[2].Address), c.Servers[2])
			if name == "proxy" {
				sidecar.Stop(t)
				x.Kill()
				defer x.Start(t)
				sidecar.Start(t)
				awaitServedBy(t, c, sidecar, c.Servers[1])
			}
		})
	}
}

func TestEnvoyNACKIsLoggedCountedAndShown(t *testing.T) {
	c := shared(t)
	// Envoy takes only IP addresses from EDS.
	x := c.LaunchXDS(t, cluster.IP(1), c.Namespace(t), "--address-map", c.Servers[2].Advertised+"=localhost:1")
	x.AwaitStatus(t, "is ready", func(s *status) bool { return s.GetVersion() != "" })
	cluster.Envoy(t, "--xds-server", x.Address, "--id", "picky")
	x.AwaitLog(t, "A client rejected an update")
	contains(t, cluster.APILB(t, "status", "--xds-server", x.Address).OK(t), "picky", "rejected: ", "localhost")
	if metrics := must(fetch(http.DefaultClient, "http://"+x.Address+"/metrics"))(t); !regexp.MustCompile(`\napilb_xds_nacks_total [1-9]`).MatchString(metrics) {
		t.Error("the NACK was not counted")
	}
}

func TestControllerManagerAndSchedulerKeepLeading(t *testing.T) {
	c := shared(t)
	x, admin, ctx := c.XDS(t), c.Servers[2].Admin, t.Context()
	namespace := c.Namespace(t)
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: namespace, Labels: map[string]string{"test": namespace}}}
	node.Status.Capacity = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("100")}
	must(admin.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{}))(t)
	var processes []*cluster.Process
	var used []*cluster.Sidecar
	for program, start := range map[programs.Name]func(cluster.T, ...string) *cluster.Sidecar{programs.ControllerManager: cluster.Envoy, programs.Scheduler: cluster.Proxy} {
		sidecar := start(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, c.Servers[0], c.Servers[1]), "--certificate-authority", c.CAFile)
		awaitServedBy(t, c, sidecar, c.Servers[0])
		args := []string{cluster.Program(t, program), "--kubeconfig", kubeconfigVia(t, c, sidecar), "--secure-port=0", "--leader-elect-resource-namespace", namespace}
		if program == programs.ControllerManager {
			args = append(args, "--controllers=replicationcontroller")
		}
		processes, used = append(processes, cluster.Spawn(t, string(program), args...)), append(used, sidecar)
	}
	// One makes a pod and the other binds it. Either would exit if it lost its lease.
	reconciles := func(name string) {
		t.Helper()
		template := &corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": name}}, Spec: corev1.PodSpec{
			Containers: []corev1.Container{{Name: "main", Image: "none"}}, NodeSelector: node.Labels, Tolerations: []corev1.Toleration{{Operator: "Exists"}},
		}}
		must(admin.CoreV1().ReplicationControllers(namespace).Create(ctx,
			&corev1.ReplicationController{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.ReplicationControllerSpec{Template: template}}, metav1.CreateOptions{}))(t)
		for _, p := range processes {
			p.Await(t, "reconciles "+name, func() error {
				pods := must(admin.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: "app=" + name, FieldSelector: "spec.nodeName=" + node.Name}))(t)
				return cluster.Expect(len(pods.Items) == 1, "no pod is bound")
			})
			awaitRenewal(t, c, namespace, p.Name)
		}
	}
	reconciles("calm")
	c.Servers[0].Kill()
	reconciles("killed")
	for _, sidecar := range used {
		awaitServedBy(t, c, sidecar, c.Servers[1])
	}
	heal := cluster.BlackHole.Inject(t, c.Servers[1])
	reconciles("black-holed")
	heal()
	for _, p := range processes {
		if !p.Running() || strings.Contains(p.Log(), "failed to renew lease") {
			t.Errorf("%s lost its leadership:\n%s", p.Name, p.Log())
		}
	}
}

func TestKubectlAndPython(t *testing.T) {
	c := shared(t)
	x, k := c.XDS(t), webPod(t, c)
	listed := c.Kubeconfig(t)
	cluster.APILB(t, "kubeconfig", "--kubeconfig", listed, cluster.AddressMap()).OK(t)
	ways := map[string][]string{"run": {"KUBECONFIG=" + listed, cluster.Program(t, programs.APILB), "run", "--"}}
	for name, start := range sidecars {
		ways[name] = []string{"KUBECONFIG=" + kubeconfigVia(t, c, start(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, c.Servers[0])))}
	}
	// All that follows happens while the kubeconfig's own server is dead.
	c.Servers[0].Kill()
	for name, prefix := range ways {
		t.Run(name, func(t *testing.T) {
			command := func(args ...string) []string {
				return slices.Concat(prefix, []string{kubectl(t), "-n", k.Namespace}, args)
			}
			contains(t, cluster.Command(t, command("get", "pods")...).OK(t), "Running")
			watching := cluster.Spawn(t, "watch", append([]string{"env"}, command("get", "configmaps", "-w", "--cache-dir", cluster.Dir(t))...)...)
			manifest := cluster.File(t, "cm.yaml", []byte("{apiVersion: v1, kind: ConfigMap, metadata: {name: by-"+name+"}}"))
			contains(t, cluster.Command(t, command("apply", "-f", manifest)...).OK(t), "created")
			watching.AwaitLog(t, "by-"+name)
			watching.Stop(t)
			for _, websockets := range []string{"true", "false"} {
				exec := append([]string{"KUBECTL_REMOTE_COMMAND_WEBSOCKETS=" + websockets}, command("exec", "p", "--", "date")...)
				contains(t, cluster.Command(t, exec...).OK(t), "ran date")
			}
			forwarding := cluster.Spawn(t, "forward", append([]string{"env"}, command("port-forward", "p", ":80", "--address", "127.0.0.1", "--cache-dir", cluster.Dir(t))...)...)
			forwarding.AwaitLog(t, "-> 80")
			contains(t, must(fetch(http.DefaultClient, "http://"+regexp.MustCompile(`from (\S+) -> 80`).FindStringSubmatch(forwarding.Log())[1]))(t), "from the pod")
			forwarding.Stop(t)
			contains(t, cluster.Command(t, append(slices.Clone(prefix), cluster.Program(t, programs.Python), "testdata/client.py", k.Namespace)...).OK(t), "python saw ADDED")
		})
	}
}

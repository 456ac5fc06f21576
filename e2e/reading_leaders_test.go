package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

// leaders is the real controller manager and scheduler behind a reading proxy,
// with their own certificates and roles, and a Deployment for them to work on.
type leaders struct {
	proxy     *cluster.Reading
	processes []*cluster.Process
	namespace string
	replicas  int
}

func startLeaders(t *testing.T, c *cluster.Cluster, x *cluster.XDS) *leaders {
	t.Helper()
	admin, ctx := c.Servers[2].Admin, t.Context()
	manager, scheduler := newHolder(t, c, "system:kube-controller-manager"), newHolder(t, c, "system:kube-scheduler")
	l := &leaders{namespace: c.Namespace(t), proxy: readingOn(t, c, x, "--identity", manager.kubeconfig, "--identity", scheduler.kubeconfig)}
	labels := map[string]string{"test": l.namespace}
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: l.namespace, Labels: labels}}
	node.Status.Capacity = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("100")}
	must(admin.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{}))(t)
	must(admin.AppsV1().Deployments(l.namespace).Create(ctx, &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Name: "web"}, Spec: appsv1.DeploymentSpec{
		Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{
			Containers: []corev1.Container{{Name: "main", Image: "none"}}, NodeSelector: labels, Tolerations: []corev1.Toleration{{Operator: "Exists"}},
		}},
	}}, metav1.CreateOptions{}))(t)
	start := func(program programs.Name, h holder, flags ...string) {
		// An earlier test's would have to run out first.
		_ = admin.CoordinationV1().Leases(metav1.NamespaceSystem).Delete(ctx, string(program), metav1.DeleteOptions{})
		l.processes = append(l.processes, cluster.Spawn(t, string(program),
			append([]string{cluster.Program(t, program), "--kubeconfig", l.proxy.Kubeconfig(t, h.kubeconfig), "--secure-port=0", "--vmodule=reflector=3"}, flags...)...))
	}
	// As with kubeadm, each controller has a token of its own.
	start(programs.ControllerManager, manager, "--controllers=deployment,replicaset", "--use-service-account-credentials")
	start(programs.Scheduler, scheduler)
	l.scale(t, admin)
	return l
}

// scale waits for one to make a pod, the other to bind it, and both to renew their leases. Either would exit if it lost its own.
func (l *leaders) scale(t *testing.T, admin kubernetes.Interface) {
	t.Helper()
	ctx, since := t.Context(), time.Now()
	l.replicas++
	must(admin.AppsV1().Deployments(l.namespace).Patch(ctx, "web", types.MergePatchType, fmt.Appendf(nil, `{"spec":{"replicas":%d}}`, l.replicas), metav1.PatchOptions{}))(t)
	for _, p := range l.processes {
		p.Await(t, "scales the Deployment and renews its lease", func() error {
			pods := must(admin.CoreV1().Pods(l.namespace).List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + l.namespace}))(t)
			lease, err := admin.CoordinationV1().Leases(metav1.NamespaceSystem).Get(ctx, p.Name, metav1.GetOptions{})
			return cluster.Expect(len(pods.Items) == l.replicas && err == nil && lease.Spec.RenewTime.After(since),
				"%d pods of %d are bound, and the lease is %+v (%v)", len(pods.Items), l.replicas, lease, err)
		})
	}
}

// lists counts how often each has started an informer's list.
func (l *leaders) lists() (counts []int) {
	for _, p := range l.processes {
		counts = append(counts, strings.Count(p.Log(), "Listing and watching"))
	}
	return counts
}

func TestLeadersKubectlAndPythonRideOutEachServersFault(t *testing.T) {
	// Kills come apart, since a proxy is slow to return to a server that has failed before.
	for name, faults := range map[string][]cluster.Fault{"silence": {cluster.Hang, cluster.BlackHole}, "death": {cluster.Kill}} {
		t.Run(name, func(t *testing.T) {
			c := shared(t)
			x := c.XDS(t)
			l := startLeaders(t, c, x)
			env := "KUBECONFIG=" + l.proxy.Kubeconfig(t, c.Kubeconfig(t))
			python := cluster.Spawn(t, "python", "env", env, cluster.Program(t, programs.Python), "testdata/reads.py")
			python.AwaitLog(t, "python read")
			before := l.lists()
			// gather drains the other servers, so that each fault hits all the work.
			gather := func(s *cluster.APIServer) {
				others := slices.DeleteFunc(slices.Clone(c.Servers), func(other *cluster.APIServer) bool { return other == s })
				writePolicy(t, c, x, fmt.Sprintf("version: 1\nservers: {%q: {drain: true}, %q: {drain: true}}", others[0].Advertised, others[1].Advertised))
				x.AwaitStatus(t, "sees all the watches on "+s.Name, func(now *status) bool {
					return server(now, s).GetOpenStreams() > 0 && server(now, others[0]).GetOpenStreams()+server(now, others[1]).GetOpenStreams() == 0
				})
			}
			for _, fault := range faults {
				for i, s := range c.Servers {
					if name == "death" && i == len(c.Servers)-1 {
						// No server can resume a watch from before its own start, so quiet ones must have been to one that has restarted.
						gather(c.Servers[0])
					}
					gather(s)
					heal := fault.Inject(t, s)
					reads := strings.Count(python.Log(), "python read")
					contains(t, cluster.Command(t, env, kubectl(t), "-n", l.namespace, "get", "deployments", "--request-timeout=10s").OK(t), "web")
					l.scale(t, c.Servers[(i+1)%len(c.Servers)].Admin)
					python.Await(t, "reads on", func() error {
						return cluster.Expect(strings.Count(python.Log(), "python read") > reads+1, "it does not")
					})
					heal()
				}
			}
			l.scale(t, c.Servers[0].Admin)
			if after := l.lists(); slices.Contains(before, 0) || !slices.Equal(before, after) {
				t.Errorf("they had listed %v times before the faults, and %v after", before, after)
			}
			if !python.Running() {
				t.Errorf("a read failed:\n%s", python.Log())
			}
		})
	}
}

func TestLeadersNeverReachAnOlderServer(t *testing.T) {
	c := shared(t)
	old := c.Servers[0]
	own := must(old.Admin.Discovery().ServerVersion())(t)
	flags, events := audited(t)
	old.Args = append(old.Args, flags...)
	t.Cleanup(func() { old.Args = old.Args[:len(old.Args)-len(flags)] })
	old.RestartAs(t, cluster.Program(t, programs.PreviousAPIServer))
	if must(old.Admin.Discovery().ServerVersion())(t).Minor == own.Minor {
		t.Skipf("no supported apiserver is older than %s", own)
	}
	// All of these prefer the old server.
	x := c.XDS(t)
	l := startLeaders(t, c, x)
	options, guarded, other := optionsOn(c, x, c.Servers...), c.Config(old.Address), l.proxy.Config()
	options.MinServerVersion, guarded.UserAgent, other.UserAgent = own.GitVersion, "kube-embedder", "other"
	embedder := cluster.Balance(t, guarded, options)
	use := func(lb *clientlb.Balancer) {
		must(clientFor(lb.Config()).CoreV1().Namespaces().List(t.Context(), metav1.ListOptions{}))(t)
		must(clientFor(other).CoreV1().Namespaces().List(t.Context(), metav1.ListOptions{}))(t)
	}
	use(embedder)
	// They leave a sick server for the one other that is new enough.
	heal := cluster.Hang.Inject(t, c.Servers[1])
	l.scale(t, c.Servers[2].Admin)
	use(embedder)
	heal()

	asked := map[string]bool{}
	for _, e := range events() {
		program, _, _ := strings.Cut(e.UserAgent, "/")
		path, _, _ := strings.Cut(e.RequestURI, "?")
		asked[program] = true
		if strings.HasPrefix(program, "kube-") && program != "kube-apiserver" && path != "/version" && path != "/readyz" {
			t.Errorf("%s sent the old server %s", program, e.RequestURI)
		}
	}
	if !asked["other"] || !asked["kube-scheduler"] || !asked["kube-controller-manager"] || !asked["kube-embedder"] {
		t.Errorf("only %v came to the old server at all, so the scenario proves nothing", asked)
	}
}

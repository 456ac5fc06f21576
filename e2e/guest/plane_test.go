package guest

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/cli/node"
)

// plane is a control plane outside the guest, on the certificates, kubeconfigs and manifests of kubeadm's init phases.
// Each of its nodes is a folder, to which kubeadm is confined by --rootfs.
type plane struct {
	owner    *testing.T
	endpoint string
	// etcd is its URL, which the guest can reach too.
	etcd string
	// all are the nodes that were ever started, and nodes those that should be running.
	all, nodes []*planeNode
}

type planeNode struct {
	*cluster.APIServer
	root string
	xds  *cluster.Process
}

// planeIPs is how many nodes a test may start.
const planeIPs = 7

// planeIP is the address of the nth node.
func planeIP(n int) string { return fmt.Sprintf("192.0.2.%d", 11+n) }

const kubeadmConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: %s}
nodeRegistration: {name: %s, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: %s
controlPlaneEndpoint: %s
encryptionAlgorithm: ECDSA-P256
etcd: {external: {endpoints: [%q]}}
`

// auditPolicy records what kubelets and the pods of TestPods ask for.
const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
rules: [{level: Metadata, userGroups: ["system:nodes", "system:serviceaccounts:pods"]}]
`

// startPlane runs three apiservers. The caller makes the endpoint lead to them, and then calls finish.
func startPlane(t *testing.T, endpoint string) *plane {
	// As in kubeadm's manifest for etcd.
	t.Setenv("ETCD_WATCH_PROGRESS_NOTIFY_INTERVAL", "5s")
	p := &plane{owner: t, endpoint: endpoint, etcd: "http://" + cluster.NewLink(t, hostIP+":2379", cluster.StartEtcd(t, 1, nil).Members[0].Address).Address}
	for i := range planeIPs {
		host(t, "ip", "address", "add", planeIP(i)+"/24", "dev", "tap0")
	}
	for range 3 {
		p.nodes = append(p.nodes, p.add(t, newest()))
	}
	return p
}

// add starts an apiserver at a new address.
func (p *plane) add(t *testing.T, k kubernetesDir) *planeNode {
	owner, ip, name := cluster.OwnedBy(p.owner, t), planeIP(len(p.all)), fmt.Sprint("cp", len(p.all)+1)
	n := &planeNode{root: cluster.Dir(owner), APIServer: &cluster.APIServer{IP: ip, Address: ip + ":6443", Advertised: ip + ":6443"}}
	cluster.Must(t, os.MkdirAll(n.path("pki"), 0o700))
	cluster.Must(t, os.WriteFile(n.root+"/kubeadm.yaml", fmt.Appendf(nil, kubeadmConfig, ip, name, k.version(t), p.endpoint, p.etcd), 0o600))
	if len(p.all) > 0 {
		for _, shared := range []string{"ca.crt", "ca.key", "sa.pub", "sa.key", "front-proxy-ca.crt", "front-proxy-ca.key"} {
			host(t, "cp", p.all[0].path("pki/"+shared), n.path("pki"))
		}
	}
	for _, phase := range []string{"certs", "kubeconfig", "control-plane"} {
		n.phase(t, k, phase, "all")
	}
	n.Process = n.spawn(owner, k, "kube-apiserver", "--bind-address="+ip,
		"--audit-policy-file="+cluster.File(owner, "audit.yaml", []byte(auditPolicy)), "--audit-log-path="+n.root+"/audit.log")
	n.Name = name
	config := cluster.Value(clientcmd.BuildConfigFromFlags("https://"+n.Address, n.path("super-admin.conf")))(t)
	config.Timeout, config.NextProtos = 20*time.Second, []string{"http/1.1"}
	n.Admin = kubernetes.NewForConfigOrDie(config)
	n.AwaitReady(t)
	p.all = append(p.all, n)
	return n
}

// kill takes the whole node.
func (n *planeNode) kill() {
	n.Kill()
	n.xds.Kill()
}

func (n *planeNode) path(name string) string { return filepath.Join(n.root, "etc/kubernetes", name) }

func (n *planeNode) phase(t *testing.T, k kubernetesDir, args ...string) string {
	t.Helper()
	return host(t, slices.Concat([]string{k.program("kubeadm"), "--rootfs", n.root, "init", "phase"}, args, []string{"--config", "/kubeadm.yaml"})...)
}

// inRoot leads the paths in some flags to the node's folder.
func (n *planeNode) inRoot(args []string) (moved []string) {
	for _, arg := range args {
		moved = append(moved, strings.Replace(arg, "=/", "="+n.root+"/", 1))
	}
	return moved
}

// spawn runs the command of a static pod that kubeadm wrote. Later flags win.
func (n *planeNode) spawn(t cluster.T, k kubernetesDir, name string, extra ...string) *cluster.Process {
	var pod corev1.Pod
	text, err := os.ReadFile(n.path("manifests/" + name + ".yaml"))
	cluster.Must(t, err)
	cluster.Must(t, yaml.Unmarshal(text, &pod))
	return cluster.Spawn(t, name, slices.Concat([]string{k.program(name)}, n.inRoot(pod.Spec.Containers[0].Command[1:]), extra)...)
}

// finish runs the phases that need the endpoint, and tells the guest how to join.
func (p *plane) finish(t *testing.T, m *machine) {
	first := p.nodes[0]
	first.phase(t, newest(), "upload-config", "all")
	first.phase(t, newest(), "bootstrap-token")
	first.phase(t, newest(), "addon", "kube-proxy")
	// There is only one of each, so they go through the endpoint, and outlive the first node.
	for _, name := range []string{"kube-controller-manager", "kube-scheduler"} {
		first.spawn(p.owner, newest(), name, "--master=https://"+p.endpoint, "--leader-elect=false", "--secure-port=0")
	}
	join := host(t, newest().program("kubeadm"), "--rootfs", first.root, "token", "create", "--print-join-command", "--kubeconfig", "/etc/kubernetes/admin.conf")
	words := regexp.MustCompile(`kubeadm join (\S+) --token (\S+) --discovery-token-ca-cert-hash (\S+)`).FindStringSubmatch(join)
	if words == nil || words[1] != p.endpoint {
		t.Fatalf("want a command that joins %s, got %s", p.endpoint, join)
	}
	m.variables["TOKEN"], m.variables["HASH"], m.variables["APISERVERS"] = words[2], words[3], strings.Join(p.addresses(":6443"), " ")
}

func (p *plane) addresses(port string) (all []string) {
	for _, n := range p.nodes {
		all = append(all, n.IP+port)
	}
	return all
}

// startLoopbackPlane runs a cluster with no load balancer, for the guest to join.
func startLoopbackPlane(t *testing.T, m *machine) *plane {
	p := startPlane(t, node.Endpoint)
	p.startProxy(t)
	p.finish(t, m)
	p.startAllXDS(t)
	return p
}

// startProxy runs one, which stands for those that the control-plane nodes would each have.
func (p *plane) startProxy(t *testing.T) {
	var seeds []string
	for i := range planeIPs {
		seeds = append(seeds, planeIP(i)+":6443")
	}
	cluster.Spawn(t, "proxy", programs.Path(programs.APILB), "proxy", "--listen="+node.Endpoint,
		"--apiserver-endpoints="+strings.Join(seeds, ","), "--certificate-authority="+p.nodes[0].path("pki/ca.crt")).AwaitLog(t, "Serving")
}

// live returns the last node that runs.
func (p *plane) live() *planeNode {
	for _, n := range slices.Backward(p.nodes) {
		if n.Running() {
			return n
		}
	}
	return nil
}

func (p *plane) tryKubectl(t *testing.T, args ...string) cluster.Result {
	t.Helper()
	n := p.live()
	return cluster.Command(t, append([]string{newest().program("kubectl"), "--kubeconfig", n.path("admin.conf"), "--server", "https://" + n.Address}, args...)...)
}

func (p *plane) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	return p.tryKubectl(t, args...).OK(t)
}

// awaitReady waits until an object exists and is Ready.
func (p *plane) awaitReady(t *testing.T, object ...string) {
	t.Helper()
	eventually(t, fmt.Sprint(object, " is ready"), func() error {
		r := p.tryKubectl(t, append([]string{"wait", "--for=condition=Ready", "--timeout=20s"}, object...)...)
		return cluster.Expect(r.Code == 0, "%s", r.Stderr)
	})
}

// runPod has the guest run a new pod, and reaches it with logs and exec.
func (p *plane) runPod(t *testing.T, name string) {
	t.Helper()
	p.kubectl(t, "run", name, "--image=registry.k8s.io/pause:3.10.1", "--", "busybox", "sh", "-c", "echo started "+name+"; exec busybox sleep 3600")
	p.awaitReady(t, "pod/"+name)
	cluster.Contains(t, p.kubectl(t, "exec", name, "--", "busybox", "hostname"), name)
	cluster.Contains(t, p.kubectl(t, "logs", name), "started "+name)
	p.kubectl(t, "delete", "pod", name, "--grace-period=1", "--wait=false")
}

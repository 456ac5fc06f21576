package guest

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
)

const (
	podNamespace = "pods"
	podImage     = "registry.example/apilb:test"
	// podNetwork starts each pod's address. What the node's proxy passes on comes from guestIP.
	podNetwork = "10.244.0."
)

const podSetting = `apiVersion: v1
kind: Namespace
metadata: {name: pods, labels: {pod-security.kubernetes.io/enforce: restricted}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: stamp, namespace: pods}
data: {number: "-1"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: view, namespace: pods}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects: [{kind: ServiceAccount, name: default, namespace: pods}]
`

// workload returns a Deployment or a Job that runs the witness.
func workload(kind, name string, args ...string) string {
	version, spec, restart := "apps/v1", "selector: {matchLabels: {app: "+name+"}}", "Always"
	if kind == "Job" {
		version, spec, restart = "batch/v1", "backoffLimit: 0", "Never"
	}
	return fmt.Sprintf(`apiVersion: %s
kind: %s
metadata: {name: %s, namespace: pods}
spec:
  %s
  template:
    metadata: {labels: {app: %[3]s}}
    spec:
      restartPolicy: %[5]s
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
      - name: witness
        image: %s
        command: [witness, %s]
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
`, version, kind, name, spec, restart, podImage, strings.Join(args, ", "))
}

func (p *plane) apply(t *testing.T, manifest string) {
	t.Helper()
	p.kubectl(t, "apply", "--warnings-as-errors", "-f", cluster.File(t, "manifest.yaml", []byte(manifest)))
}

func (p *plane) inject(t *testing.T, manifest string) string {
	t.Helper()
	return cluster.APILB(t, "inject", "--image", podImage, "--xds-ca-file", p.nodes[0].path("pki/ca.crt"),
		"--xds-server", strings.Join(p.addresses(":18000"), ","), cluster.File(t, "manifest.yaml", []byte(manifest))).OK(t)
}

// strike has one apiserver suffer a fault, and judges both pods.
func strike(t *testing.T, p *plane, fault cluster.Fault, victim *planeNode, injected, plain *witness) {
	plain.stamps.avoid(p, victim)
	start := time.Now()
	heal := fault.Inject(t, victim.APIServer)
	ctx, cancel := context.WithTimeout(t.Context(), faultLasts/2)
	defer cancel()
	if _, err := victim.Admin.CoreV1().ConfigMaps(podNamespace).Get(ctx, "stamp", metav1.GetOptions{}); err == nil {
		t.Error("the fault did nothing to a plain client of that server")
	} else {
		t.Logf("a plain client of %s: %v", victim.Name, err)
	}
	cluster.Sleep(t, time.Until(start.Add(faultLasts)))
	// Before the fault ends, since an apiserver that starts takes the processors from the guest.
	withSidecar, without := injected.since(start), plain.since(start)
	heal()
	t.Logf("injected: %s", withSidecar)
	t.Logf("not injected: %s", without)
	if withSidecar.reads == 0 || len(withSidecar.failures) > 0 {
		t.Error("the injected pod must fail no read")
	}
	if without.stale > 2*time.Second {
		t.Error("the other pod must never be more than 2 s stale")
	}
}

func (m *machine) wantNoRule(t *testing.T) {
	t.Helper()
	const look = "nft list tables; ip -brief address show lo; ss -Hltn; systemctl list-units --no-legend --state=active 'apilb-pods*'"
	if left := m.run(t, look); strings.Contains(left, "apilb") || strings.Contains(left, "169.254.") {
		t.Errorf("left behind:\n%s", left)
	}
}

// Both ways into a pod, under a real kubelet and the real kube-proxy in iptables mode.
func TestPods(t *testing.T) {
	m := boot(t)
	p := startLoopbackPlane(t, m)
	// What a network plugin would do: lead the pods' answers back to the guest.
	host(t, "ip", "route", "add", podNetwork+"0/24", "via", guestIP)
	p.apply(t, podSetting)
	stamps := startStamper(t, p)
	injected, plain := listenToWitness(t, "injected", stamps), listenToWitness(t, "plain", stamps)

	step(t, "joins", func(t *testing.T) {
		m.awaitBoot(t)
		m.run(t, "pause_image; kube_proxy_image $NEW; use $NEW kubeadm kubelet; image "+podImage+" '[]' /opt/apilb/bin/apilb-proxy /opt/witness")
		m.run(t, "PATH=/opt/previous:$PATH\n"+guide(t, "Every other node"))
		m.awaitMoved(t)
		p.awaitReady(t, "node/"+nodeName)
		m.await(t, "iptables-save | grep default/kubernetes")
	})
	step(t, "is upgraded from the previous release to the package", func(t *testing.T) {
		// That release's copy comes first on PATH, until this install removes it.
		p.upgrade(t, m, "/usr/bin/apilb node install")
		cluster.Contains(t, m.run(t, "command -v apilb; readlink /proc/$(systemctl show --property MainPID --value apilb-proxy)/exe; apilb node status || true"),
			"/usr/bin/apilb\n", "/usr/local/libexec/apilb/apilb-proxy", "[pass] programs")
		m.run(t, guide(t, "Pods"))
	})
	step(t, "pods start while every xds-server is down", func(t *testing.T) {
		for _, n := range p.nodes {
			n.xds.Kill()
		}
		p.apply(t, workload("Deployment", plain.name, plain.name, `"`+plain.address+`"`))
		p.apply(t, p.inject(t, workload("Deployment", injected.name, injected.name, `"`+injected.address+`"`)+"---\n"+workload("Job", "once")))
		plain.awaitStart(t)
		injected.awaitStart(t)
		for _, n := range p.nodes {
			n.xds.Start(t)
		}
	})
	t.Run("an injected Job completes", func(t *testing.T) {
		p.kubectl(t, "-n", podNamespace, "wait", "--for=condition=Complete", "--timeout=2m", "job/once")
	})
	t.Run("the host's network is led to the proxy too", func(t *testing.T) {
		m.await(t, "exec 3<>/dev/tcp/10.96.0.1/443; ss -Htn state established src 169.254.74.45:7445 dst "+guestIP+" | grep .")
	})
	t.Run("status", func(t *testing.T) {
		// The guest's network plugin enforces no policy.
		p.apply(t, "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed, namespace: pods}, spec: {podSelector: {}, policyTypes: [Egress]}}")
		m.copyIn(t, "/etc/kubernetes/admin.conf", cluster.Value(os.ReadFile(p.nodes[0].path("admin.conf")))(t))
		status := m.await(t, guide(t, "Checking a node"))
		t.Log(status)
		cluster.Contains(t, status, "[pass] pods: new connections to 10.96.0.1:443 go to the proxy", "[warn] network policies", "pods/closed")
	})
	for _, fault := range []cluster.Fault{cluster.Hang, cluster.BlackHole, cluster.Kill} {
		for _, target := range []struct {
			*witness
			source string
		}{{plain, guestIP}, {injected, podNetwork}} {
			t.Run(fmt.Sprintf("%s of the %s pod's server", fault.Name, target.name), func(t *testing.T) {
				plain.awaitWell(t)
				injected.awaitWell(t)
				strike(t, p, fault, target.locate(t, p, target.source), injected, plain)
			})
		}
	}
	t.Run("the proxy is killed and stays down", func(t *testing.T) {
		plain.awaitWell(t)
		plain.locate(t, p, guestIP)
		start := time.Now()
		m.run(t, "mv /usr/local/libexec/apilb/apilb-proxy /tmp/; systemctl kill --signal=KILL apilb-proxy")
		plain.locate(t, p, podNetwork)
		plain.awaitWell(t)
		e := plain.since(start)
		t.Logf("not injected: %s", e)
		if max(e.longestGap, e.stale) > 10*time.Second {
			t.Error("it must work again within 10 s")
		}
		m.run(t, "mv /tmp/apilb-proxy /usr/local/libexec/apilb/")
	})
	t.Run("a later install keeps the choice", func(t *testing.T) {
		cluster.Contains(t, m.run(t, "apilb node install"), "Pods' new connections go to the proxy")
	})
	t.Run("turning it off leaves no rule", func(t *testing.T) {
		// The pod stays on kube-proxy until its connection ends.
		victim := plain.locate(t, p, podNetwork)
		stamps.avoid(p, victim)
		cluster.Kill.Inject(t, victim.APIServer)()
		plain.locate(t, p, guestIP)
		m.run(t, guide(t, "Turning it off"))
		m.wantNoRule(t)
		plain.locate(t, p, podNetwork)
	})
	t.Run("nor does uninstall", func(t *testing.T) {
		m.run(t, guide(t, "Pods")+"nft list table inet apilb; apilb node uninstall --force")
		m.wantNoRule(t)
		plain.awaitWell(t)
	})
}

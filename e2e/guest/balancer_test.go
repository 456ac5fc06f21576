package guest

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/peers"
	"github.com/apilb/apilb/internal/cli/node"
)

const balancer = hostIP + ":8443"

// startHAProxy follows kubeadm's guide. It knows the addresses of the replacements beforehand, so nobody has to reload it.
func startHAProxy(t *testing.T, p *plane) *cluster.Link {
	c := &cluster.Cluster{CAFile: p.nodes[0].path("pki/ca.crt")}
	for i := range planeIPs {
		c.Servers = append(c.Servers, &cluster.APIServer{Process: &cluster.Process{Name: fmt.Sprint("cp", i+1)}, Address: planeIP(i) + ":6443"})
	}
	return cluster.NewLink(t, balancer, peers.HAProxyGuide(t, c))
}

// leaveBalancer runs apilb node set-endpoint on a node's folder, and returns what it said.
func (n *planeNode) leaveBalancer(t *testing.T) (said string, err error) {
	say := func(text string) { said += text + "\n" }
	next, err := node.Node{Root: n.root, Say: say, Dial: new(net.Dialer).DialContext, Patience: node.DefaultPatience}.
		SetEndpoint(t.Context(), node.EndpointOptions{Endpoint: node.Endpoint, Warn: say})
	t.Log(n.Name, said, next)
	return said, err
}

// A worker that joined through a load balancer, which the cluster then leaves.
func TestWorkerBehindHAProxy(t *testing.T) {
	m := boot(t)
	p := startPlane(t, balancer)
	haproxy := startHAProxy(t, p)
	p.finish(t, m)
	p.startAllXDS(t)
	step(t, "joins", func(t *testing.T) {
		m.awaitBoot(t)
		m.run(t, "pause_image; kube_proxy_image $NEW; use $NEW kubeadm kubelet")
		m.run(t, "kubeadm join "+balancer+" --token $TOKEN --discovery-token-ca-cert-hash $HASH")
		p.awaitReady(t, "node/"+nodeName)
		p.awaitReady(t, "-n", "kube-system", "pod", "-l", "k8s-app=kube-proxy")
	})
	t.Run("faults", func(t *testing.T) {
		p.runPod(t, "first")
		// These are the figures to compare with.
		if o := p.observe(t, m, func() { p.harass(t) }); o.renewals == 0 {
			t.Error("the audit logs show no renewal")
		}
	})
	t.Run("installs and uninstalls", func(t *testing.T) {
		before := cluster.Value(m.try("files"))(t)
		m.run(t, guide(t, "1. Install on every node"))
		m.awaitMoved(t)
		m.run(t, guide(t, "2. Uninstall from every node"))
		sameFiles(t, before, cluster.Value(m.try("files"))(t))
		p.awaitRenewal(t)
	})
	t.Run("goes back by itself", func(t *testing.T) {
		// This kubelet does not start with the proxy's kubeconfig.
		const folder = "/run/systemd/system/kubelet.service.d"
		m.run(t, "mkdir -p "+folder+"; printf '[Service]\\nExecStartPre=test ! -e /var/lib/kubelet/apilb.env\\n' >"+folder+"/test.conf")
		cluster.Contains(t, m.run(t, "! apilb node install --timeout 40s"), "the kubelet went back to /etc/kubernetes/kubelet.conf")
		p.awaitRenewal(t)
		m.run(t, "rm -r "+folder+"; apilb node uninstall")
	})
	t.Run("runs the image and the manifests", func(t *testing.T) { runManifests(t, m, p) })
	t.Run("leaves the balancer", func(t *testing.T) {
		p.startProxy(t)
		if _, err := p.nodes[0].leaveBalancer(t); err == nil || !strings.Contains(err.Error(), "run apilb node install on "+nodeName) {
			t.Fatalf("want a refusal that names the node without the proxy, got %v", err)
		}
		m.run(t, guide(t, "1. Install on every node"))
		cluster.Contains(t, m.run(t, "! "+guide(t, "3. Change the endpoint")), "each control-plane node first")
		p.kubectl(t, "create", "configmap", "plugin", "--from-literal=KUBERNETES_SERVICE_HOST="+hostIP)
		// The last node of the first round changes the cluster.
		for i, n := range slices.Concat(p.nodes, p.nodes) {
			said := cluster.Value(n.leaveBalancer(t))(t)
			cluster.Contains(t, said, "ConfigMap default/plugin names the old endpoint")
			if strings.Contains(said, "restart kube-proxy") != (i == len(p.nodes)-1) {
				t.Errorf("run %d said:\n%s", i+1, said)
			}
		}
		m.run(t, guide(t, "3. Change the endpoint"))
		p.kubectl(t, "-n", "kube-system", "rollout", "status", "daemonset/kube-proxy", "--timeout=5m")

		defer haproxy.Cut()()
		m.awaitMoved(t)
		cluster.Contains(t, p.kubectl(t, "-n", "kube-system", "get", "configmap", "kube-proxy", "kubeadm-config", "-o", "yaml"),
			"server: https://127.0.0.1:7445", "controlPlaneEndpoint: 127.0.0.1:7445")
		cluster.Contains(t, m.run(t, "grep server: /etc/kubernetes/kubelet.conf"), "https://127.0.0.1:7445")
		// This phase checks the signature of cluster-info, and asks the server named there for kubeadm's settings.
		m.run(t, "kubeadm join phase preflight 127.0.0.1:7445 --token $TOKEN --discovery-token-ca-cert-hash $HASH --ignore-preflight-errors all")
	})
}

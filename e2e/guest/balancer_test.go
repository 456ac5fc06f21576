package guest

import (
	"fmt"
	"os"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/peers"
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
		m.run(t, guide(t, "Removing it"))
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
		m.variables["BALANCER"] = balancer
		m.run(t, "use $NEW kubectl")
		m.run(t, guide(t, "1. Install on every node"))
		// The guest is lent each control-plane node's files in turn.
		for _, n := range p.nodes {
			for _, name := range []string{"pki/ca.key", "pki/apiserver.crt", "admin.conf"} {
				m.copyIn(t, "/etc/kubernetes/"+name, cluster.Value(os.ReadFile(n.path(name)))(t))
			}
			m.run(t, offline+guide(t, "2. Add the address to each apiserver's certificate"))
			for _, name := range []string{"pki/apiserver.key", "pki/apiserver.crt"} {
				cluster.Must(t, os.WriteFile(n.path(name), []byte(cluster.Value(m.try("cat /etc/kubernetes/"+name))(t)), 0o600))
			}
		}
		m.run(t, guide(t, "3. Change the cluster's endpoint"))
		m.run(t, guide(t, "4. Change kubeadm's kubeconfigs"))

		defer haproxy.Cut()()
		m.awaitMoved(t)
		cluster.Contains(t, m.run(t, "kubectl -n kube-system get configmap kube-proxy kubeadm-config -o yaml | grep 7445"),
			"server: https://127.0.0.1:7445", "controlPlaneEndpoint: 127.0.0.1:7445")
		// This phase checks the signature of cluster-info, and asks the server named there for kubeadm's settings.
		m.run(t, "kubeadm join phase preflight 127.0.0.1:7445 --token $TOKEN --discovery-token-ca-cert-hash $HASH --ignore-preflight-errors all")
	})
}

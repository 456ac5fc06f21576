package guest

import (
	"regexp"
	"strings"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
)

// offline has kubeadm init look up no version, and start no CoreDNS, for which there is no image.
const offline = `kubeadm() {
  case "$1 ${2-}" in
  "init phase") command kubeadm "$@" --kubernetes-version "$(command kubeadm version -o short)" ;;
  init*) command kubeadm "$@" --kubernetes-version "$(command kubeadm version -o short)" --skip-phases addon/coredns ;;
  *) command kubeadm "$@" ;;
  esac
}
`

// awaitControlPlane waits until the kubelet uses the proxy, which follows the node's own xds-server, and admin.conf works.
func (m *machine) awaitControlPlane(t *testing.T) {
	t.Helper()
	m.awaitMoved(t)
	cluster.Contains(t, m.run(t, "grep server: /etc/kubernetes/admin.conf"), "https://127.0.0.1:7445")
	m.await(t, "kubectl -n kube-system rollout status daemonset/kube-proxy --timeout=1m")
	cluster.Contains(t, m.run(t, "kubectl -n kube-system get configmap kube-proxy -o yaml | grep server:"), "https://127.0.0.1:7445")
}

// The first node of a new cluster, through a real kubeadm init and a real upgrade to the next minor version.
func TestControlPlane(t *testing.T) {
	m := boot(t)
	step(t, "init", func(t *testing.T) {
		m.awaitBoot(t)
		m.run(t, "pause_image; control_plane_images $OLD; use $OLD kubeadm kubelet kubectl")
		m.run(t, offline+guide(t, "The first node"))
		m.awaitControlPlane(t)
	})
	t.Run("the services are confined", func(t *testing.T) { m.wantConfined(t, "proxy", "xds-server") })
	step(t, "to the previous release and back", func(t *testing.T) {
		m.run(t, "/opt/previous/apilb node install; rm -r /var/lib/apilb-xds-server /var/lib/private/apilb-xds-server")
		// This also shows that the look from inside can find something.
		cluster.Contains(t, m.run(t, "readable_by xds-server"), "/etc/kubernetes/pki/ca.key\n", "/root/etc/kubernetes/admin.conf\n", "/run/containerd/containerd.sock\n")
		m.await(t, "test -e /var/lib/apilb/node/xds-server/state.json")
		cluster.Contains(t, m.run(t, "/usr/bin/apilb node install"), "move /var/lib/apilb/node/xds-server")
		m.awaitMoved(t)
		m.run(t, "test $(stat -c %u /var/lib/apilb-xds-server/state.json) != 0")
	})
	t.Run("deploy/base is deleted", func(t *testing.T) {
		const base = " -f deploy/base/namespace.yaml -f deploy/base/rbac.yaml -f deploy/base/flowschema.yaml"
		m.run(t, "systemctl stop apilb-node; kubectl delete --ignore-not-found"+base)
		status := m.run(t, "! apilb node status")
		cluster.Contains(t, status, "[fail] xds-server: it may not get configmaps")
		if strings.Contains(status, "endpointslices") {
			t.Error("xds-server must still find the apiservers")
		}
		// Its first pass applies the roles, as one does every few minutes.
		m.run(t, "systemctl start apilb-node")
		m.awaitMoved(t)
	})
	step(t, "to a balancer and back", func(t *testing.T) {
		cluster.NewLink(t, balancer, guestIP+":6443")
		m.variables["BALANCER"] = balancer
		cluster.Contains(t, m.run(t, guide(t, "1. Return to a load balancer")), "change /etc/kubernetes/pki/apiserver.crt", "change /etc/kubernetes/super-admin.conf")
		cluster.Contains(t, m.run(t, "kubectl config view; apilb node uninstall --dry-run"), "server: https://"+balancer)
		m.run(t, guide(t, "2. See what depends on the balancer")+guide(t, "3. Change the endpoint")+guide(t, "4. Remove the balancer"))
	})
	step(t, "upgrade", func(t *testing.T) {
		m.run(t, "control_plane_images $NEW; use $NEW kubeadm")
		// Both versions have the same etcd here, and no CoreDNS. The Job of kubeadm's health check gets 15 s, too few for an emulated guest.
		m.run(t, "kubeadm upgrade apply $NEW --yes --etcd-upgrade=false --ignore-preflight-errors CreateJob,CoreDNSUnsupportedPlugins,CoreDNSMigration")
		m.run(t, "use $NEW kubelet kubectl; systemctl restart kubelet")
		m.await(t, "kubectl get node guest | grep -w Ready | grep $NEW")
		m.awaitControlPlane(t)
	})
	step(t, "mends a missed rotation of the CA", func(t *testing.T) {
		m.variables["NODE"], m.variables["ADDRESS"] = nodeName, guestIP
		blocks := guideBlocks(t, "A control-plane node that was off for long")
		m.run(t, offline+"kubeadm init phase certs ca --cert-dir /tmp/next; cp /tmp/next/ca.* /etc/kubernetes/pki/")
		m.run(t, blocks[0])
		m.reboot(t)
		m.await(t, "test -e /var/lib/kubelet/pki/kubelet-client-current.pem")
		m.run(t, blocks[1]+"grep kubelet-client-current.pem /etc/kubernetes/kubelet.conf")
		m.await(t, "grep kubelet-client-current.pem /var/lib/kubelet/apilb.conf")
		m.awaitMoved(t)
	})
}

// A further control-plane node, which joins while the first is dead, and then outlives all the others.
func TestControlPlaneJoins(t *testing.T) {
	m := boot(t)
	p := startLoopbackPlane(t, m)
	m.variables["KEY"] = regexp.MustCompile(`[0-9a-f]{64}`).FindString(p.nodes[0].phase(t, newest(), "upload-certs", "--upload-certs"))

	step(t, "join", func(t *testing.T) {
		p.nodes[0].kill()
		m.awaitBoot(t)
		m.run(t, "pause_image; control_plane_images $NEW; use $NEW kubeadm kubelet kubectl")
		m.run(t, strings.TrimSpace(guide(t, "Every other node"))+` --control-plane --certificate-key "$KEY"`)
		m.awaitControlPlane(t)
	})
	step(t, "alone", func(t *testing.T) {
		// The node was told of the other three only.
		m.await(t, "grep -F "+guestIP+":6443 /var/lib/apilb/node/proxy.json && grep -F "+guestIP+":18000 /var/lib/apilb/node/proxy.json")
		for _, n := range p.nodes {
			n.kill()
		}
		m.awaitControlPlane(t)
	})
	step(t, "reset and uninstall", func(t *testing.T) {
		m.run(t, "kubeadm reset --force")
		m.run(t, guide(t, "2. Uninstall from every node"))
		if left := m.run(t, "files | grep apilb || true; find /var/lib -maxdepth 2 -name 'apilb-*'; systemctl list-units --no-legend --state=active 'apilb*'"); strings.TrimSpace(left) != "" {
			t.Errorf("left behind:\n%s", left)
		}
	})
}

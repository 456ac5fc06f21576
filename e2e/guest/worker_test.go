package guest

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/cli/node"
)

// xdsFlags installs into a node's folder, with no systemd and no network, and returns the flags that xds-server's unit would take.
func xdsFlags(t *testing.T, root string) []string {
	offline := errors.New("this install has no network")
	cluster.Must(t, os.MkdirAll(root+"/run/systemd/system", 0o755))
	_, err := node.Node{
		Root: root, Say: func(string) {},
		Systemctl: func(context.Context, ...string) (string, error) { return "", nil },
		Dial:      func(context.Context, string, string) (net.Conn, error) { return nil, offline },
	}.Install(t.Context(), node.Options{APILB: os.DevNull, Proxy: os.DevNull, XDSServer: os.DevNull})
	if !errors.Is(err, offline) {
		t.Fatalf("the install should get as far as granting the roles: %v", err)
	}
	_, flags, _ := strings.Cut(string(cluster.Value(os.ReadFile(root+"/etc/default/apilb-xds-server"))(t)), "\nAPILB_ARGS=")
	return strings.Fields(flags)
}

// startXDS runs a node's xds-server with the certificates and flags that apilb node gives it. Only the ports differ, since the nodes share a machine.
func (p *plane) startXDS(t *testing.T, n *planeNode) {
	n.xds = cluster.Spawn(cluster.OwnedBy(p.owner, t), "xds-server", slices.Concat([]string{programs.Path(programs.XDSServer)}, n.inRoot(xdsFlags(t, n.root)),
		[]string{"--listen=" + n.IP + ":18000", "--health-probe-bind-address=", "--metrics-bind-address="})...)
	n.xds.AwaitLog(t, "Serving")
}

func (p *plane) startAllXDS(t *testing.T) {
	for _, name := range []string{"namespace", "rbac", "flowschema"} {
		p.kubectl(t, "apply", "-f", filepath.Join(programs.Root(), "deploy/base", name+".yaml"))
	}
	for _, n := range p.nodes {
		p.startXDS(t, n)
	}
}

// awaitMoved waits until the kubelet uses the reading proxy, and all else is well too.
func (m *machine) awaitMoved(t *testing.T) {
	t.Helper()
	m.await(t, "grep -q worked /etc/apilb/node/installation.json")
	status := m.await(t, guide(t, "Checking a node"))
	t.Log(status)
	cluster.Contains(t, status, "[pass] kubelet: it uses the proxy", "[pass] updates")
}

// sameFiles compares two results of the guest's function files.
func sameFiles(t *testing.T, before, after string) {
	t.Helper()
	was, is := strings.Split(before, "\n"), strings.Split(after, "\n")
	if len(was) < 100 {
		t.Errorf("this is no list of files: %s", before)
	}
	for _, line := range slices.Concat(was, is) {
		if slices.Contains(was, line) != slices.Contains(is, line) {
			t.Errorf("there before: %t, and after: %t: %s", slices.Contains(was, line), slices.Contains(is, line), line)
		}
	}
}

// upgrade runs an install that must restart the proxy, unnoticed by the kubelet and by other requests, which go on until it has ended.
func (p *plane) upgrade(t *testing.T, m *machine, install string) {
	t.Helper()
	p.observe(t, m, func() {
		out := m.run(t, `rm -f /tmp/ok /tmp/ended
(`+strings.TrimSpace(install)+` && touch /tmp/ok; touch /tmp/ended) &
for _ in $(seq 1000); do
  curl -sS --fail -o /dev/null -w '%{http_code} ' --cacert /var/lib/apilb/node/serving/ca.crt --cert /var/lib/kubelet/pki/kubelet-client-current.pem \
    "https://apilb.localhost:7445/api/v1/nodes/guest?timeout=[30-39]s" >/dev/null
  test ! -e /tmp/ended || break
done
wait; test -e /tmp/ok`)
		cluster.Contains(t, out, "systemctl restart apilb-proxy.service")
	}).wantUnharmed(t)
}

// A worker of a cluster that has never had a load balancer.
func TestWorker(t *testing.T) {
	m := boot(t)
	p := startLoopbackPlane(t, m)

	step(t, "joins while the first apiserver is dead", func(t *testing.T) {
		first := p.nodes[0]
		first.kill()
		m.awaitBoot(t)
		m.run(t, "pause_image; kube_proxy_image $NEW; use $NEW kubeadm kubelet")
		m.run(t, guide(t, "Every other node"))
		p.awaitReady(t, "node/"+nodeName)
		p.awaitReady(t, "-n", "kube-system", "pod", "-l", "k8s-app=kube-proxy")
		m.awaitMoved(t)
		p.runPod(t, "first")
		// kube-proxy has learned of the Service through the proxy.
		m.await(t, "iptables-save | grep default/kubernetes")
		first.Start(t)
		first.xds.Start(t)
		first.AwaitReady(t)
	})
	t.Run("the proxy is confined", func(t *testing.T) { m.wantConfined(t, "proxy") })
	t.Run("faults", func(t *testing.T) {
		p.observe(t, m, func() { p.harass(t) }).wantUnharmed(t)
	})
	t.Run("apilb is upgraded", func(t *testing.T) {
		const pid = "systemctl show --property MainPID --value "
		kubelet, proxy := m.run(t, pid+"kubelet"), m.run(t, pid+"apilb-proxy")
		cluster.Contains(t, m.run(t, "echo >>/usr/bin/apilb; apilb node status || true"), "[warn] programs", "differ from /usr/bin/apilb:")
		p.upgrade(t, m, guide(t, "Upgrading apilb"))
		if m.run(t, pid+"kubelet") != kubelet || m.run(t, pid+"apilb-proxy") == proxy {
			t.Error("want the proxy restarted, and not the kubelet")
		}
	})
	t.Run("kubeadm upgrade node", func(t *testing.T) {
		m.run(t, "kubeadm upgrade node; systemctl restart kubelet")
		m.awaitMoved(t)
	})
	t.Run("reboots with every xds-server down", func(t *testing.T) {
		for _, n := range p.nodes {
			n.xds.Kill()
		}
		m.reboot(t)
		p.awaitRenewal(t)
		p.runPod(t, "second")
		cluster.Contains(t, m.run(t, "! apilb node status"), "[pass] kubelet: it uses the proxy", "[fail] updates")
		for _, n := range p.nodes {
			n.xds.Start(t)
		}
	})
	t.Run("a kubelet newer than every apiserver stays Ready", func(t *testing.T) {
		start := time.Now()
		old := p.add(t, oldest())
		m.await(t, "grep "+old.Address+" /var/lib/apilb/node/proxy.json")
		p.nodes[0].Kill()
		p.nodes[1].Kill()
		p.awaitRenewal(t)
		cluster.Contains(t, m.run(t, "apilb node status || true"), "[warn] versions")

		last := p.nodes[2]
		p.nodes = append(p.nodes, old)
		o := p.observe(t, m, func() {
			last.Kill()
			// A node is not Ready 50 s after its last renewal.
			cluster.Sleep(t, 50*time.Second)
		})
		if o.renewals < 4 || o.failedRenewals > 0 || o.leftReady {
			t.Errorf("the kubelet lost the cluster: %s", o)
		}
		// The proxy asks with its caller's headers, and only for a caller whose version it has understood.
		if !slices.ContainsFunc(old.audit(t, start), func(e auditEvent) bool {
			return e.RequestURI == "/version" && strings.HasPrefix(e.UserAgent, "kubelet/")
		}) {
			t.Error("the proxy did not ask for the older server's version")
		}
		cluster.Contains(t, m.run(t, "! apilb node status"), "[pass] kubelet: it uses the proxy", "[fail] versions", "newer than every apiserver", old.Address)
	})
	t.Run("outlives its package", func(t *testing.T) {
		m.run(t, "dpkg --remove apilb; systemctl restart apilb-proxy kubelet")
		p.awaitRenewal(t)
		p.awaitReady(t, "node/"+nodeName)
	})
	t.Run("is not cut off by uninstall", func(t *testing.T) {
		cluster.Contains(t, m.run(t, "! /usr/local/libexec/apilb/apilb node uninstall"), "nothing was changed", "kubeadm reset")
	})
}

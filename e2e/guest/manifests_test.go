package guest

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

// copyIn writes a file in the guest.
func (m *machine) copyIn(t *testing.T, path string, content []byte) {
	t.Helper()
	cluster.Value(m.try(fmt.Sprintf("mkdir -p %s; base64 -d >%s <<<%s", filepath.Dir(path), path, base64.StdEncoding.EncodeToString(content))))(t)
}

// runManifests has the guest's kubelet run the static pods and the Deployment of deploy/, from the image of its Dockerfile.
func runManifests(t *testing.T, m *machine, p *plane) {
	m.run(t, "apilb_image $(awk '/image:/ { print $2 }' deploy/kubeadm/xds-server.yaml)")
	n := p.live()
	defer func() {
		p.tryKubectl(t, "-n", "apilb-system", "delete", "deployment/xds-server")
		m.await(t, "rm -f /etc/kubernetes/manifests/*; ! ss -Hltn | grep :7445")
	}()
	given := filepath.Join(n.root, "etc/apilb/node/given/xds-server")
	serving := filepath.Join(given, "xds-server.pem")
	// The kubeconfig's relative paths hold in the pod too.
	for name, from := range map[string]string{"tls.crt": "xds-server.pem", "tls.key": "xds-server.pem", "xds-server.conf": "", "xds-server-client.pem": "", "ca.crt": ""} {
		m.copyIn(t, "/etc/kubernetes/apilb/"+name, cluster.Value(os.ReadFile(filepath.Join(given, cmp.Or(from, name))))(t))
	}
	m.run(t, fmt.Sprintf(`cp deploy/kubeadm/xds-server.yaml /etc/kubernetes/manifests/
sed 's/--xds-server=.*/--xds-server=%s:18000/; s/--apiserver-endpoints=.*/--apiserver-endpoints=%s/' deploy/kubeadm/apilb-proxy.yaml >/etc/kubernetes/manifests/apilb-proxy.yaml`,
		guestIP, n.Address))

	p.kubectl(t, "-n", "apilb-system", "create", "secret", "tls", "xds-server-tls", "--cert", serving, "--key", serving)
	p.kubectl(t, "apply", "-k", filepath.Join(programs.Root(), "deploy/base"))
	p.kubectl(t, "-n", "apilb-system", "scale", "deployment/xds-server", "--replicas=1")
	// What a network plugin would do: lead the pods' answers back to the guest.
	host(t, "ip", "route", "add", "10.244.0.0/24", "via", guestIP)

	for _, name := range []string{"xds-server-" + nodeName, "apilb-proxy-" + nodeName} {
		p.awaitReady(t, "-n", "kube-system", "pod/"+name)
	}
	// Of the node's /etc/kubernetes, their containers have only these files.
	const seen = "for pid in $(pgrep -f '^/usr/local/bin/(xds-server|apilb-proxy) .*/etc/kubernetes'); do (cd /proc/$pid/root; find etc/kubernetes -type f ! -path '*/apilb/*'); done"
	if got := m.run(t, seen); strings.TrimSpace(got) != "etc/kubernetes/pki/ca.crt\netc/kubernetes/pki/ca.crt" {
		t.Errorf("the static pods see:\n%s", got)
	}
	m.await(t, "curl -sS "+guestIP+":7446/metrics | grep '^apilb_client_xds_connected 1'")
	m.run(t, "curl -sS "+guestIP+":18002/metrics | grep -c ^apilb_server_")
	cluster.Contains(t, m.run(t, "curl -sS --cacert /etc/kubernetes/pki/ca.crt --connect-to ::127.0.0.1:7445 https://kubernetes.default.svc/version"), "gitVersion")
	p.kubectl(t, "-n", "apilb-system", "rollout", "status", "deployment/xds-server", "--timeout=5m")
}

package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/sandbox"
)

// There is no container runtime, so the programs run here with the manifests'
// arguments. Only what a kubelet would supply differs: where the volumes are,
// the variables, and how to reach the cluster.
func TestManifests(t *testing.T) {
	if !sandbox.Inside() {
		cluster.Lacks(t, "the manifests listen on all addresses, which needs a network namespace")
	}
	c := shared(t)
	root, kubeconfig := cluster.Dir(t), c.Kubeconfig(t)
	k := func(args ...string) string {
		t.Helper()
		// A warning is how the restricted Pod Security profile objects to a Deployment.
		return cluster.Command(t, append([]string{kubectl(t), "--kubeconfig", kubeconfig, "--warnings-as-errors"}, args...)...).OK(t)
	}
	k("apply", "-k", "../deploy/base")
	for _, overlay := range []string{"client-certificates", "network-policy", "register", "write-endpoints"} {
		k("apply", "--dry-run=server", "-k", "../deploy/overlays/"+overlay)
	}
	contains(t, k("kustomize", "../deploy/overlays/monitoring"), "kind: ServiceMonitor")
	k("apply", "--dry-run=server", "-f", "../deploy/kubeadm")
	chart := helmTemplate(t, chartDir).OK(t)
	chartFile := cluster.File(t, "chart.yaml", []byte(chart))
	k("apply", "--dry-run=server", "-f", chartFile)

	server, node := c.CA.Issue("xds-server", "xds-server.apilb-system.svc"), c.CA.Issue("system:node:n")
	user := c.CA.Issue("apilb:xds-server")
	userCert, userKey := user.Write(root, "user")
	asUser := c.KubeconfigFor(t, c.Servers[0], "")
	cluster.Command(t, kubectl(t), "--kubeconfig", asUser, "config", "set-credentials", "tester", "--client-certificate", userCert, "--client-key", userKey, "--embed-certs").OK(t)
	for path, content := range map[string][]byte{
		"/etc/apilb/tls/tls.crt": server.Cert, "/etc/apilb/tls/tls.key": server.Key, "/etc/apilb/client-ca/ca.crt": c.CA.Cert,
		"/etc/kubernetes/apilb/tls.crt": server.Cert, "/etc/kubernetes/apilb/tls.key": server.Key, "/etc/kubernetes/pki/ca.crt": c.CA.Cert,
		"/etc/kubernetes/apilb/xds-server.conf":           must(os.ReadFile(asUser))(t),
		"/var/lib/kubelet/pki/kubelet-client-current.pem": append(node.Cert, node.Key...),
	} {
		cluster.Must(t, os.MkdirAll(filepath.Dir(root+path), 0o700))
		cluster.Must(t, os.WriteFile(root+path, content, 0o600))
	}
	supply := strings.NewReplacer("=/", "="+root+"/", "$(POD_IP)", "127.0.0.1", "$(NODE_NAME)", c.IDFor(0, true, c.Servers[1]), "192.0.2.", "127.0.0.")
	start := func(t *testing.T, spec corev1.PodSpec, extra ...string) *cluster.Process {
		container := spec.Containers[0]
		args := append([]string{cluster.Program(t, programs.Name(filepath.Base(container.Command[0])))}, container.Command[1:]...)
		for _, arg := range container.Args {
			args = append(args, supply.Replace(arg))
		}
		return cluster.Spawn(t, container.Name, append(args, extra...)...)
	}
	works := func(t *testing.T, p *cluster.Process) {
		credentials := []string{
			"--xds-server", "127.0.0.1:18000", "--xds-ca-file", c.CAFile, "--xds-server-name", "xds-server.apilb-system.svc",
			"--xds-token-file", cluster.File(t, "token", []byte(token(t, c, "default", "client", "apilb"))),
		}
		p.Await(t, "serves, and advertises itself", func() error {
			out := cluster.APILB(t, append([]string{"status", "-o", "yaml"}, credentials...)...)
			return cluster.Expect(strings.Count(out.Stdout, "HEALTH_HEALTHY") == 3 && strings.Contains(out.Stdout, "- 127.0.0.1:18000"), "%+v", out)
		})
		contains(t, must(fetch(http.DefaultClient, "http://127.0.0.1:18001/readyz"))(t), "200 OK")
		if log := p.Log(); regexp.MustCompile(`forbidden|refused; if that lasts`).MatchString(log) {
			t.Errorf("its RBAC is not enough:\n%s", log)
		}
	}
	asAccount := "--kubeconfig=" + c.KubeconfigFor(t, c.Servers[0], token(t, c, "apilb-system", "xds-server"))
	for name, text := range map[string]string{
		"kustomize": k("kustomize", "../deploy/base"), "kustomize for Envoy": k("kustomize", "../deploy/overlays/client-certificates"),
		"helm": chart, "helm for Envoy": helmTemplate(t, chartDir, "--set", "clientCA.configMap=kube-root-ca.crt").OK(t),
	} {
		t.Run(name, func(t *testing.T) {
			works(t, start(t, podOf(t, text), asAccount, cluster.AddressMap()))
			if strings.HasSuffix(name, "Envoy") {
				cert, key := node.Write(cluster.Dir(t), "envoy")
				awaitServedBy(t, c, cluster.Envoy(t, "--xds-server", "127.0.0.1:18000", "--xds-server-name", "xds-server.apilb-system.svc",
					"--xds-ca-file", c.CAFile, "--xds-cert-file", cert, "--xds-key-file", key, "--id", c.IDFor(0, true, c.Servers[1])), c.Servers[1])
				return
			}
			metrics := must(fetch(http.DefaultClient, "http://127.0.0.1:18002/metrics"))(t)
			for _, file := range []string{"alerts.yaml", "dashboard.json"} {
				for _, name := range regexp.MustCompile(`apilb_(server|xds|policy|write)_\w+`).FindAll(must(os.ReadFile("../deploy/monitoring/"+file))(t), -1) {
					// These have no series until a server has the finding, or has been surveyed.
					if !regexp.MustCompile(`^apilb_server_(problem|differs|certificate_)`).Match(name) {
						contains(t, metrics, "# TYPE "+string(name)+" ")
					}
				}
			}
		})
	}
	t.Run("kubeadm", func(t *testing.T) {
		pod := func(file string) corev1.PodSpec {
			var pod corev1.Pod
			cluster.Must(t, yaml.UnmarshalStrict(must(os.ReadFile("../deploy/kubeadm/"+file))(t), &pod))
			return pod.Spec
		}
		works(t, start(t, pod("xds-server.yaml"), cluster.AddressMap()))
		awaitServedBy(t, c, &cluster.Sidecar{Process: start(t, pod("apilb-proxy.yaml")), Address: "127.0.0.1:7445"}, c.Servers[1])
	})
	contains(t, cluster.APILB(t, "check", "--kubeconfig", kubeconfig, "--as", "system:serviceaccount:apilb-system:xds-server", "--xds-server", "127.0.0.1:18000", cluster.AddressMap()).Stdout,
		"[pass] this user may use the kubernetes EndpointSlice", "[pass] this user may use Leases")
}

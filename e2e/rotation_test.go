package e2e

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// pki is the files that a rotation of the CA rewrites.
type pki struct {
	c   *cluster.Cluster
	dir string
}

func (p pki) path(name string) string { return filepath.Join(p.dir, name) }

// write has everyone trust a bundle, and gives xds-server and its clients certificates from a CA. The kubeconfig embeds them, as kubeadm's does.
func (p pki) write(t *testing.T, bundle []byte, signer *testpki.Pair) {
	user := signer.Issue("tester")
	user.Write(p.dir, "client")
	signer.Issue("xds-server", cluster.IP(1)).Write(p.dir, "xds")
	cluster.Must(t, os.WriteFile(p.c.CAFile, bundle, 0o600))
	cluster.Must(t, clientcmd.WriteToFile(clientcmdapi.Config{
		CurrentContext: "test",
		Contexts:       map[string]*clientcmdapi.Context{"test": {Cluster: "test", AuthInfo: "tester"}},
		Clusters:       map[string]*clientcmdapi.Cluster{"test": {Server: p.c.URLs()[0], CertificateAuthorityData: bundle}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"tester": {ClientCertificateData: user.Cert, ClientKeyData: user.Key}},
	}, p.path("admin.conf")))
}

// reissue restarts a server with a certificate from a CA, so that every client must shake hands again.
func (p pki) reissue(t *testing.T, s *cluster.APIServer, signer *testpki.Pair) {
	s.Kill()
	signer.Issue(s.Name, s.IP, cluster.SharedName).Write(filepath.Dir(p.c.CAFile), s.Name)
	config := p.c.Config(s.Address)
	config.CAData, config.NextProtos = signer.Cert, []string{"http/1.1"}
	s.Admin = clientFor(config)
	s.Start(t)
	s.AwaitReady(t)
}

// kubectlOnDemand keeps one apilb run going, and returns what has it run kubectl.
func kubectlOnDemand(t *testing.T, flags ...string) func() error {
	dir := cluster.Dir(t)
	p := cluster.Spawn(t, "run", slices.Concat([]string{cluster.Program(t, programs.APILB), "run"}, flags, []string{
		"--", "sh", "-c", `cd "$1"; for i in $(seq 6000); do if test -e go; then "$0" get namespace default >out 2>&1; rm go; fi; sleep 0.1; done`, kubectl(t), dir,
	})...)
	t.Cleanup(func() { p.Stop(t) })
	return func() error {
		cluster.Must(t, os.WriteFile(filepath.Join(dir, "go"), nil, 0o600))
		p.Await(t, "runs kubectl", func() error {
			_, err := os.Stat(filepath.Join(dir, "go"))
			return cluster.Expect(errors.Is(err, os.ErrNotExist), "it has not")
		})
		out := must(os.ReadFile(filepath.Join(dir, "out")))(t)
		return cluster.Expect(strings.Contains(string(out), "Active"), "%s", out)
	}
}

func TestEveryProgramFollowsARotationOfTheCA(t *testing.T) {
	c := cluster.Start(t, 2)
	p, old, next := pki{c, cluster.Dir(t)}, c.CA, testpki.NewCA("next")
	both := slices.Concat(old.Cert, next.Cert)
	p.write(t, old.Cert, old)

	x := c.LaunchXDS(t, cluster.IP(1), c.Namespace(t), "--kubeconfig", p.path("admin.conf"),
		"--tls-cert-file", p.path("xds.crt"), "--tls-private-key-file", p.path("xds.key"), "--client-ca-file", c.CAFile)
	xds := []string{"--xds-server", x.Address, "--xds-ca-file", c.CAFile, "--xds-cert-file", p.path("client.crt"), "--xds-key-file", p.path("client.key")}
	x.Bootstrap = cluster.File(t, "bootstrap.json", []byte(cluster.APILB(t, append([]string{"bootstrap", "client"}, xds...)...).OK(t)))
	x.AwaitHealthy(t, c.Servers...)

	get := func(config *rest.Config) func() error {
		client := clientFor(config)
		return func() error {
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
			defer cancel()
			_, err := client.CoreV1().Namespaces().Get(ctx, "default", metav1.GetOptions{})
			return err
		}
	}
	embedded := must(clientlb.NewFromClientConfig(t.Context(), kubeconfig.Load(p.path("admin.conf"), &clientcmd.ConfigOverrides{}), clientlb.Options{Bootstrap: x.Bootstrap}))(t)
	defer embedded.Close()
	files := &rest.Config{Host: c.URLs()[0], TLSClientConfig: rest.TLSClientConfig{CAFile: c.CAFile, CertFile: p.path("client.crt"), KeyFile: p.path("client.key")}}
	proxy := c.ReadingProxy(t, xds...)
	clients := map[string]func() error{
		"clientlb with a kubeconfig": get(embedded.Config()),
		"clientlb with files":        get(cluster.Balance(t, files, clientlb.Options{Servers: c.URLs()}).Config()),
		"the reading proxy":          get(proxy.Config()),
		"apilb run":                  kubectlOnDemand(t, "--kubeconfig", p.path("admin.conf"), "--xds-bootstrap", x.Bootstrap),
	}
	allWork := func(when string) {
		t.Helper()
		x.AwaitHealthy(t, c.Servers...)
		for name, try := range clients {
			if err := try(); err != nil {
				t.Errorf("%s, %s: %v", when, name, err)
			}
		}
	}
	allWork("at first")

	p.write(t, both, old)
	for _, s := range c.Servers {
		p.reissue(t, s, next)
	}
	allWork("with the servers reissued")

	// The proxy checks the server of a connection that it passes through.
	passing := c.Config(proxy.Address)
	passing.CAData = both
	defer must(kubernetes.NewForConfigOrDie(passing).CoreV1().Namespaces().Watch(t.Context(), metav1.ListOptions{}))(t).Stop()
	p.write(t, both, next)
	cluster.Sleep(t, 7*time.Second)
	p.write(t, next.Cert, next)
	stranger := files.TLSClientConfig
	stranger.CertFile, stranger.KeyFile = old.Issue("tester").Write(cluster.Dir(t), "old")
	cluster.Eventually(t, "the apiservers refuse the old CA's clients", func() error {
		for _, url := range c.URLs() {
			if get(&rest.Config{Host: url, TLSClientConfig: stranger})() == nil {
				return errors.New(url + " does not")
			}
		}
		return nil
	})
	allWork("with the new CA alone")
	if strings.Contains(proxy.Log(), "untrusted") {
		t.Errorf("the proxy has mistrusted a server:\n%s", proxy.Log())
	}

	writePolicy(t, c, x, "version: 1\naffinity: none")
	x.Await(t, "reads the policy, and tells its clients", func() error {
		return cluster.Expect(embedded.Status().Affinity == clientlb.AffinityNone, "it has not")
	})
	cluster.Eventually(t, "xds-server refuses the old CA's clients", func() error {
		result := cluster.APILB(t, "status", "--xds-server", x.Address, "--xds-ca-file", c.CAFile, "--xds-cert-file", stranger.CertFile, "--xds-key-file", stranger.KeyFile)
		return cluster.Expect(result.Code == 1, "got %+v", result)
	})

	// The old CA is trusted no longer.
	c.Servers[1].Kill()
	p.reissue(t, c.Servers[0], old)
	x.AwaitStatus(t, "mistrusts the server", func(s *status) bool { return strings.Contains(server(s, c.Servers[0]).GetReason(), "not from a CA") })
	for name, try := range clients {
		if try() == nil {
			t.Errorf("%s still trusts the old CA", name)
		}
	}

	// Its clients shake hands again only when it has gone.
	x.Stop(t)
	x.Start(t)
	x.AwaitStatus(t, "has its clients again", func(s *status) bool { return s.GetClientCount() == 3 })
}

package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// deployBase applies the shipped manifests, and returns kubeconfigs for the two identities that they name.
func deployBase(t *testing.T, c *cluster.Cluster) (account, staticPod string) {
	t.Helper()
	cluster.Command(t, kubectl(t), "--kubeconfig", c.Kubeconfig(t), "apply", "-k", "../deploy/base").OK(t)
	config, user := must(clientcmd.LoadFromFile(c.KubeconfigFor(t, c.Servers[0], "")))(t), c.CA.Issue("apilb:xds-server")
	config.AuthInfos["tester"].ClientCertificateData, config.AuthInfos["tester"].ClientKeyData = user.Cert, user.Key
	return c.KubeconfigFor(t, c.Servers[0], token(t, c, "apilb-system", "xds-server")), cluster.File(t, "kubeconfig", must(clientcmd.Write(*config))(t))
}

// xdsAs starts an xds-server with a kubeconfig, in the manifests' namespace.
func xdsAs(t *testing.T, c *cluster.Cluster, kubeconfig string) *cluster.XDS {
	t.Helper()
	x := c.LaunchXDS(t, cluster.IP(1), "apilb-system", "--kubeconfig="+kubeconfig)
	x.AwaitHealthy(t, c.Servers...)
	return x
}

// awaitPrints runs an apilb command until it prints some text.
func awaitPrints(t *testing.T, want string, args ...string) (result cluster.Result) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprintf("apilb %s prints %q", args[0], want), func() error {
		result = cluster.APILB(t, args...)
		return cluster.Expect(strings.Contains(result.Stdout, want), "it prints:\n%s%s", result.Stdout, result.Stderr)
	})
	return result
}

// stallCreates makes each new ConfigMap in a namespace wait for a webhook that never answers.
func stallCreates(t *testing.T, c *cluster.Cluster, namespace string) {
	webhook := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		select {
		case <-r.Context().Done():
		case <-t.Context().Done():
		}
	}))
	webhook.TLS, webhook.Config.ErrorLog = c.CA.Config(c.CA.Issue("webhook", "127.0.0.1")), quietLog
	webhook.StartTLS()
	t.Cleanup(webhook.Close)
	webhooks := c.Servers[0].Admin.AdmissionregistrationV1().ValidatingWebhookConfigurations()
	must(webhooks.Create(t.Context(), &admissionv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: namespace},
		Webhooks: []admissionv1.ValidatingWebhook{{
			Name: "stall.example.com", AdmissionReviewVersions: []string{"v1"}, SideEffects: new(admissionv1.SideEffectClassNone), TimeoutSeconds: new(int32(30)),
			ClientConfig:      admissionv1.WebhookClientConfig{URL: &webhook.URL, CABundle: c.CA.Cert},
			NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: namespace}},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.Create},
				Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"configmaps"}},
			}},
		}},
	}, metav1.CreateOptions{}))(t)
	t.Cleanup(func() {
		cluster.Must(t, webhooks.Delete(context.WithoutCancel(t.Context()), namespace, metav1.DeleteOptions{}))
	})
}

func TestTheProbeNeverQueuesBehindATenant(t *testing.T) {
	c := shared(t)
	busy, namespace := c.Servers[2], c.Namespace(t)
	account, staticPod := deployBase(t, c)
	stallCreates(t, c, namespace)
	must(c.Servers[0].Admin.RbacV1().RoleBindings(namespace).Create(t.Context(), &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: "tenant"},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Name: "tenant"}},
	}, metav1.CreateOptions{}))(t)
	busy.RestartWith(t, "--max-requests-inflight=10", "--max-mutating-requests-inflight=10")
	shipped := map[string]*cluster.XDS{"the ServiceAccount": xdsAs(t, c, account), "the static pod's user": xdsAs(t, c, staticPod)}
	unmatched := xdsAs(t, c, c.Kubeconfig(t))
	before := map[string]int{}
	for name, x := range shipped {
		before[name] = len(x.Log())
	}

	// A ServiceAccount and a user between them fill both priority levels that xds-server may fall in.
	ctx, stop := context.WithTimeout(t.Context(), 2*cluster.Patience)
	var tenants sync.WaitGroup
	defer tenants.Wait()
	defer stop()
	for _, credential := range []string{token(t, c, namespace, "tenant"), c.Token} {
		config := c.Config(busy.Address)
		config.BearerToken = credential
		configMaps := clientFor(config).CoreV1().ConfigMaps(namespace)
		for range 50 {
			tenants.Go(func() {
				for range 10 {
					_, _ = configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "load-"}}, metav1.CreateOptions{})
				}
			})
		}
	}
	unmatched.AwaitStatus(t, "shows that the load is enough to fell the server", func(s *status) bool {
		return server(s, busy).GetHealth() == apilbv1.Health_HEALTH_UNHEALTHY
	})
	for name, x := range shipped {
		if log := x.Log()[before[name]:]; strings.Contains(log, "Health changed") {
			t.Errorf("as %s, xds-server logged:\n%s", name, log)
		}
	}
}

func TestCheckNoticesAProbeThatCanQueue(t *testing.T) {
	c := shared(t)
	kubeconfig := c.Kubeconfig(t)
	account, staticPod := deployBase(t, c)
	gives := func(x *cluster.XDS, outcome string) string {
		t.Helper()
		return awaitPrints(t, outcome+" xds-server's probe never waits in a queue", "check", "--kubeconfig", kubeconfig, "--xds-server", x.Address).OK(t)
	}
	x := xdsAs(t, c, account)
	gives(x, "[pass]")
	gives(xdsAs(t, c, staticPod), "[pass]")
	contains(t, gives(xdsAs(t, c, kubeconfig), "[warn]"), "its subjects include the user that xds-server runs as")

	cluster.Command(t, kubectl(t), "--kubeconfig", kubeconfig, "delete", "-f", "../deploy/base/flowschema.yaml").OK(t)
	contains(t, gives(x, "[warn]"), "apply deploy/base/flowschema.yaml")
	chart := cluster.Command(t, cluster.Program(t, programs.Helm), "template", "../deploy/helm/apilb", "-n", "apilb-system", "--kube-version", "1.34.0",
		"--show-only", "templates/flowschema.yaml").OK(t)
	cluster.Command(t, kubectl(t), "--kubeconfig", kubeconfig, "apply", "-f", cluster.File(t, "chart.yaml", []byte(chart))).OK(t)
	gives(x, "[pass]")
}

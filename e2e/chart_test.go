package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

const chartDir = "../deploy/helm/apilb"

func helmTemplate(t *testing.T, chart string, flags ...string) cluster.Result {
	return cluster.Command(t, append([]string{cluster.Program(t, programs.Helm), "template", chart, "-n", "apilb-system", "--kube-version", "1.34.0"}, flags...)...)
}

// manifest finds an object among several YAML documents.
func manifest[T any](t *testing.T, text, kind, name string) (object T) {
	t.Helper()
	for document := range strings.SplitSeq(text, "\n---\n") {
		var head metav1.PartialObjectMetadata
		cluster.Must(t, yaml.Unmarshal([]byte(document), &head))
		if head.Kind == kind && head.Name == name {
			cluster.Must(t, yaml.Unmarshal([]byte(document), &object))
			return object
		}
	}
	t.Fatalf("no %s %s in:\n%s", kind, name, text)
	return object
}

func podOf(t *testing.T, text string) corev1.PodSpec {
	t.Helper()
	return manifest[struct {
		Spec struct{ Template corev1.PodTemplateSpec }
	}](t, text, "Deployment", "xds-server").Spec.Template.Spec
}

const usualValues = `
image: {repository: registry.example/apilb, tag: "1.10", digest: "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef", pullPolicy: Always}
imagePullSecrets: [{name: registry}]
apiserverAffinity: local
affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]}}}
nodeSelector: {infra: true}
tolerations: [{key: dedicated, operator: Exists}]
topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {team: platform}}}]
podAnnotations: {port: 18002, note: "a: {{ b }}"}
podLabels: {team: platform, app.kubernetes.io/name: another}
podSecurityContext: {runAsUser: 1000680000, fsGroup: null}
securityContext: {runAsGroup: 7}
extraEnv: [{name: GOMAXPROCS, value: "2"}]
extraVolumes: [{name: more, emptyDir: {}}]
extraVolumeMounts: [{name: more, mountPath: /more}]
clientCA: {secret: envoy-ca, key: bundle.pem}
service: {annotations: {internal: true}}
monitoring: {dashboard: {enabled: true}}
checks:
- {name: webhooks, create: /api/v1/namespaces/default/configmaps, object: {metadata: {generateName: check-}}, interval: 5s}
- {name: nodes, get: "/api/v1/nodes?limit=1"}
checkRules:
- {namespace: default, apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [""], resources: [nodes], verbs: [list]}
`

func TestChartInstallsAndUpgrades(t *testing.T) {
	c := shared(t)
	namespace, kubeconfig, admin := c.Namespace(t), "KUBECONFIG="+c.Kubeconfig(t), c.Servers[0].Admin
	helm := func(args ...string) cluster.Result {
		return cluster.Command(t, append([]string{kubeconfig, cluster.Program(t, programs.Helm), "-n", namespace}, args...)...)
	}
	// Other tests apply the base, whose cluster-wide objects have the same names.
	cluster.Command(t, kubeconfig, kubectl(t), "delete", "--ignore-not-found", "-f", cluster.File(t, "all.yaml", []byte(helmTemplate(t, chartDir).OK(t)))).OK(t)
	cluster.Command(t, kubeconfig, kubectl(t), "label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted").OK(t)
	helm("lint", "--strict", chartDir, "--kube-version", "1.34.0").OK(t)
	packed := cluster.Dir(t)
	helm("package", chartDir, "-d", packed).OK(t)
	chart := must(filepath.Glob(packed + "/*.tgz"))(t)[0]
	deployed := func() corev1.PodTemplateSpec {
		return must(admin.AppsV1().Deployments(namespace).Get(t.Context(), "xds-server", metav1.GetOptions{}))(t).Spec.Template
	}

	contains(t, helm("install", "apilb", chart).OK(t), "THE PODS CANNOT START YET", "DNS:xds-server."+namespace+".svc", "Give -n "+namespace)
	defer func() { helm("uninstall", "apilb").OK(t) }()
	scheduledOnControlPlane(t, c, namespace, deployed())

	cert, key := c.CA.Issue("xds-server").Write(cluster.Dir(t), "tls")
	cluster.Command(t, kubeconfig, kubectl(t), "-n", namespace, "create", "secret", "tls", "xds-server-tls", "--cert", cert, "--key", key).OK(t)
	result := helm("upgrade", "apilb", chart, "-f", cluster.File(t, "values.yaml", []byte(usualValues)))
	contains(t, result.OK(t), "serves the certificate in the Secret")
	if strings.Contains(strings.ToLower(result.Stderr), "warning") {
		t.Errorf("the upgrade warns:\n%s", result.Stderr)
	}
	contains(t, string(must(json.Marshal(deployed()))(t)),
		`"image":"registry.example/apilb:1.10@sha256:0123`, `"imagePullPolicy":"Always"`, `"imagePullSecrets":[{"name":"registry"}]`, `"--affinity=local"`,
		`"key":"pool"`, `"nodeSelector":{"infra":"true"}`, `"effect":"NoSchedule"},{"key":"dedicated"`, `"topologyKey":"zone"`,
		`"note":"a: {{ b }}","port":"18002"}`, `{"app.kubernetes.io/name":"xds-server","team":"platform"}`, `{"runAsUser":1000680000,"runAsNonRoot":true,"seccomp`,
		`"runAsGroup":7,"readOnlyRootFilesystem":true`, `"GOMAXPROCS"`, `"mountPath":"/more"`, `"secretName":"envoy-ca","items":[{"key":"bundle.pem","path":"ca.crt"}]`)
	contains(t, string(must(json.Marshal(deployed()))(t)), `"checksum/checks"`, `"--checks-file=/etc/apilb/checks/checks.json"`, `"configMap":{"name":"apilb-checks"`)
	checks := must(admin.CoreV1().ConfigMaps(namespace).Get(t.Context(), "apilb-checks", metav1.GetOptions{}))(t).Data["checks.json"]
	x := c.LaunchXDS(t, cluster.IP(1), namespace, "--checks-file="+cluster.File(t, "checks.json", []byte(checks)),
		"--kubeconfig="+c.KubeconfigFor(t, c.Servers[0], token(t, c, namespace, "xds-server")))
	x.AwaitHealthy(t, c.Servers...)
	cluster.Sleep(t, 6*time.Second)
	if log := x.Log(); strings.Contains(log, "fails the check") || strings.Contains(log, "APIServices") {
		t.Errorf("with the chart's roles, xds-server logged:\n%s", log)
	}
	cluster.Must(t, admin.RbacV1().RoleBindings(metav1.NamespaceDefault).Delete(t.Context(), "apilb-checks-0", metav1.DeleteOptions{}))
	awaitPrints(t, `fails the check "webhooks": status 403`, "status", "--xds-server", x.Address)
	x.Stop(t)
	dashboard := must(admin.CoreV1().ConfigMaps(namespace).Get(t.Context(), "apilb-dashboard", metav1.GetOptions{}))(t)
	if dashboard.Data["apilb.json"] != string(read(t, "deploy/monitoring/dashboard.json")) || dashboard.Labels["grafana_dashboard"] != "1" {
		t.Errorf("the dashboard is %+v", dashboard)
	}
}

// scheduledOnControlPlane has the real scheduler place three pods, on nodes that exist only as objects.
func scheduledOnControlPlane(t *testing.T, c *cluster.Cluster, namespace string, template corev1.PodTemplateSpec) {
	const role = "node-role.kubernetes.io/control-plane"
	nodes, pods := c.Servers[0].Admin.CoreV1().Nodes(), c.Servers[0].Admin.CoreV1().Pods(namespace)
	want := []string{"chart-cp-1", "chart-cp-2", "chart-cp-3"}
	for _, name := range append([]string{"chart-worker-1", "chart-worker-2", "chart-worker-3"}, want...) {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: name}}}
		cluster.Must(t, yaml.Unmarshal([]byte(`{cpu: "64", memory: 64Gi, pods: "110"}`), &node.Status.Allocatable))
		var taints []corev1.Taint
		if slices.Contains(want, name) {
			// They are the smaller machines, which the scheduler would otherwise pass over.
			cluster.Must(t, yaml.Unmarshal([]byte(`{cpu: "2", memory: 2Gi}`), &node.Status.Allocatable))
			node.Labels[role], taints = "", []corev1.Taint{{Key: role, Effect: corev1.TaintEffectNoSchedule}}
		}
		node = must(nodes.Create(t.Context(), node, metav1.CreateOptions{}))(t)
		defer func() { cluster.Must(t, nodes.Delete(t.Context(), name, metav1.DeleteOptions{})) }()
		// Admission has tainted it as not ready.
		node.Spec.Taints = taints
		must(nodes.Update(t.Context(), node, metav1.UpdateOptions{}))(t)
	}
	for i := range want {
		template.Name = fmt.Sprint("xds-server-", i)
		must(pods.Create(t.Context(), &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}, metav1.CreateOptions{}))(t)
	}
	scheduler := cluster.Spawn(t, "scheduler", cluster.Program(t, programs.Scheduler), "--secure-port=0", "--leader-elect=false", "--kubeconfig", c.Kubeconfig(t))
	defer scheduler.Kill()
	scheduler.Await(t, "puts one pod on each control-plane node", func() error {
		var got []string
		for _, pod := range must(pods.List(t.Context(), metav1.ListOptions{}))(t).Items {
			got = append(got, pod.Spec.NodeName)
		}
		slices.Sort(got)
		return cluster.Expect(slices.Equal(got, want), "they are on %q", got)
	})
	cluster.Must(t, pods.DeleteCollection(t.Context(), *metav1.NewDeleteOptions(0), metav1.ListOptions{}))
}

func TestTheChartHasTheBasesClusterRoles(t *testing.T) {
	base, chart := string(read(t, "deploy/base/rbac.yaml")), helmTemplate(t, chartDir).OK(t)
	for _, name := range []string{"apilb-xds-server", "apilb-status"} {
		want, got := manifest[rbacv1.ClusterRole](t, base, "ClusterRole", name), manifest[rbacv1.ClusterRole](t, chart, "ClusterRole", name)
		if !reflect.DeepEqual(got.Rules, want.Rules) {
			t.Errorf("%s: the chart has %v, and the base %v", name, got.Rules, want.Rules)
		}
	}
}

func TestChartValues(t *testing.T) {
	for set, want := range map[string]string{
		"nodeselector.a=b": "nodeselector", "affinity=near": "affinity", "image.tag=7": "tag", "replicas=-1": "replicas",
		"monitoring.serviceMonitor.enable=true": "enable", "clientCA.secret=a,clientCA.configMap=b": "not both",
		"checks[0].name=a": "get", "checks[0].name=a,checks[0].create=/api/v1/nodes/n/proxy,checks[0].object.a=b": "create",
	} {
		if result := helmTemplate(t, chartDir, "--set", set); result.Code == 0 || !strings.Contains(result.Stderr, want) {
			t.Errorf("--set %s gave exit code %d and %s", set, result.Code, result.Stderr)
		}
	}

	// "helm upgrade --reuse-values" renders these templates with the first chart's values, and no others.
	first := filepath.Join(cluster.Dir(t), "apilb")
	cluster.Command(t, "cp", "-rL", chartDir, first).OK(t)
	cluster.Must(t, os.WriteFile(first+"/values.yaml", must(os.ReadFile("testdata/values-0.1.0.yaml"))(t), 0o600))
	const set = "affinity=Local,replicas=2,tlsSecret=mine,image.tag=v9,extraArgs={-v=2}"
	reused, fresh := helmTemplate(t, first, "--set", set).OK(t), helmTemplate(t, chartDir, "--set", set).OK(t)
	contains(t, fresh, `"--affinity=Local"`, "replicas: 2", `secretName: "mine"`, "apilb:v9", `"-v=2"`, "preferredDuringScheduling")
	if reused != fresh {
		t.Errorf("with the first chart's values:\n%s\nwith this one's:\n%s", reused, fresh)
	}

	all := helmTemplate(t, chartDir, "--set", "certManager.enabled=true,monitoring.serviceMonitor.enabled=true,monitoring.prometheusRule.enabled=true",
		"--set", "certManager.dnsNames={xds.example},monitoring.serviceMonitor.labels.release=mine").OK(t)
	object := func(text, kind, name string) string { return string(manifest[json.RawMessage](t, text, kind, name)) }
	contains(t, object(all, "PrometheusRule", "apilb"), `"spec":`+string(must(yaml.YAMLToJSON(read(t, "deploy/monitoring/alerts.yaml")))(t)))
	contains(t, object(all, "ServiceMonitor", "xds-server"), `"release":"mine"`, `"port":"metrics"`)
	contains(t, object(all, "Certificate", "xds-server"), `["xds-server.apilb-system.svc","xds.example"]`, `"secretName":"xds-server-tls"`, `"name":"apilb-ca"`)
	contains(t, object(all, "Issuer", "apilb-ca"), `"secretName":"apilb-ca"`)
	own := helmTemplate(t, chartDir, "--set", "certManager.enabled=true,certManager.issuerRef.name=mine").OK(t)
	contains(t, object(own, "Certificate", "xds-server"), `"issuerRef":{"name":"mine"}`)
	if strings.Contains(own, "apilb-ca") {
		t.Errorf("the chart makes a CA beside the user's:\n%s", own)
	}
}

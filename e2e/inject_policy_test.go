package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/diff"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

const (
	injectedImage = "registry.example/apilb:mine"
	accountFolder = "/var/run/secrets/kubernetes.io/serviceaccount"
	// hardened is what the restricted profile asks of a container.
	hardened = "securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}"
	plainApp = "{name: app, image: app, " + hardened + "}"
)

// withPolicies returns one apiserver that runs MutatingAdmissionPolicies, and the ServiceAccount plugin, which the test cluster leaves out.
func withPolicies(t *testing.T) *cluster.Cluster {
	c := cluster.Start(t, 1)
	s := c.Servers[0]
	if must(s.Admin.Discovery().ServerVersion())(t).Minor == "33" {
		t.Skip("MutatingAdmissionPolicy is alpha before Kubernetes 1.34")
	}
	s.Kill()
	s.Args = append(slices.DeleteFunc(s.Args, func(arg string) bool { return arg == "--disable-admission-plugins=ServiceAccount" }),
		"--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true")
	s.Start(t)
	s.AwaitReady(t)
	return c
}

// followPodsPage runs the commands of docs/pods.md, which end with the policy installed.
func followPodsPage(t *testing.T, c *cluster.Cluster, certFile, keyFile string) {
	r := reader{c, cluster.Dir(t)}
	const job = "apiVersion: batch/v1\nkind: Job\nmetadata: {name: shop}\nspec: {template: {spec: {restartPolicy: Never, containers: [" + plainApp + "]}}}\n"
	const deployment = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: app}\n" +
		"spec: {selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {containers: [" + plainApp + "]}}}\n"
	cluster.Must(t, os.MkdirAll(r.home+"/.kube", 0o700))
	cluster.Must(t, os.MkdirAll(r.home+"/shop/templates", 0o700))
	cluster.Must(t, os.Symlink(filepath.Join(programs.Root(), "deploy"), r.home+"/deploy"))
	r.write(t, ".kube/config", must(os.ReadFile(c.Kubeconfig(t)))(t))
	r.write(t, "app.yaml", []byte(deployment))
	r.write(t, "shop/Chart.yaml", []byte("{apiVersion: v2, name: shop, version: 1.0.0}"))
	r.write(t, "shop/templates/job.yaml", []byte(job))
	run := func(script string) string {
		t.Helper()
		path := filepath.Dir(cluster.Program(t, programs.APILB)) + ":" + filepath.Dir(cluster.Program(t, programs.Helm))
		return cluster.Command(t, r.shell(fmt.Sprintf("unset XDG_DATA_HOME HELM_PLUGINS; IMAGE=%s PATH=%q:$PATH\n", injectedImage, path)+script)...).OK(t)
	}
	run(`helm install apilb deploy/helm/apilb -n apilb-system --create-namespace --set "image.repository=${IMAGE%:*},image.tag=${IMAGE#*:}"` + "\n" +
		fmt.Sprintf("kubectl -n apilb-system create secret tls xds-server-tls --cert %q --key %q", certFile, keyFile))

	var blocks []string
	for _, block := range codeBlock.FindAllStringSubmatch(string(read(t, "docs/pods.md")), -1) {
		blocks = append(blocks, block[2])
	}
	if strings.HasPrefix(run("helm version --short"), "v3") {
		_, blocks[3], _ = strings.Cut(blocks[3], "\n")
	}
	const sidecars = ` -o jsonpath='[{.spec.template.spec.initContainers[*].image}]'`
	contains(t, run(blocks[0]+blocks[1]+"kubectl get deployment app"+sidecars), "["+injectedImage+"]")
	contains(t, run(blocks[2]+"kubectl get deployment app"+sidecars), "[]")
	contains(t, run(blocks[3]+"kubectl get job shop"+sidecars), "["+injectedImage+"]")
	contains(t, run(strings.Join(blocks[4:], "")), "kubectl label namespace NAME")
}

func TestThePolicyInjectsAsTheCommandDoes(t *testing.T) {
	c := withPolicies(t)
	admin := c.Servers[0].Admin.CoreV1()
	certFile, keyFile := c.CA.Issue("xds-server").Write(cluster.Dir(t), "tls")
	followPodsPage(t, c, certFile, keyFile)

	// Each profile has a namespace that the policy covers, and one that it does not.
	for _, profile := range []string{"restricted", "privileged"} {
		for _, choice := range []string{"enabled", "disabled"} {
			name := profile + "-" + choice
			labels := map[string]string{"pod-security.kubernetes.io/enforce": profile, kube.Prefix + "inject": choice}
			must(admin.Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}}, metav1.CreateOptions{}))(t)
			for account, automount := range map[string]*bool{"default": nil, "tokenless": new(false)} {
				account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: account}, AutomountServiceAccountToken: automount}
				must(admin.ServiceAccounts(name).Create(t.Context(), account, metav1.CreateOptions{}))(t)
			}
		}
	}
	source := func(metadata, spec string) string {
		return strings.ReplaceAll("{apiVersion: v1, kind: Pod, metadata: {name: p, "+metadata+"}, spec: {"+spec+"}}", "apilb/", kube.Prefix)
	}
	dryRun := metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	// admit returns what an apiserver makes of a pod, without what differs each time.
	admit := func(t *testing.T, namespace, text string) (pod corev1.Pod) {
		t.Helper()
		cluster.Must(t, yaml.UnmarshalStrict([]byte(text), &pod))
		got := must(admin.Pods(namespace).Create(t.Context(), &pod, dryRun))(t)
		kept := must(yaml.Marshal(corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: got.Annotations}, Spec: got.Spec}))(t)
		pod = corev1.Pod{}
		cluster.Must(t, yaml.Unmarshal(regexp.MustCompile(`kube-api-access-\w+`).ReplaceAll(kept, []byte("kube-api-access")), &pod))
		return pod
	}
	inject := func(t *testing.T, text string, flags ...string) cluster.Result {
		return cluster.APILB(t, append([]string{"inject", "--image", injectedImage, "--xds-ca-file", certFile, cluster.File(t, "pod.yaml", []byte(text))}, flags...)...)
	}
	injected := func(pod corev1.Pod) bool {
		return len(pod.Spec.InitContainers) > 0 && pod.Spec.InitContainers[0].Image == injectedImage
	}
	const plain = "containers: [" + plainApp + "]"
	for _, namespace := range []string{"restricted-enabled", "privileged-enabled"} {
		cluster.Eventually(t, "the policy applies", func() error {
			// An apiserver that has yet to load the schemas for its policies answers with an error.
			pod := &corev1.Pod{}
			cluster.Must(t, yaml.Unmarshal([]byte(source("", plain)), pod))
			pod, err := admin.Pods(namespace).Create(t.Context(), pod, dryRun)
			return cluster.Expect(err == nil && injected(*pod), "a pod has no sidecar (%v)", err)
		})
	}

	const (
		gets = iota
		leftAlone
		refused
	)
	for name, test := range map[string]struct {
		metadata, spec string
		privileged     bool
		want           int
	}{
		"no security context": {spec: plain},
		"a user and a group":  {spec: plain + ", securityContext: {runAsUser: 1000680000, fsGroup: 7}"},
		"root":                {spec: "containers: [{name: app, image: app}], securityContext: {runAsUser: 0}", privileged: true},
		"all kinds of containers": {privileged: true, metadata: `annotations: {a: b, apilb/skip-containers: "skipped, also"}`, spec: `
  initContainers: [{name: first, image: app}, {name: also, image: app}, {name: logs, image: app, restartPolicy: Always}],
  containers: [
    {name: app, image: app, env: [{name: A, value: "$(B)"}, {name: C, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}], volumeMounts: [{name: own, mountPath: /own}]},
    {name: skipped, image: app},
    {name: variable, image: app, env: [{name: KUBERNETES_SERVICE_HOST, value: elsewhere}]},
    {name: folder, image: app, volumeMounts: [{name: own, mountPath: ` + accountFolder + `}]},
    {name: slash, image: app, volumeMounts: [{name: own, mountPath: ` + accountFolder + `/}]}],
  volumes: [{name: own, emptyDir: {}}]`},
		"the node's network":        {metadata: `annotations: {apilb/port: "17000"}`, spec: plain + ", hostNetwork: true", privileged: true},
		"opted in":                  {metadata: "annotations: {apilb/inject: enabled}", spec: plain},
		"opted out":                 {metadata: "annotations: {apilb/inject: disabled}", spec: plain, want: leftAlone},
		"every container skipped":   {metadata: "annotations: {apilb/skip-containers: app}", spec: plain, want: leftAlone},
		"xds-server":                {metadata: "labels: {app.kubernetes.io/name: xds-server}", spec: plain, want: leftAlone},
		"no token":                  {spec: plain + ", automountServiceAccountToken: false", want: leftAlone},
		"Windows":                   {spec: "containers: [{name: app, image: app}], os: {name: windows}", privileged: true, want: leftAlone},
		"the node's usual ports":    {spec: plain + ", hostNetwork: true", privileged: true, want: refused},
		"a port that is taken":      {spec: "containers: [{name: app, image: app, ports: [{containerPort: 7446}]}]", privileged: true, want: refused},
		"a port that is no number":  {metadata: "annotations: {apilb/port: high}", spec: plain, want: refused},
		"a port that is privileged": {metadata: `annotations: {apilb/port: "443"}`, spec: plain, want: refused},
		"a name that is taken":      {spec: plain + ", volumes: [{name: apilb-state, emptyDir: {}}]", want: refused},
	} {
		t.Run(name, func(t *testing.T) {
			profile, text := "restricted", source(test.metadata, test.spec)
			if test.privileged {
				profile = "privileged"
			}
			result := inject(t, text)
			if test.want == refused && (result.Code != 1 || result.Stdout != "") {
				t.Fatalf("the command gave %+v", result)
			}
			byCommand := text
			if test.want != refused {
				byCommand = result.OK(t)
			}
			want := admit(t, profile+"-disabled", byCommand)
			if injected(want) != (test.want == gets) {
				t.Fatalf("the command printed:\n%s", byCommand)
			}
			for how, text := range map[string]string{"the policy": text, "the command and then the policy": byCommand} {
				if got := admit(t, profile+"-enabled", text); !reflect.DeepEqual(want, got) {
					t.Errorf("the command (-) and %s (+) differ:\n%s", how, diff.Diff(want, got))
				}
			}
			if test.want == gets {
				contains(t, string(must(yaml.Marshal(want.Spec.InitContainers[0].VolumeMounts))(t)), accountFolder+"\n  name: kube-api-access\n")
				admit(t, profile+"-enabled", inject(t, text, "--envoy").OK(t))
			}
		})
	}

	t.Run("a ServiceAccount with no token", func(t *testing.T) {
		text := source("", plain+", serviceAccountName: tokenless")
		if injected(admit(t, "restricted-enabled", text)) {
			t.Error("the policy injected it")
		}
		for _, volume := range admit(t, "restricted-disabled", inject(t, text).OK(t)).Spec.Volumes {
			if volume.Projected != nil && slices.ContainsFunc(volume.Projected.Sources, func(source corev1.VolumeProjection) bool {
				return source.ServiceAccountToken != nil && source.ServiceAccountToken.Audience != "apilb"
			}) {
				t.Errorf("the command gave it a token for the apiserver, in %s", volume.Name)
			}
		}
	})
}

func TestThePolicysValues(t *testing.T) {
	const served = "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"
	certFile, keyFile := testpki.NewCA("xds").Write(cluster.Dir(t), "tls")
	both := cluster.File(t, "both.pem", append(must(os.ReadFile(keyFile))(t), must(os.ReadFile(certFile))(t)...))
	on := []string{"--set", "inject.enabled=true", "--api-versions", served, "--set-file", "inject.xdsCA=" + both}
	for want, flags := range map[string][]string{
		"does not serve MutatingAdmissionPolicy": on[:2],
		"--set-file inject.xdsCA=FILE":           on[:4],
		"xdsServers":                             append(slices.Clone(on), "--set", "inject.xdsServers={$(HOME):1}"),
	} {
		if result := helmTemplate(t, chartDir, flags...); result.Code == 0 || !strings.Contains(result.Stderr, want) {
			t.Errorf("%q gave exit code %d and %s", flags, result.Code, result.Stderr)
		}
	}
	text := helmTemplate(t, chartDir, append(on, "--set", "inject.xdsServers={10.96.0.9:18000},inject.apiserverEndpoints={[fd00::1]:6443},inject.resources.limits.memory=1Gi")...).OK(t)
	contains(t, text, "admissionregistration.k8s.io/v1\nkind: MutatingAdmissionPolicy\n", `"--xds-server=10.96.0.9:18000"`, `PORT),[fd00::1]:6443"`, `"memory": dyn("1Gi")`, "BEGIN CERTIFICATE")
	if strings.Contains(text, "PRIVATE KEY") {
		t.Error("the policy holds the key that was beside the CA")
	}
}

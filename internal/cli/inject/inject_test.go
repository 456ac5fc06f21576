package inject

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/cli/inject/manifest"
	"github.com/apilb/apilb/internal/kube"
)

var (
	proxy     = Config{Image: "apilb:1", XDSServers: []string{"xds-server.apilb-system.svc:18000"}, XDSServerName: "xds-server.apilb-system.svc", XDSCA: "a\nCA\n"}
	withEnvoy = Config{Envoy: true, Image: "envoy:1", XDSServers: proxy.XDSServers, XDSServerName: proxy.XDSServerName, XDSCA: proxy.XDSCA}
)

const app = "containers: [{name: app}]"

// podText writes a Pod, in which "apilb/" stands for the annotations' prefix.
func podText(metadata, spec string) string {
	return strings.ReplaceAll("apiVersion: v1\nkind: Pod\nmetadata: {name: p, "+metadata+"}\nspec: {"+spec+"}\n", "apilb/", kube.Prefix)
}

func mustEdit(t *testing.T, text string, config *Config) (out, notices string) {
	t.Helper()
	result, err := edit([]byte(text), config)
	if err != nil {
		t.Fatalf("%v, in\n%s", err, text)
	}
	return strings.Join(result.Documents, manifest.Separator), strings.Join(result.Notices, "\n")
}

func injectedPod(t *testing.T, text string, config Config) (pod corev1.Pod, notices string) {
	t.Helper()
	out, notices := mustEdit(t, text, &config)
	if err := yaml.UnmarshalStrict([]byte(out), &pod); err != nil {
		t.Fatalf("%v, in\n%s", err, out)
	}
	return pod, notices
}

// meaning is what kubectl reads in a document.
func meaning(t *testing.T, text string) string {
	t.Helper()
	converted, err := yaml.YAMLToJSON([]byte(text))
	if err != nil {
		t.Fatalf("%v, in\n%s", err, text)
	}
	return string(converted)
}

func TestEveryKindWithAPodTemplate(t *testing.T) {
	const template = "{template: {spec: {" + app + "}}}"
	for head, body := range map[string]string{
		"v1 Pod":                   "spec: {" + app + "}",
		"v1 PodTemplate":           "template: {spec: {" + app + "}}",
		"v1 ReplicationController": "spec: " + template,
		"apps/v1 DaemonSet":        "spec: " + template,
		"apps/v1 Deployment":       "spec: " + template,
		"apps/v1 ReplicaSet":       "spec: " + template,
		"apps/v1 StatefulSet":      "spec: " + template,
		"batch/v1 Job":             "spec: " + template,
		"batch/v1 CronJob":         "spec: {jobTemplate: {spec: " + template + "}}",
		"apps/v1 DeploymentList":   "items: [{spec: " + template + "}]",
		"v1 List":                  "items: [{apiVersion: v1, kind: Service}, {apiVersion: batch/v1, kind: Job, spec: " + template + "}]",
	} {
		version, kind, _ := strings.Cut(head, " ")
		text := fmt.Sprintf("apiVersion: %s\nkind: %s\n%s\n", version, kind, body)
		out, _ := mustEdit(t, text, &proxy)
		if undone, _ := mustEdit(t, out, nil); strings.Count(meaning(t, out), `"initContainers":[{`) != 1 || undone != text {
			t.Errorf("%s became\n%s\nand then\n%s", head, out, undone)
		}
	}

	custom := "apiVersion: batch.example/v1\nkind: Job\nspec:   " + template + "\n"
	if out, notices := mustEdit(t, custom, &proxy); out != custom || !strings.Contains(notices, "the chart's policy") {
		t.Errorf("a custom resource became\n%s\nwith the notices %q", out, notices)
	}
}

const commented = `# The operator.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: operator # its name
spec:
  template:
    metadata:
      annotations: # none yet
    spec:
      unknownField: {mode: 0644, choice: yes, version: '1.10'}
      hostAliases:
      - {ip: 127.0.0.1, hostnames: [kubernetes]}
      initContainers: null
      containers:
      # The main one.
      - name: manager
        env: [] # empty
        volumeMounts: ~
        args:
        - |
          two
            lines
      - name: own
        env:
        # Its own.
        - {name: KUBERNETES_SERVICE_HOST, value: 127.0.0.1}
        - {name: KUBERNETES_SERVICE_PORT, value: "7445"}
        - {name: KUBERNETES_SERVICE_PORT_HTTPS, value: "7445"}
      volumes:
      # Scratch space.
      - name: tmp
        emptyDir: {}
# The end.
`

func TestInjectingAgainReplacesAndUndoRestores(t *testing.T) {
	for _, order := range [][2]Config{{proxy, withEnvoy}, {withEnvoy, proxy}} {
		once, _ := mustEdit(t, commented, &order[0])
		if twice, _ := mustEdit(t, once, &order[0]); twice != once {
			t.Errorf("a second run turned\n%s\ninto\n%s", once, twice)
		}
		if undone, _ := mustEdit(t, once, nil); undone != commented {
			t.Errorf("undoing gave\n%s", undone)
		}
		other, _ := mustEdit(t, commented, &order[1])
		if replaced, _ := mustEdit(t, once, &order[1]); replaced != other {
			t.Errorf("changing the sidecar gave\n%s\nwant\n%s", replaced, other)
		}
		for line := range strings.Lines(commented) {
			if _, comment, found := strings.Cut(line, "#"); found && !strings.Contains(once, "#"+comment) {
				t.Errorf("the comment %q is not in\n%s", comment, once)
			}
		}
	}
}

func TestOptingOutRemovesTheSidecar(t *testing.T) {
	injected, _ := mustEdit(t, podText("annotations: {apilb/inject: enabled}", app), &proxy)
	if out, _ := mustEdit(t, strings.Replace(injected, "enabled", "disabled", 1), &proxy); meaning(t, out) != meaning(t, podText("annotations: {apilb/inject: disabled}", app)) {
		t.Errorf("got\n%s", out)
	}
}

func TestWhichContainersAreRedirected(t *testing.T) {
	pod, notices := injectedPod(t, podText("annotations: {apilb/skip-containers: 'skipped, '}", `
  initContainers: [{name: first}],
  containers: [{name: app, env: &shared [{name: A, value: b}]}, {name: skipped, env: *shared},
    {name: variable, env: [{name: KUBERNETES_SERVICE_PORT, value: "1"}]},
    {name: folder, volumeMounts: [{name: v, mountPath: /run/secrets/kubernetes.io/serviceaccount/token}]}]`), proxy)
	var redirected []string
	for _, c := range append(pod.Spec.InitContainers, pod.Spec.Containers...) {
		if len(c.Env) > 0 && c.Env[0].Name == hostVariable && c.VolumeMounts[0].MountPath == serviceAccountDir {
			redirected = append(redirected, c.Name)
		}
	}
	if !reflect.DeepEqual(redirected, []string{"first", "app"}) || pod.Spec.InitContainers[0].Name != sidecarName || len(pod.Spec.Containers[1].Env) != 1 {
		t.Errorf("redirected %q in %+v", redirected, pod.Spec)
	}
	if !strings.Contains(notices, `"variable" is left alone, since it sets KUBERNETES_SERVICE_PORT`) || !strings.Contains(notices, `"folder" is left alone, since it mounts`) {
		t.Errorf("the notices are %q", notices)
	}
}

func TestPodsThatAreLeftAlone(t *testing.T) {
	for want, text := range map[string]string{
		"inject: disabled":             podText("annotations: {apilb/inject: disabled}", app+", hostNetwork: true"),
		"xds-server":                   podText("labels: {app.kubernetes.io/name: xds-server}", app),
		"automountServiceAccountToken": podText("", app+", automountServiceAccountToken: no"),
		"Windows":                      podText("", app+", nodeSelector: {kubernetes.io/os: windows}"),
	} {
		if out, notices := mustEdit(t, text, &proxy); out != text || !strings.Contains(notices, want) {
			t.Errorf("%s: got\n%s\nwith the notices %q", want, out, notices)
		}
	}
}

func TestTheSidecarIsNeverRoot(t *testing.T) {
	for _, test := range []struct {
		config  Config
		context string
		named   bool
	}{{proxy, "", false}, {proxy, "runAsUser: 1000", false}, {proxy, "runAsUser: 0", true}, {withEnvoy, "", true}, {withEnvoy, "runAsUser: 1000", false}} {
		pod, _ := injectedPod(t, podText("", app+", securityContext: {"+test.context+"}"), test.config)
		if got := pod.Spec.InitContainers[0].SecurityContext; (got.RunAsUser != nil) != test.named || !*got.RunAsNonRoot {
			t.Errorf("%s with {%s}: got %v", test.config.Image, test.context, got)
		}
	}
}

func TestOnTheNodesNetworkTheSidecarStaysOnLoopback(t *testing.T) {
	text := podText(`annotations: {apilb/port: "17000"}`, app+", hostNetwork: true")
	for want, config := range map[string]Config{"--metrics-bind-address=127.0.0.1:17001": proxy, `{"address":"127.0.0.1","port_value":17001}`: withEnvoy} {
		pod, notices := injectedPod(t, text, config)
		sidecar := pod.Spec.InitContainers[0]
		if !strings.Contains(fmt.Sprint(sidecar.Args), want) || sidecar.StartupProbe.HTTPGet.Host != loopback || pod.Spec.Containers[0].Env[1].Value != "17000" {
			t.Errorf("got %+v", pod.Spec)
		}
		if !strings.Contains(notices, "dnsPolicy cannot resolve") {
			t.Errorf("the notices are %q", notices)
		}
	}
}

func TestRefusalsNameTheDocumentAndTheCause(t *testing.T) {
	for want, text := range map[string]string{
		"line 9: spec.hostNetwork makes the sidecar share":     podText("", app+", hostNetwork: true"),
		"line 9: spec.containers[0].ports[0] is port 7445":     podText("", "containers: [{name: app, ports: [{containerPort: 7445}]}]"),
		"must be a port from 1024 to 65534, and is \"65535\"":  podText(`annotations: {apilb/port: "65535"}`, app),
		"must be enabled or disabled, and is \"false\"":        podText(`annotations: {apilb/inject: "false"}`, app),
		"names \"ap\", which is none":                          podText("annotations: {apilb/skip-containers: ap}", app),
		"spec.containers[0] is named apilb-proxy":              podText("", "containers: [{name: apilb-proxy}]"),
		"spec.volumes[0] is named apilb-state":                 podText("", app+", volumes: [{name: apilb-state}]"),
		"spec.containers is missing":                           podText("", ""),
		"spec.containers must be a list":                       podText("", "containers: {name: app}"),
		"spec.containers[0].env must be a list":                podText("", "containers: [{name: app, env: {A: b}}]"),
		"spec.containers[0].env is given twice":                podText("", "containers: [{name: app, env: [], env: []}]"),
		"spec.containers[1] has no name":                       podText("", "containers: [{name: app}, null]"),
		"spec.hostNetwork must be true or false":               podText("", app+", hostNetwork: maybe"),
		"is not as apilb inject wrote it":                      podText("annotations: {apilb/sidecar: envoy, apilb/empty-fields: x}", app),
		"no effect there: move it to spec.template.metadata.a": "{apiVersion: batch/v1, kind: Job, metadata: {name: p, annotations: {" + injectAnnotation + ": disabled}}}",
	} {
		result, err := Inject([]byte(podText("", app)+"---\n"+text), proxy)
		if err == nil || !strings.HasPrefix(err.Error(), "document 2, ") || !strings.Contains(err.Error(), ` "p": `) || !strings.Contains(err.Error(), want) || result.Documents != nil {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzUndo(f *testing.F) {
	f.Add(commented)
	f.Add(podText("annotations: {}", app))
	f.Add(`{"apiVersion": "v1", "kind": "List", "items": [{"kind": "Pod", "spec": {"containers": [{"name": "on"}]}}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		result, err := Inject([]byte(text), proxy)
		if err != nil {
			return
		}
		for _, document := range result.Documents {
			again, _ := mustEdit(t, document, &proxy)
			if undone, _ := mustEdit(t, again, nil); !strings.Contains(text, sidecarName) && strings.Contains(undone, sidecarName) {
				t.Errorf("undoing left\n%s", undone)
			}
		}
	})
}

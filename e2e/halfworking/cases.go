package halfworking

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/remotecommand"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/webhook"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// Case is a fault, and a call that it breaks.
type Case struct {
	Name  string
	Fault cluster.Fault
	// Prepare makes what the call needs, in a cluster from StartWithDependencies.
	Prepare func(cluster.T, *cluster.Cluster) Workload
	// NewConnectionsOnly means that the fault spares those that are open.
	NewConnectionsOnly bool
	// Revokes means that a process denies what it allowed before. That is final for a client, which therefore waits for xds-server's word.
	Revokes bool
}

// Workload is one call, which each client repeats.
type Workload struct {
	call func(context.Context, *Caller) error
	// twice, if set, counts the calls that took effect again.
	twice func() int
	// check has the flags with which an operator would make xds-server try the same. It is empty if xds-server can tell unaided.
	check []string
	// holder, if set, is the client certificate that everyone uses in place of a token.
	holder *testpki.Pair
}

// The cases.
var (
	Webhook = Case{Name: "webhook", Fault: cluster.LoseWebhooks, Prepare: func(t cluster.T, c *cluster.Cluster) Workload {
		namespace := webhook.Allowing(t, c, registrationv1.Fail)
		w := Creates(t, c, namespace)
		w.check = checkCreate(t, "/api/v1/namespaces/"+namespace+"/configmaps", `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"check"}}`)
		return w
	}}
	Logs = Case{Name: "logs", Fault: cluster.LoseKubelets, Prepare: func(t cluster.T, c *cluster.Cluster) Workload {
		_, pod := runningPod(t, c)
		return Workload{call: get(pod + "/log"), check: checkRead(t, pod+"/log")}
	}}
	Exec = Case{Name: "exec", Fault: cluster.LoseKubelets, Prepare: func(t cluster.T, c *cluster.Cluster) Workload {
		k, pod := runningPod(t, c)
		return Workload{call: exec(pod), check: checkRead(t, pod+"/log"), twice: func() int { return int(k.Repeats.Load()) }}
	}}
	AggregatedAPI = Case{Name: "aggregated-api", Fault: cluster.LoseAggregatedAPIs, Prepare: func(t cluster.T, c *cluster.Cluster) Workload {
		api := c.AggregatedAPI(t)
		api.KeepAvailable(t)
		return Workload{call: get(api.Path)}
	}}
	Key = Case{Name: "key", Fault: cluster.LackKey, Prepare: func(t cluster.T, c *cluster.Cluster) Workload {
		namespace := c.Namespace(t)
		c.EncryptedSecret(t, namespace, "s")
		path := "/api/v1/namespaces/" + namespace + "/secrets/s"
		return Workload{call: get(path), check: checkRead(t, path)}
	}}
	Certificate = Case{Name: "certificate", Fault: cluster.ExpireCertificate, NewConnectionsOnly: true, Prepare: func(cluster.T, *cluster.Cluster) Workload {
		return Workload{call: get("/api/v1/namespaces/default")}
	}}
	Credentials = Case{Name: "credentials", Fault: cluster.RejectClientCertificates, Revokes: true, Prepare: func(_ cluster.T, c *cluster.Cluster) Workload {
		return Workload{call: get("/api/v1/namespaces/default"), holder: c.CA.Issue("tester")}
	}}
	// KMS breaks no call, since the servers have cached their keys. Only a balancer that reacts to /readyz can do harm.
	KMS = Case{Name: "kms", Fault: cluster.FailKMSStatus, Prepare: func(t cluster.T, c *cluster.Cluster) Workload {
		namespace := c.Namespace(t)
		cluster.Value(c.Servers[0].Admin.CoreV1().PodTemplates(namespace).Create(t.Context(), &corev1.PodTemplate{
			ObjectMeta: metav1.ObjectMeta{Name: "t"},
			Template:   corev1.PodTemplateSpec{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: "none"}}}},
		}, metav1.CreateOptions{}))(t)
		return Workload{call: get("/api/v1/namespaces/" + namespace + "/podtemplates/t")}
	}}
)

// Creates makes ConfigMaps with generated names, so that one applied twice would show.
func Creates(t cluster.T, c *cluster.Cluster, namespace string) Workload {
	return Workload{
		call: func(ctx context.Context, caller *Caller) error {
			object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "c-"}, Data: map[string]string{"token": rand.Text()}}
			_, err := caller.core.ConfigMaps(namespace).Create(ctx, object, metav1.CreateOptions{})
			return err
		},
		twice: func() int {
			stored := cluster.Value(c.Servers[0].Admin.CoreV1().ConfigMaps(namespace).List(t.Context(), metav1.ListOptions{}))(t).Items
			tokens := map[string]bool{}
			for _, object := range stored {
				tokens[object.Data["token"]] = true
			}
			return len(stored) - len(tokens)
		},
	}
}

func get(path string) func(context.Context, *Caller) error {
	return func(ctx context.Context, caller *Caller) error {
		return caller.core.RESTClient().Get().AbsPath(path).Do(ctx).Error()
	}
}

func runningPod(t cluster.T, c *cluster.Cluster) (k *cluster.Kubelet, path string) {
	k = c.Kubelet(t)
	k.Pod(t, "p", "", nil)
	return k, "/api/v1/namespaces/" + k.Namespace + "/pods/p"
}

// exec runs a command of its own each time, so that a repeat would show. Every other
// client uses WebSocket, since the apiserver words that failure differently from SPDY's.
func exec(pod string) func(context.Context, *Caller) error {
	return func(ctx context.Context, caller *Caller) error {
		url := caller.core.RESTClient().Post().AbsPath(pod, "exec").Param("command", rand.Text()).Param("stdout", "true").URL()
		executor, err := remotecommand.NewSPDYExecutor(caller.config, http.MethodPost, url)
		if caller.n%2 == 1 {
			executor, err = remotecommand.NewWebSocketExecutor(caller.config, http.MethodGet, url.String())
		}
		if err != nil {
			return fmt.Errorf("making an executor: %w", err)
		}
		return executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: io.Discard})
	}
}

func checkRead(t cluster.T, path string) []string { return check(t, fmt.Sprintf("get: %q", path)) }

func checkCreate(t cluster.T, path, object string) []string {
	return check(t, fmt.Sprintf("create: %q, object: %s", path, object))
}

func check(t cluster.T, fields string) []string {
	return []string{"--checks-file=" + cluster.File(t, "checks.yaml", fmt.Appendf(nil, "version: 1\nchecks:\n- {name: workload, %s}\n", fields))}
}

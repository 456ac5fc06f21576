package e2e

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
)

// gate is a webhook that can hold writes. Their server has then taken their bodies, and applied nothing.
type gate struct {
	t     *testing.T
	c     *cluster.Cluster
	calls atomic.Int64

	mu sync.Mutex
	// opened is nil unless writes are being caught.
	opened chan struct{}
	caught []*admissionv1.AdmissionRequest
}

// newGate sees the writes of a namespace's ConfigMaps and Leases, and of the status of any "things".
func newGate(t *testing.T, c *cluster.Cluster, namespace string) *gate {
	t.Helper()
	g := &gate{t: t, c: c}
	host, port := backend(t, c, "gate", g.admit)
	post(t, c, "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", namespace, fmt.Sprintf(`{"metadata":{"name":%q},"webhooks":[{
"name":"gate.example.com","sideEffects":"None","timeoutSeconds":30,"admissionReviewVersions":["v1"],"clientConfig":{"url":"https://%s:%s","caBundle":%q},
"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":%[1]q}},
"rules":[{"apiGroups":["*"],"apiVersions":["v1"],"operations":["*"],"resources":["configmaps","leases","things/status"]}]}]}`,
		namespace, host, port, base64.StdEncoding.EncodeToString(c.CA.Cert)))
	cluster.Eventually(t, "the first server calls the webhook", func() error {
		probe := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "probe"}}
		_, err := c.Servers[0].Admin.CoreV1().ConfigMaps(namespace).Create(t.Context(), probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return cluster.Expect(g.calls.Load() > 0, "it has not (%v)", err)
	})
	return g
}

func (g *gate) admit(w http.ResponseWriter, r *http.Request) {
	var review admissionv1.AdmissionReview
	err := json.NewDecoder(r.Body).Decode(&review)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	g.calls.Add(1)
	g.mu.Lock()
	opened := g.opened
	if opened != nil {
		g.caught = append(g.caught, review.Request)
	}
	g.mu.Unlock()
	if opened != nil {
		select {
		case <-opened:
		case <-g.t.Context().Done():
		}
	}
	review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
	_ = json.NewEncoder(w).Encode(review)
}

// catch calls send, which must not block, and returns once the first server has that many writes at the gate. They
// wait there until open is called. The other servers hang until resumeOthers is, so that no hedge can take a write away.
func (g *gate) catch(writes int, send func()) (open, resumeOthers func()) {
	g.t.Helper()
	var resumes []func()
	for _, s := range g.c.Servers[1:] {
		resumes = append(resumes, s.Hang())
	}
	opened := make(chan struct{})
	g.mu.Lock()
	g.opened, g.caught = opened, nil
	g.mu.Unlock()
	send()
	cluster.Eventually(g.t, "the writes are at the gate", func() error {
		g.mu.Lock()
		defer g.mu.Unlock()
		if len(g.caught) < writes {
			return fmt.Errorf("%d of %d are", len(g.caught), writes)
		}
		g.opened = nil
		return nil
	})
	return func() { close(opened) }, func() {
		for _, resume := range resumes {
			resume()
		}
	}
}

// awaitApplied waits until the object of each update or delete that was caught has changed.
func (g *gate) awaitApplied() {
	g.t.Helper()
	g.mu.Lock()
	caught := slices.Clone(g.caught)
	g.mu.Unlock()
	for _, write := range caught {
		where := path.Join("/apis", write.Resource.Group, "v1")
		if write.Resource.Group == "" {
			where = "/api/v1"
		}
		if write.Namespace != "" {
			where = path.Join(where, "namespaces", write.Namespace)
		}
		var old metav1.PartialObjectMetadata
		cluster.Must(g.t, json.Unmarshal(write.OldObject.Raw, &old))
		cluster.Eventually(g.t, write.Name+" is applied", func() error {
			text, err := g.c.Servers[0].Admin.Discovery().RESTClient().Get().AbsPath(where, write.Resource.Resource, write.Name).
				SetHeader("Accept", "application/json").DoRaw(g.t.Context())
			if apierrors.IsNotFound(err) && write.Operation == admissionv1.Delete {
				return nil
			}
			cluster.Must(g.t, err)
			var now metav1.PartialObjectMetadata
			cluster.Must(g.t, json.Unmarshal(text, &now))
			return cluster.Expect(now.ResourceVersion != old.ResourceVersion, "it is as it was")
		})
	}
}

// Package webhook makes writes that wait a long time for admission, and counts those that fail.
package webhook

import (
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/e2e/cluster"
)

// Delay is how long a create waits.
const Delay = 3 * time.Second

// Slow returns a namespace in which every server makes the create of a Secret wait.
func Slow(t cluster.T, c *cluster.Cluster) (namespace string) {
	t.Helper()
	namespace, address := c.Namespace(t), cluster.Address(cluster.IP(6))
	server := &httptest.Server{
		Listener: cluster.Value((&net.ListenConfig{}).Listen(t.Context(), "tcp", address))(t), TLS: c.CA.Config(c.CA.Issue("webhook", cluster.IP(6))),
		Config: &http.Server{Handler: http.HandlerFunc(admit), ReadHeaderTimeout: cluster.Patience, ErrorLog: log.New(io.Discard, "", 0)},
	}
	server.StartTLS()
	t.Cleanup(server.Close)
	// It matches only this namespace, so it can stay.
	_, err := c.Servers[0].Admin.AdmissionregistrationV1().ValidatingWebhookConfigurations().Create(t.Context(), &registrationv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: namespace},
		Webhooks: []registrationv1.ValidatingWebhook{{
			Name: "slow.example.com", SideEffects: new(registrationv1.SideEffectClassNone), AdmissionReviewVersions: []string{"v1"},
			ClientConfig:      registrationv1.WebhookClientConfig{URL: new("https://" + address), CABundle: c.CA.Cert},
			NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: namespace}},
			Rules: []registrationv1.RuleWithOperations{{
				Operations: []registrationv1.OperationType{registrationv1.Create},
				Rule:       registrationv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"secrets"}},
			}},
		}},
	}, metav1.CreateOptions{})
	cluster.Must(t, err)
	for _, s := range c.Servers {
		cluster.Eventually(t, s.Name+" asks the webhook", func() error {
			_, err := s.Admin.CoreV1().Secrets(namespace).Create(t.Context(), secret(), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
			return cluster.Expect(err != nil && strings.Contains(err.Error(), "denied"), "got %v", err)
		})
	}
	return namespace
}

// admit denies a dry run at once, and allows anything else late.
func admit(w http.ResponseWriter, r *http.Request) {
	var review admissionv1.AdmissionReview
	if json.NewDecoder(r.Body).Decode(&review) != nil {
		return
	}
	review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: !*review.Request.DryRun}
	if review.Response.Allowed {
		time.Sleep(Delay)
	}
	_ = json.NewEncoder(w).Encode(review)
}

func secret() *corev1.Secret {
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{GenerateName: "s-"}}
}

// Writers are clients that each create one Secret after another, a second apart.
type Writers struct {
	// Done counts the creates that have returned.
	Done atomic.Int64

	running  sync.WaitGroup
	stopped  atomic.Bool
	mu       sync.Mutex
	failures []error
}

// Write starts a writer for each client, spread over one round.
func Write(t cluster.T, namespace string, clients ...kubernetes.Interface) *Writers {
	w := &Writers{}
	t.Cleanup(func() { w.Stop() })
	for n, client := range clients {
		w.running.Go(func() {
			time.Sleep((Delay + time.Second) * time.Duration(n) / time.Duration(len(clients)))
			for ; !w.stopped.Load(); time.Sleep(time.Second) {
				_, err := client.CoreV1().Secrets(namespace).Create(t.Context(), secret(), metav1.CreateOptions{})
				w.Done.Add(1)
				if err != nil {
					w.mu.Lock()
					w.failures = append(w.failures, err)
					w.mu.Unlock()
				}
			}
		})
	}
	return w
}

// Stop waits for the creates in flight, and returns the errors of all that failed.
func (w *Writers) Stop() []error {
	w.stopped.Store(true)
	w.running.Wait()
	return w.failures
}

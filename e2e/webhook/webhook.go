// Package webhook runs validating admission webhooks, each for a namespace of its own.
package webhook

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
)

// canary names the object that every webhook denies at once, which shows that a server has begun to ask it.
const canary = "canary"

// Allowing returns a namespace in which a webhook allows the create of a ConfigMap. The policy says what a server does that cannot ask.
func Allowing(t cluster.T, c *cluster.Cluster, policy registrationv1.FailurePolicyType) (namespace string) {
	t.Helper()
	return register(t, c, "allow", "configmaps", policy, func() bool { return true })
}

// Denying is Allowing with a webhook that denies.
func Denying(t cluster.T, c *cluster.Cluster, policy registrationv1.FailurePolicyType) (namespace string) {
	t.Helper()
	return register(t, c, "deny", "configmaps", policy, func() bool { return false })
}

// register starts a webhook for the creates of a core resource, and waits until every server asks it.
func register(t cluster.T, c *cluster.Cluster, name, resource string, policy registrationv1.FailurePolicyType, allow func() bool) (namespace string) {
	t.Helper()
	namespace, address := c.Namespace(t), cluster.Address(cluster.WebhookIP())
	c.ServeTLS(t, address, admit(allow), cluster.WebhookIP())
	// It matches only this namespace, so it can stay.
	_, err := c.Servers[0].Admin.AdmissionregistrationV1().ValidatingWebhookConfigurations().Create(t.Context(), &registrationv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: namespace},
		Webhooks: []registrationv1.ValidatingWebhook{{
			Name: name + ".example.com", SideEffects: new(registrationv1.SideEffectClassNone), AdmissionReviewVersions: []string{"v1"}, FailurePolicy: &policy,
			ClientConfig:      registrationv1.WebhookClientConfig{URL: new("https://" + address), CABundle: c.CA.Cert},
			NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: namespace}},
			Rules: []registrationv1.RuleWithOperations{{
				Operations: []registrationv1.OperationType{registrationv1.Create},
				Rule:       registrationv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{resource}},
			}},
		}},
	}, metav1.CreateOptions{})
	cluster.Must(t, err)
	for _, s := range c.Servers {
		cluster.Eventually(t, s.Name+" asks the webhook", func() error {
			err := s.Admin.CoreV1().RESTClient().Post().Namespace(namespace).Resource(resource).Param("dryRun", metav1.DryRunAll).
				SetHeader("Content-Type", "application/json").Body(fmt.Appendf(nil, `{"metadata":{"name":%q}}`, canary)).Do(t.Context()).Error()
			return cluster.Expect(err != nil && strings.Contains(err.Error(), "denied"), "got %v", err)
		})
	}
	return namespace
}

func admit(allow func() bool) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if json.NewDecoder(r.Body).Decode(&review) != nil {
			return
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: review.Request.Name != canary && allow()}
		_ = json.NewEncoder(w).Encode(review)
	}
}

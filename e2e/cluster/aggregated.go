package cluster

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"
)

const apiServices = "/apis/apiregistration.k8s.io/v1/apiservices/"

func aggregatedIP() string { return IP(8) }

// AggregatedAPI stands in for an extension apiserver such as metrics-server. It serves discovery, and an empty list of gauges.
type AggregatedAPI struct {
	// Group is its API group, whose one version is v1, and Path that of its list.
	Group, Path string

	cluster *Cluster
}

// AggregatedAPI registers one until the test ends, and waits until every server passes requests on to it.
func (c *Cluster) AggregatedAPI(t T) *AggregatedAPI {
	t.Helper()
	namespace, address, admin := c.Namespace(t), Address(aggregatedIP()), c.Servers[0].Admin
	a := &AggregatedAPI{Group: namespace + ".example.com", cluster: c}
	a.Path = "/apis/" + a.Group + "/v1/gauges"
	c.ServeTLS(t, address, a.routes(), "api."+namespace+".svc")
	Value(admin.CoreV1().Services(namespace).Create(t.Context(), &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "api"},
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: aggregatedIP()},
	}, metav1.CreateOptions{}))(t)
	registration := Value(yaml.Marshal(map[string]any{
		"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": map[string]any{"name": a.name()},
		"spec": map[string]any{
			"group": a.Group, "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100, "caBundle": c.CA.Cert,
			"service": map[string]any{"namespace": namespace, "name": "api", "port": netip.MustParseAddrPort(address).Port()},
		},
	}))(t)
	client := admin.Discovery().RESTClient()
	Must(t, client.Post().AbsPath(apiServices).SetHeader("Content-Type", "application/yaml").Body(registration).Do(t.Context()).Error())
	// An API that is registered and gone would spoil discovery for later tests.
	t.Cleanup(func() { Must(t, client.Delete().AbsPath(apiServices, a.name()).Do(context.Background()).Error()) })
	for _, s := range c.Servers {
		s.Await(t, "serves "+a.Group, func() error { return s.Admin.Discovery().RESTClient().Get().AbsPath(a.Path).Do(t.Context()).Error() })
	}
	return a
}

func (a *AggregatedAPI) name() string { return "v1." + a.Group }

func (a *AggregatedAPI) routes() http.Handler {
	mux := http.NewServeMux()
	serve := func(path, format string) {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, format, a.Group+"/v1")
		})
	}
	serve("/apis/"+a.Group+"/v1", `{"kind":"APIResourceList","apiVersion":"v1","groupVersion":%q,`+
		`"resources":[{"name":"gauges","singularName":"gauge","namespaced":false,"kind":"Gauge","verbs":["list"]}]}`)
	serve(a.Path, `{"kind":"GaugeList","apiVersion":%q,"metadata":{},"items":[]}`)
	return mux
}

// KeepAvailable lets no server mark the APIService unavailable. All servers write that one condition, and all obey
// it. So within 30 s of one losing its way, they start to overwrite each other, and the sound ones answer 503 part of the time.
func (a *AggregatedAPI) KeepAvailable(t T) {
	t.Helper()
	policies, meta := a.cluster.Servers[0].Admin.AdmissionregistrationV1(), metav1.ObjectMeta{Name: a.Group}
	Value(policies.ValidatingAdmissionPolicies().Create(t.Context(), &registrationv1.ValidatingAdmissionPolicy{
		ObjectMeta: meta,
		Spec: registrationv1.ValidatingAdmissionPolicySpec{
			MatchConstraints: &registrationv1.MatchResources{ResourceRules: []registrationv1.NamedRuleWithOperations{{
				ResourceNames: []string{a.name()},
				RuleWithOperations: registrationv1.RuleWithOperations{
					Operations: []registrationv1.OperationType{registrationv1.Update},
					Rule:       registrationv1.Rule{APIGroups: []string{"apiregistration.k8s.io"}, APIVersions: []string{"v1"}, Resources: []string{"apiservices/status"}},
				},
			}}},
			Validations: []registrationv1.Validation{{Expression: "object.status.conditions.all(c, c.status == 'True')", Reason: new(metav1.StatusReasonForbidden)}},
		},
	}, metav1.CreateOptions{}))(t)
	Value(policies.ValidatingAdmissionPolicyBindings().Create(t.Context(), &registrationv1.ValidatingAdmissionPolicyBinding{
		ObjectMeta: meta,
		Spec:       registrationv1.ValidatingAdmissionPolicyBindingSpec{PolicyName: a.Group, ValidationActions: []registrationv1.ValidationAction{registrationv1.Deny}},
	}, metav1.CreateOptions{}))(t)
	for _, s := range a.cluster.Servers {
		s.Await(t, "keeps "+a.Group+" available", func() error {
			err := s.Admin.Discovery().RESTClient().Patch(types.MergePatchType).AbsPath(apiServices, a.name(), "status").Param("dryRun", metav1.DryRunAll).
				Body([]byte(`{"status":{"conditions":[{"type":"Available","status":"False"}]}}`)).Do(t.Context()).Error()
			return Expect(apierrors.IsForbidden(err), "got %v", err)
		})
	}
}

package check

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

var ca = testpki.NewCA("ca")

// cluster is two apiservers and two replicas. Its zero value has nothing wrong.
type cluster struct {
	denied, policy, rejection string
	// These apply to the second apiserver.
	name, version    string
	unready, rejects bool
	// These are what the second replica says.
	queued, rejected, lacksGroup bool
	problem                      apilbv1.ProblemKind
	shared                       bool
	// restricted is whether the second replica withholds its clients, of which behind are not up to date.
	restricted bool
	behind     uint32
}

func (c cluster) apiserver(t *testing.T) string {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch {
		case c.rejects && r.Header.Get("Authorization") != "":
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/version":
			fmt.Fprintf(w, `{"gitVersion": %q}`, cmp.Or(c.version, "v1.34.3"))
		case r.Method == http.MethodPost:
			var review authorizationv1.SelfSubjectAccessReview
			_ = json.NewDecoder(r.Body).Decode(&review)
			review.Status.Allowed = review.Spec.ResourceAttributes.Verb+" "+review.Spec.ResourceAttributes.Resource != c.denied
			_ = json.NewEncoder(w).Encode(review)
		case strings.HasSuffix(r.URL.Path, policy.Name):
			_ = json.NewEncoder(w).Encode(corev1.ConfigMap{Data: map[string]string{policy.Key: cmp.Or(c.policy, "version: 1")}})
		case c.unready:
			http.Error(w, "[-]etcd failed: reason withheld\nreadyz check failed", http.StatusInternalServerError)
		default:
			fmt.Fprint(w, "ok")
		}
	}))
	server.TLS = ca.Config(ca.Issue("apiserver", cmp.Or(c.name, trust.SharedName)))
	server.StartTLS()
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

type replica struct {
	apilbv1grpc.UnimplementedStatusServiceServer
	status *apilbv1.GetStatusResponse
}

func (r replica) GetStatus(context.Context, *apilbv1.GetStatusRequest) (*apilbv1.GetStatusResponse, error) {
	return r.status, nil
}

func (c cluster) check(t *testing.T) []Result {
	first, second := cluster{denied: c.denied, policy: c.policy}.apiserver(t), c.apiserver(t)
	config := &rest.Config{
		Host: "https://" + first, QPS: -1, BearerToken: "token", ContentConfig: rest.ContentConfig{ContentType: "application/json"},
		TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert, ServerName: trust.SharedName},
	}
	checker := Checker{Client: kubernetes.NewForConfigOrDie(config), Config: config, Namespace: "ours"}
	for _, instance := range []string{"a", "b"} {
		status := &apilbv1.GetStatusResponse{
			Instance: instance, Clients: []*apilbv1.ClientStatus{{Rejection: c.rejection}},
			Servers: []*apilbv1.ServerStatus{{Name: "first", Address: first}, {Name: "second", Address: second}},
		}
		if instance == "b" {
			status.ProbeExempt, status.Restricted, status.StaleClientCount = new(!c.queued), c.restricted, c.behind
			if c.problem != 0 {
				status.Servers[1].Problems = []*apilbv1.Problem{{Kind: c.problem, Detail: "cannot do that", Shared: c.shared}}
			}
			if c.lacksGroup {
				status.Servers[1].Differences = []*apilbv1.Difference{{Kind: apilbv1.DifferenceKind_DIFFERENCE_KIND_API_GROUPS, Detail: "does not serve batch/v1"}}
			}
			if c.rejected {
				status.Servers[1].Differences = []*apilbv1.Difference{{Kind: apilbv1.DifferenceKind_DIFFERENCE_KIND_CREDENTIALS, Detail: "rejects the replica"}}
			}
		}
		hostPort, _, _ := testxds.Serve(t, func(g *grpc.Server) { apilbv1grpc.RegisterStatusServiceServer(g, replica{status: status}) })
		checker.XDS.Servers = append(checker.XDS.Servers, bootstrap.Server{Address: hostPort})
	}
	return checker.Run(t.Context())
}

func TestEachFaultGivesOneFinding(t *testing.T) {
	for c, want := range map[cluster]struct {
		outcome Outcome
		text    string
	}{
		{}:                           {},
		{denied: "watch configmaps"}: {Fail, "denies [watch] on configmaps"},
		{denied: "list nodes"}:       {Warn, "denies [list] on nodes"},
		{policy: "version: 9"}:       {Fail, "kubectl -n ours edit configmap"},
		{rejection: "too new"}:       {Warn, "too new"},
		{name: "other.example"}:      {Fail, "reissue its certificate"},
		{unready: true}:              {Warn, "etcd"},
		{version: "v1.33.4"}:         {Warn, "runs v1.33.4"},
		{rejects: true}:              {Fail, "rejects this user's credentials"},
		{rejected: true}:             {Fail, "rejects the replica"},
		{queued: true}:               {Warn, "flowschema.yaml"},
		{lacksGroup: true}:           {Warn, "does not serve batch/v1"},

		{restricted: true}:                      {},
		{restricted: true, behind: 2}:           {Warn, "2 have not accepted the newest update, and you may not list them"},
		{denied: "create subjectaccessreviews"}: {Warn, "denies [create] on subjectaccessreviews"},

		{problem: apilbv1.ProblemKind_PROBLEM_KIND_AGGREGATED_API}:               {Fail, "cannot do that"},
		{problem: apilbv1.ProblemKind_PROBLEM_KIND_AGGREGATED_API, shared: true}: {Warn, "the pods of its Service"},
		{problem: apilbv1.ProblemKind_PROBLEM_KIND_ETCD_FULL, shared: true}:      {Fail, "alarm disarm"},
		{problem: apilbv1.ProblemKind_PROBLEM_KIND_REPORTED}:                     {Warn, "cannot do that"},
		{problem: 99}: {Warn, "upgrade apilb"},
	} {
		found := slices.DeleteFunc(c.check(t), func(r Result) bool { return r.Outcome == Pass })
		if len(found) != min(len(want.text), 1) || len(found) == 1 && (found[0].Outcome != want.outcome || !strings.Contains(found[0].Cause+found[0].Remedy, want.text)) {
			t.Errorf("%+v: got %+v, want %+v", c, found, want)
		}
	}
}

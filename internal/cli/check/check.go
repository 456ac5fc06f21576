// Package check finds what will go wrong with apilb in a cluster, and names the remedy.
package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/server/survey"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const dialTimeout = 3 * time.Second

// Outcome is how a check ended.
type Outcome string

// The outcomes. A warning leaves apilb working, with less than it promises.
const (
	Pass Outcome = "pass"
	Warn Outcome = "warn"
	Fail Outcome = "fail"
)

// Result is one finding.
type Result struct {
	// Name says what should be so.
	Name    string  `json:"name"`
	Outcome Outcome `json:"outcome"`
	Cause   string  `json:"cause,omitempty"`
	Remedy  string  `json:"remedy,omitempty"`
}

// Checker is configured by its fields, and runs once.
type Checker struct {
	Client     kubernetes.Interface
	Config     *rest.Config
	XDS        bootstrap.Config
	AddressMap address.Map
	Namespace  string
	// Permit, if set, returns why the credentials of Config must not go to the apiservers directly.
	Permit func(context.Context, []snapshot.Member) error

	results []Result
}

// expect records a pass if problem is nil, and reports whether it was.
func (c *Checker) expect(name string, problem error, otherwise Outcome, remedy string) bool {
	r := Result{Name: name, Outcome: Pass}
	if problem != nil {
		r.Outcome, r.Cause, r.Remedy = otherwise, problem.Error(), remedy
	}
	c.results = append(c.results, r)
	return problem == nil
}

// Run makes all the checks that it can.
func (c *Checker) Run(ctx context.Context) []Result {
	servers := c.controlPlane(ctx)
	err := c.Client.Discovery().RESTClient().Get().AbsPath("/version").Do(ctx).Error()
	reached := c.expect("the kubeconfig reaches the cluster", err, Fail, cmp.Or(kube.Remedy(err), "check the kubeconfig's server and credentials"))
	if reached && len(servers) == 0 {
		servers = c.slice(ctx)
	}
	if len(servers) == 1 {
		c.expect("there are several apiservers", errors.New("there is one"), Warn, "add control-plane nodes; with one there is nowhere to fail over to")
	}
	var answers func() []answer
	config, permitted := c.Config, c.mayAsk(ctx, servers)
	if !permitted {
		// A wrong address or certificate shows without credentials too, and may be why there is no evidence.
		config = rest.AnonymousClientConfig(config)
	}
	direct, err := health.NewDirect(config)
	if c.expect("the kubeconfig verifies TLS", err, Fail, "give the cluster a certificate-authority, and remove insecure-skip-tls-verify") {
		answers = c.askAll(ctx, direct, servers)
	}
	if reached {
		c.permissions(ctx)
		c.policy(ctx, servers)
	}
	if answers != nil {
		addresses := c.servers(direct, servers, answers())
		c.anonymous(ctx, addresses)
		if permitted {
			c.alike(survey.Take(ctx, direct, addresses), addresses, servers)
		}
	}
	c.problems(servers)
	return c.results
}

// mayAsk reports whether the credentials may go to each apiserver, past the kubeconfig's own server.
func (c *Checker) mayAsk(ctx context.Context, servers []*apilbv1.ServerStatus) bool {
	if c.Permit == nil || len(servers) == 0 {
		return true
	}
	var members []snapshot.Member
	for _, s := range servers {
		members = append(members, snapshot.Member{Address: s.GetAddress()})
	}
	err := c.Permit(ctx, members)
	return err == nil || c.expect("the apiservers may be compared, with these credentials", err, Warn,
		"use a kubeconfig that names an apiserver; or, to send these credentials past a gateway, name an xds-server with --xds-server")
}

// controlPlane returns the apiservers that xds-server knows, with those that it has lost.
func (c *Checker) controlPlane(ctx context.Context) []*apilbv1.ServerStatus {
	view, err := fleet.Ask(ctx, c.XDS, 1)
	remedy := "start xds-server, or say where it is with --xds-server and give its credentials with the other --xds flags"
	// gRPC chooses a proxy as net/http does.
	if proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: &url.URL{Scheme: "https", Host: c.XDS.Servers[0].Address}}); proxy != nil {
		remedy = "it is asked through the proxy " + proxy.Host + ", from HTTPS_PROXY: list it in NO_PROXY; or else " + remedy
	}
	if !c.expect("xds-server answers", err, Fail, remedy) {
		return nil
	}
	if len(view.Replicas) == 1 && len(view.Unreached) == 0 {
		view.Unreached = []error{errors.New("only one replica is known")}
	}
	c.expect("xds-server has a spare replica", errors.Join(view.Unreached...), Warn,
		"run one on each control-plane node, with an --advertise-address that clients can reach")
	if len(view.Status.GetServers()) == 0 {
		err = errors.New("it has found none")
	}
	c.expect("xds-server has found the apiservers", err, Fail, "read its log, and check its --discovery")
	c.probe(view.Replicas)
	var rejections []error
	for _, client := range view.Status.GetClients() {
		if client.GetRejection() != "" {
			rejections = append(rejections, fmt.Errorf("%s: %s", client.GetId(), client.GetRejection()))
		}
	}
	remedy = "see apilb status, and check the client's version"
	// A client that rejects an update is not up to date, so with none behind there is nothing to miss.
	if behind := view.Status.GetStaleClientCount(); view.Status.GetRestricted() && behind > 0 {
		rejections = append(rejections, fmt.Errorf("%d have not accepted the newest update, and you may not list them", behind))
		remedy = "run this again; if it lasts, see apilb status, which says how to get the right"
	}
	c.expect("clients accept what xds-server sends", errors.Join(rejections...), Warn, remedy)
	return slices.Concat(view.Status.GetServers(), view.Status.GetLostServers())
}

func (c *Checker) permissions(ctx context.Context) {
	for _, need := range []struct {
		what       string
		attributes authorizationv1.ResourceAttributes
		verbs      []string
		otherwise  Outcome
	}{
		{"the kubernetes EndpointSlice", authorizationv1.ResourceAttributes{
			Group: "discovery.k8s.io", Resource: "endpointslices", Namespace: metav1.NamespaceDefault, Name: discovery.SliceName,
		}, []string{"get", "list", "watch"}, Fail},
		{"the policy ConfigMap", authorizationv1.ResourceAttributes{Resource: "configmaps", Namespace: c.Namespace, Name: policy.Name}, []string{"list", "watch"}, Fail},
		{"Leases, for replicas", authorizationv1.ResourceAttributes{
			Group: "coordination.k8s.io", Resource: "leases", Namespace: c.Namespace,
		}, []string{"get", "list", "watch", "create", "update", "delete"}, Warn},
		{"TokenReviews, for --token-audience", authorizationv1.ResourceAttributes{Group: "authentication.k8s.io", Resource: "tokenreviews"}, []string{"create"}, Warn},
		{"SubjectAccessReviews, to show the clients and the history", authorizationv1.ResourceAttributes{
			Group: "authorization.k8s.io", Resource: "subjectaccessreviews",
		}, []string{"create"}, Warn},
		{"Nodes, for local affinity", authorizationv1.ResourceAttributes{Resource: "nodes"}, []string{"list", "watch"}, Warn},
		{"APIServices, to check aggregated APIs", authorizationv1.ResourceAttributes{
			Group: "apiregistration.k8s.io", Resource: "apiservices",
		}, []string{"list", "watch"}, Warn},
	} {
		var problem error
		denied := slices.DeleteFunc(need.verbs, func(verb string) bool {
			need.attributes.Verb = verb
			review, err := c.Client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx,
				&authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &need.attributes}}, metav1.CreateOptions{})
			problem = cmp.Or(problem, err)
			return err != nil || review.Status.Allowed
		})
		if len(denied) > 0 {
			problem = fmt.Errorf("RBAC denies %v on %s", denied, need.attributes.Resource)
		}
		c.expect("this user may use "+need.what, problem, need.otherwise,
			cmp.Or(kube.Remedy(problem), "bind the roles in deploy/base/rbac.yaml to the user that xds-server runs as; from a client's account, ignore this"))
	}
}

// policy also marks the servers that it drains, which xds-server may not have told.
func (c *Checker) policy(ctx context.Context, servers []*apilbv1.ServerStatus) {
	var p policy.Policy
	cm, err := c.Client.CoreV1().ConfigMaps(c.Namespace).Get(ctx, policy.Name, metav1.GetOptions{})
	if err == nil {
		p, err = policy.FromConfigMap(cm)
	} else if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return
	}
	edit := fmt.Sprintf("kubectl -n %s edit configmap %s", c.Namespace, policy.Name)
	if !c.expect("the policy is valid", err, Fail, cmp.Or(kube.Remedy(err), edit)) {
		return
	}
	nodes := map[string]string{}
	for _, s := range servers {
		_, drained := p.For(s.GetName(), s.GetNode())
		s.Draining, nodes[s.GetName()] = s.GetDraining() || drained, s.GetNode()
	}
	if unmatched := p.Unmatched(nodes); len(unmatched) > 0 {
		c.expect("the policy names known servers", errors.New(strings.Join(unmatched, "; ")), Warn, edit)
	}
}

func (c *Checker) slice(ctx context.Context) (servers []*apilbv1.ServerStatus) {
	members, err := discovery.Published(ctx, c.Client)
	c.expect("the apiservers publish themselves", err, Warn, cmp.Or(kube.Remedy(err), "if they cannot, run xds-server with --discovery set to lease, static or dns"))
	for _, m := range members {
		servers = append(servers, &apilbv1.ServerStatus{Name: m.Address, Address: m.Address, Node: m.Node})
	}
	return servers
}

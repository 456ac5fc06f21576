package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/deploy"
)

// clusterObjects returns what the nodes' xds-servers need in the cluster. These are the objects of deploy/base, under
// names of their own, so that the base or the chart can come and go. Only the namespace is shared, since the policy is there.
func clusterObjects() (objects []*unstructured.Unstructured) {
	for _, name := range []string{"namespace", "rbac", "flowschema"} {
		text, _ := deploy.Files.ReadFile("base/" + name + ".yaml") // It is embedded, and a test decodes all of it.
		documents := yaml.NewYAMLToJSONDecoder(strings.NewReader(string(text)))
		for o := new(unstructured.Unstructured); documents.Decode(o) == nil; o = new(unstructured.Unstructured) {
			if adapt(o) {
				objects = append(objects, o)
			}
		}
	}
	return objects
}

// adapt makes an object of the base the nodes' own, and reports whether they need it. They need nothing that is for a ServiceAccount.
func adapt(o *unstructured.Unstructured) (needed bool) {
	ownName := func(name any) string { return "apilb-node-" + strings.TrimPrefix(name.(string), "apilb-") }
	keepUsers := func(holder map[string]any) bool {
		users := slices.DeleteFunc(holder["subjects"].([]any), func(subject any) bool { return subject.(map[string]any)["kind"] != rbacv1.UserKind })
		holder["subjects"] = users
		return len(users) > 0
	}
	switch o.GetKind() {
	case "Namespace":
		return true
	case "ServiceAccount":
		return false
	case "RoleBinding", "ClusterRoleBinding":
		role := o.Object["roleRef"].(map[string]any)
		role["name"] = ownName(role["name"])
		if !keepUsers(o.Object) {
			return false
		}
	case "FlowSchema":
		for _, rule := range o.Object["spec"].(map[string]any)["rules"].([]any) {
			keepUsers(rule.(map[string]any))
		}
	}
	o.SetName(ownName(o.GetName()))
	return true
}

// grantRoles applies them for each version of them and each cluster, at each install, and again from time to time, since they may be deleted.
func (p *pass) grantRoles(ctx context.Context) error {
	objects := clusterObjects()
	ca, err := p.read(clusterCA)
	if err != nil {
		return err
	}
	parts := []string{string(ca)}
	for _, o := range objects {
		parts = append(parts, fmt.Sprint(o.Object))
	}
	want := digest(parts...)
	switch news := p.record.Roles != want || p.installing; {
	case !news && !p.rechecking, news && !p.announce("apply xds-server's namespace, roles and FlowSchema"):
		return nil
	}
	p.record.Roles = ""
	if err := p.apply(ctx, objects); err != nil {
		return fmt.Errorf("cannot grant xds-server its roles yet, with %s: %w", adminConf, err)
	}
	p.record.Roles = want
	return p.save()
}

func (p *pass) apply(ctx context.Context, objects []*unstructured.Unstructured) error {
	config, err := p.localAdmin()
	if err != nil {
		return err
	}
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return err
	}
	const manager = "apilb-node"
	var refusals []error
	for _, o := range objects {
		resource, _ := meta.UnsafeGuessKindToResource(o.GroupVersionKind())
		of := client.Resource(resource).Namespace(o.GetNamespace())
		if o.GetKind() != "Namespace" {
			_, err = of.Apply(ctx, o.GetName(), o, metav1.ApplyOptions{FieldManager: manager, Force: true})
		} else if _, err = of.Get(ctx, o.GetName(), metav1.GetOptions{}); apierrors.IsNotFound(err) {
			// One that exists is left as its owner wants it.
			_, err = of.Create(ctx, o, metav1.CreateOptions{FieldManager: manager})
		}
		// A namespace that is being deleted refuses its own objects, and must not hold up the others.
		if _, refused := errors.AsType[*apierrors.StatusError](err); err != nil && !refused {
			return err
		} else if refused && !apierrors.IsAlreadyExists(err) {
			refusals = append(refusals, err)
		}
	}
	if len(refusals) > 0 {
		return refusals[0]
	}
	return nil
}

// neededRights returns a question for each verb of each rule that xds-server is granted.
func neededRights() (rights []authorizationv1.SelfSubjectAccessReviewSpec) {
	objects := clusterObjects()
	for _, o := range objects {
		bound := slices.ContainsFunc(objects, func(binding *unstructured.Unstructured) bool {
			name, _, _ := unstructured.NestedString(binding.Object, "roleRef", "name")
			return binding.GetKind() == o.GetKind()+"Binding" && binding.GetNamespace() == o.GetNamespace() && name == o.GetName()
		})
		var role rbacv1.Role
		if !bound || runtime.DefaultUnstructuredConverter.FromUnstructured(o.Object, &role) != nil {
			continue
		}
		for _, rule := range role.Rules {
			for _, verb := range rule.Verbs {
				for _, url := range rule.NonResourceURLs {
					rights = append(rights, authorizationv1.SelfSubjectAccessReviewSpec{NonResourceAttributes: &authorizationv1.NonResourceAttributes{Verb: verb, Path: url}})
				}
				for _, resource := range rule.Resources {
					a := &authorizationv1.ResourceAttributes{Verb: verb, Namespace: role.Namespace, Group: rule.APIGroups[0], Resource: resource}
					if len(rule.ResourceNames) > 0 {
						a.Name = rule.ResourceNames[0]
					}
					rights = append(rights, authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: a})
				}
			}
		}
	}
	return rights
}

// checkRights asks the cluster, with xds-server's own certificate, whether it may do all that it needs to.
func (p *pass) checkRights(ctx context.Context) error {
	k := kubeconfig{xdsConf, &clientcmdapi.Cluster{CertificateAuthority: clusterCA}, &clientcmdapi.AuthInfo{ClientCertificate: xdsClientCert, ClientKey: xdsClientCert}}
	client, err := p.client(k.at(p.record.Local))
	if err != nil {
		return err
	}
	lacking, err := lackingRights(ctx, client)
	if err != nil {
		return fmt.Errorf("this node's apiserver does not say what rights it has: %w", err)
	} else if len(lacking) > 0 {
		return fmt.Errorf("it may not %s: run apilb node install to grant its roles again", some(lacking))
	}
	return nil
}

func lackingRights(ctx context.Context, client kubernetes.Interface) (lacking []string, err error) {
	for _, right := range neededRights() {
		review, err := client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{Spec: right}, metav1.CreateOptions{})
		switch a := right.ResourceAttributes; {
		case err != nil:
			return nil, err
		case review.Status.Allowed:
		case a != nil:
			lacking = append(lacking, a.Verb+" "+a.Resource)
		default:
			lacking = append(lacking, right.NonResourceAttributes.Verb+" "+right.NonResourceAttributes.Path)
		}
	}
	return lacking, nil
}

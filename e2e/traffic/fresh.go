package traffic

import (
	"context"
	"fmt"
	"strings"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

// The kinds of read that depend on something new.
const (
	FreshBinding = "fresh RoleBinding"
	FreshCRD     = "fresh CRD"
)

// Definitions is the path of the CRDs.
const Definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"

// Definition returns a CRD with a status, for "things" in version v1 of a group.
func Definition(group string) []byte {
	return fmt.Appendf(nil, `{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","metadata":{"name":"things.%s"},
"spec":{"group":%[1]q,"scope":"Cluster","names":{"kind":"Thing","plural":"things"},"versions":[{"name":"v1","served":true,"storage":true,
"subresources":{"status":{}},"schema":{"openAPIV3Schema":{"type":"object","x-kubernetes-preserve-unknown-fields":true}}}]}}`, group)
}

// Binding returns one that lets the user of the same name do anything in its namespace.
func Binding(user string) *rbacv1.RoleBinding {
	return &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: user},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"}, Subjects: []rbacv1.Subject{{Kind: "User", Name: user}},
	}
}

// Granted lists resources to try with such a binding.
var Granted = []string{"limitranges", "secrets", "services", "serviceaccounts", "podtemplates"}

// takeHold repeats the first read until it is no longer refused. The four after it must then succeed.
func takeHold(ctx context.Context, read func(n int) *rest.Request) error {
	for err := read(0).Do(ctx).Error(); err != nil; err = read(0).Do(ctx).Error() {
		if ctx.Err() != nil {
			return nil //nolint:nilerr // Nothing was promised yet.
		} else if !apierrors.IsForbidden(err) && !apierrors.IsNotFound(err) {
			return err
		}
		time.Sleep(20 * time.Millisecond)
	}
	for n := 1; n < 5; n++ {
		// Each has a read's whole time.
		if err := read(n).Timeout(Timeout).Do(context.WithoutCancel(ctx)).Error(); err != nil {
			return fmt.Errorf("after a read had succeeded: %w", err)
		}
	}
	return nil
}

// freshBinding gives a new user rights, and uses them at once.
func (c *Client) freshBinding(ctx context.Context, op *Op) error {
	op.Kind = FreshBinding
	user, bindings := fmt.Sprint("fresh-", writes.Add(1)), c.all.RbacV1().RoleBindings(c.namespace)
	if _, err := bindings.Create(ctx, Binding(user), metav1.CreateOptions{}); err != nil {
		// A create may fail with its server.
		return nil
	}
	defer func() { _ = bindings.Delete(ctx, user, metav1.DeleteOptions{}) }()
	return takeHold(ctx, func(n int) *rest.Request {
		return c.all.CoreV1().RESTClient().Get().Namespace(c.namespace).Resource(Granted[n]).SetHeader("Impersonate-User", user)
	})
}

// freshCRD defines a new resource, and uses it at once.
func (c *Client) freshCRD(ctx context.Context, op *Op) error {
	op.Kind = FreshCRD
	group, client := strings.Join([]string{fmt.Sprint("fresh", writes.Add(1)), c.namespace, "example.com"}, "."), c.all.Discovery().RESTClient()
	if client.Post().AbsPath(Definitions).SetHeader("Content-Type", "application/json").Body(Definition(group)).Do(ctx).Error() != nil {
		// A create may fail with its server.
		return nil
	}
	defer func() { client.Delete().AbsPath(Definitions, "things."+group).Do(ctx) }()
	return takeHold(ctx, func(int) *rest.Request { return client.Get().AbsPath("/apis", group, "v1/things").Param("limit", "1") })
}

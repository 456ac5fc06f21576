// Package kube holds what the control plane's uses of the Kubernetes API share.
package kube

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

// Namespace is the default home of the policy and the Leases. It is not
// kube-system, where leave to write Leases would let one take over the
// controller manager's election.
const Namespace = "apilb-system"

// Prefix starts our labels and annotations.
const Prefix = "apilb.apilb.github.io/"

// CreateIn runs create, and if the namespace is missing, makes it and runs create again.
func CreateIn(ctx context.Context, client kubernetes.Interface, namespace string, create func() error) error {
	err := create()
	if !apierrors.IsNotFound(err) {
		return err
	}
	_, err = client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("namespace %s is missing; create it: %w", namespace, err)
	}
	return create()
}

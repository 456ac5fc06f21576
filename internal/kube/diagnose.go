package kube

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/apilb/apilb/internal/endpoint/trust"
)

// Remedy says what to do about a request's failure. It is empty if the error does not show that.
func Remedy(err error) string {
	_, proxied := errors.AsType[trust.ProxyError](err)
	switch {
	case apierrors.IsForbidden(err):
		return "give the user that permission, as the roles in deploy/ do"
	case apierrors.IsUnauthorized(err):
		return "the apiserver does not accept the kubeconfig's credentials, so renew them"
	case trust.BadCertificate(err):
		return "compare the kubeconfig's CA and server with the apiserver's certificate"
	case proxied:
		return "mend the proxy, or list the apiservers in NO_PROXY"
	case trust.IsDialError(err), errors.Is(err, context.DeadlineExceeded):
		return "no known apiserver answers, so start one, or name one that does"
	default:
		return ""
	}
}

// Diagnose adds the remedy to a request's error, if there is one.
func Diagnose(err error) error {
	if remedy := Remedy(err); remedy != "" {
		return fmt.Errorf("%w; %s", err, remedy)
	}
	return err
}

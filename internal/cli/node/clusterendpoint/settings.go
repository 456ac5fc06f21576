// Package clusterendpoint reads and changes the endpoint that a kubeadm cluster has in its API, and finds what depends on it.
package clusterendpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/endpoint/address"
)

const (
	prefix = "apilb.apilb.github.io/"
	// ProxyAnnotation is on each Node that has the proxy.
	ProxyAnnotation = prefix + "proxy"
	// previousAnnotation is on each ConfigMap that has been changed, so that a later run can still name what depends on the old endpoint.
	previousAnnotation = prefix + "previous-endpoint"
	// restartAnnotation is on kube-proxy's pods. They read their ConfigMap only as they start.
	restartAnnotation = prefix + "endpoint"

	kubeadmConfig, kubeProxy = "kubeadm-config", "kube-proxy"
)

// place is a key of a ConfigMap in which kubeadm puts the endpoint.
type place struct {
	namespace, name, key string
	// edit returns the text with another endpoint, and the one that it had, if any.
	edit func(text []byte, endpoint string) (edited []byte, had string, err error)
}

// places has kubeadm-config last, so that all are changed once that is.
var places = []place{
	{metav1.NamespaceSystem, kubeProxy, "kubeconfig.conf", EditKubeconfig},
	{metav1.NamespacePublic, "cluster-info", "kubeconfig", EditKubeconfig},
	{metav1.NamespaceSystem, kubeadmConfig, "ClusterConfiguration", editClusterConfiguration},
}

// EditKubeconfig gives the current cluster, or the only one, another server.
func EditKubeconfig(text []byte, endpoint string) (edited []byte, had string, err error) {
	config, err := clientcmd.Load(text)
	if err != nil {
		// The parser's own error may quote a key.
		return nil, "", errNoKubeconfig
	}
	current := config.Contexts[config.CurrentContext]
	for name, cluster := range config.Clusters {
		if len(config.Clusters) == 1 || current != nil && current.Cluster == name {
			server, err := address.ParseServer(cluster.Server)
			if err != nil {
				return nil, "", err
			}
			cluster.Server = "https://" + endpoint
			edited, err = clientcmd.Write(*config)
			return edited, server.HostPort, err
		}
	}
	return nil, "", errNoKubeconfig
}

var errNoKubeconfig = errors.New("it is not a kubeconfig with one cluster, or a current one")

// editClusterConfiguration keeps the old endpoint among the certificate's names. Control-plane nodes that join later would else fail those who still use it.
func editClusterConfiguration(text []byte, endpoint string) (edited []byte, had string, err error) {
	config := map[string]any{}
	if err := yaml.Unmarshal(text, &config); err != nil {
		return nil, "", err
	}
	if old, _ := config["controlPlaneEndpoint"].(string); old != "" {
		if had, err = address.WithPort(old, 6443); err != nil {
			return nil, "", err
		}
		names, _, _ := unstructured.NestedStringSlice(config, "apiServer", "certSANs")
		if host := address.HostOf(had); !slices.Contains(names, host) {
			if err := unstructured.SetNestedStringSlice(config, append(names, host), "apiServer", "certSANs"); err != nil {
				return nil, "", err
			}
		}
	}
	config["controlPlaneEndpoint"] = endpoint
	edited, err = yaml.Marshal(config)
	return edited, had, err
}

// Edit is the change of one ConfigMap.
type Edit struct {
	// Old is the ConfigMap as it is now.
	Old            *corev1.ConfigMap
	key, text, had string
}

// Plan is what it takes to give a cluster an endpoint.
type Plan struct {
	// Edits are to be applied in this order.
	Edits []Edit
	// RestartKubeProxy says that RestartKubeProxy is to follow them.
	RestartKubeProxy bool
	// Previous are the other endpoints that the cluster has, or had before the last change.
	Previous []string
}

func (p place) plan(ctx context.Context, client kubernetes.Interface, endpoint string) (Edit, error) {
	old, err := client.CoreV1().ConfigMaps(p.namespace).Get(ctx, p.name, metav1.GetOptions{})
	var text []byte
	var had string
	if err == nil && strings.TrimSpace(old.Data[p.key]) == "" {
		err = fmt.Errorf("it has no key %s", p.key)
	} else if err == nil {
		text, had, err = p.edit([]byte(old.Data[p.key]), endpoint)
	}
	if err != nil {
		return Edit{}, fmt.Errorf("the ConfigMap %s/%s: %w", p.namespace, p.name, err)
	}
	return Edit{old, p.key, string(text), had}, nil
}

// Current returns the cluster's controlPlaneEndpoint, or "" if it has none. A kubelet may ask.
func Current(ctx context.Context, client kubernetes.Interface) (string, error) {
	edit, err := places[len(places)-1].plan(ctx, client, "")
	return edit.had, err
}

// NewPlan changes nothing. The plan of a change that was cut short has what is left of it.
func NewPlan(ctx context.Context, client kubernetes.Interface, endpoint string) (plan Plan, err error) {
	for _, p := range places {
		edit, err := p.plan(ctx, client, endpoint)
		if apierrors.IsNotFound(err) && p.name != kubeadmConfig {
			// A cluster can do without kube-proxy, and without tokens for joining.
			continue
		} else if err != nil {
			return plan, err
		}
		previous := edit.Old.Annotations[previousAnnotation]
		if edit.had != endpoint {
			plan.Edits, previous = append(plan.Edits, edit), edit.had
		}
		if previous == "" || previous == endpoint {
			continue
		}
		if !slices.Contains(plan.Previous, previous) {
			plan.Previous = append(plan.Previous, previous)
		}
		if p.name == kubeProxy {
			set, err := client.AppsV1().DaemonSets(p.namespace).Get(ctx, p.name, metav1.GetOptions{})
			if err != nil && !apierrors.IsNotFound(err) {
				return plan, err
			}
			plan.RestartKubeProxy = err == nil && set.Spec.Template.Annotations[restartAnnotation] != endpoint
		}
	}
	return plan, nil
}

// Apply fails if the ConfigMap has changed since the plan. The controller manager signs cluster-info again by itself.
func (e Edit) Apply(ctx context.Context, client kubernetes.Interface) error {
	patch, _ := json.Marshal(map[string]any{ // Plain fields cannot fail.
		"metadata": map[string]any{"resourceVersion": e.Old.ResourceVersion, "annotations": map[string]string{previousAnnotation: e.had}},
		"data":     map[string]string{e.key: e.text},
	})
	_, err := client.CoreV1().ConfigMaps(e.Old.Namespace).Patch(ctx, e.Old.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// RestartKubeProxy starts a rolling restart, and does not wait for it.
func RestartKubeProxy(ctx context.Context, client kubernetes.Interface, endpoint string) error {
	patch := fmt.Appendf(nil, `{"spec": {"template": {"metadata": {"annotations": {%q: %q}}}}}`, restartAnnotation, endpoint)
	_, err := client.AppsV1().DaemonSets(metav1.NamespaceSystem).Patch(ctx, kubeProxy, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

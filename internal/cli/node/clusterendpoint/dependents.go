package clusterendpoint

import (
	"context"
	"encoding/base64"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// searched are the kinds in which an endpoint is looked for.
var searched = []struct{ kind, group, resource string }{
	{"ConfigMap", "", "configmaps"},
	{"Secret", "", "secrets"},
	{"DaemonSet", "apps", "daemonsets"},
	{"Deployment", "apps", "deployments"},
	{"StatefulSet", "apps", "statefulsets"},
	{"CronJob", "batch", "cronjobs"},
	{"Pod", "", "pods"},
}

// each visits a resource's objects a page at a time.
func each(ctx context.Context, client dynamic.Interface, group, resource string, visit func(*unstructured.Unstructured)) error {
	list := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return client.Resource(schema.GroupVersionResource{Group: group, Version: "v1", Resource: resource}).List(ctx, options)
	})
	list.PageSize, list.PageBufferSize = 100, 1
	err := list.EachListItem(ctx, metav1.ListOptions{}, func(o runtime.Object) error {
		visit(o.(*unstructured.Unstructured))
		return nil
	})
	if err != nil {
		return fmt.Errorf("listing %s: %w", resource, err)
	}
	return nil
}

// Naming returns the objects that name an endpoint, as "Kind namespace/name", and never any of their content. It leaves out those that a Plan changes.
func Naming(ctx context.Context, client dynamic.Interface, endpoint string) (found []string, err error) {
	names := matcher(endpoint)
	for _, s := range searched {
		err := each(ctx, client, s.group, s.resource, func(o *unstructured.Unstructured) {
			planned := s.kind == "ConfigMap" && slices.ContainsFunc(places, func(p place) bool { return p.namespace == o.GetNamespace() && p.name == o.GetName() })
			// Such a pod is found through its owner.
			owner := metav1.GetControllerOf(o)
			owned := s.kind == "Pod" && owner != nil && slices.Contains([]string{"ReplicaSet", "DaemonSet", "StatefulSet"}, owner.Kind)
			if !planned && !owned && names(contentOf(s.kind, o)) {
				found = append(found, s.kind+" "+o.GetNamespace()+"/"+o.GetName())
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return found, nil
}

// matcher looks for the host alone, since Calico and Cilium keep the port in a setting of its own. A loopback address counts only if the port is there too.
func matcher(endpoint string) func(text string) bool {
	word := func(text string) *regexp.Regexp {
		return regexp.MustCompile(`(?i)(^|[^\w.-])` + regexp.QuoteMeta(text) + `\.?($|[^\w.-])`)
	}
	host, port := address.Split(endpoint)
	hasHost, hasPort := word(host), word(strconv.Itoa(int(port)))
	return func(text string) bool {
		return strings.Contains(strings.ToLower(text), host) && hasHost.MatchString(text) && (!address.IsLoopback(host) || hasPort.MatchString(text))
	}
}

// contentOf returns an object's settings as one text.
func contentOf(kind string, o *unstructured.Unstructured) string {
	var text strings.Builder
	var walk func(value any, encoded bool)
	walk = func(value any, encoded bool) {
		switch v := value.(type) {
		case map[string]any:
			for key, inner := range v {
				// Every pod's spec has the name of its node, which may also be a balancer's.
				if key != "nodeName" && key != restartAnnotation {
					walk(inner, encoded)
				}
			}
		case []any:
			for _, inner := range v {
				walk(inner, encoded)
			}
		case string:
			if encoded {
				plain, _ := base64.StdEncoding.DecodeString(v)
				v = string(plain)
			}
			text.WriteString(v + "\n")
		}
	}
	walk(o.Object["spec"], false)
	walk(o.Object["data"], kind == "Secret")
	walk(o.Object["binaryData"], true)
	return text.String()
}

// Obstacles are what would stop working if the endpoint were the nodes' proxies.
type Obstacles struct {
	// WithoutProxy and Windows are Nodes. kube-proxy would fail there.
	WithoutProxy, Windows []string
	// ClusterAPI and Pinniped hand the server in cluster-info to machines that have no proxy.
	ClusterAPI, Pinniped bool
}

// FindObstacles looks at every Node, and at the API groups.
func FindObstacles(ctx context.Context, client kubernetes.Interface, objects dynamic.Interface) (o Obstacles, err error) {
	err = each(ctx, objects, "", "nodes", func(node *unstructured.Unstructured) {
		o.ClusterAPI = o.ClusterAPI || node.GetAnnotations()["cluster.x-k8s.io/machine"] != ""
		if node.GetLabels()[corev1.LabelOSStable] == "windows" {
			o.Windows = append(o.Windows, node.GetName())
		} else if node.GetAnnotations()[ProxyAnnotation] == "" {
			o.WithoutProxy = append(o.WithoutProxy, node.GetName())
		}
	})
	if err != nil {
		return o, err
	}
	groups, err := client.Discovery().ServerGroups()
	if err != nil {
		return o, fmt.Errorf("listing the API groups: %w", err)
	}
	// Pinniped lets its users choose the rest of the name.
	o.Pinniped = slices.ContainsFunc(groups.Groups, func(g metav1.APIGroup) bool { return strings.HasPrefix(g.Name, "login.concierge.") })
	return o, nil
}

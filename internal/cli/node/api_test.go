package node

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"
)

// This is the rig's store of objects. The guest's tests have a real one.

const (
	ownNode     = "/api/v1/nodes/n"
	sliceRole   = "/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings/apilb-node-xds-server"
	kubeSystem  = "/api/v1/namespaces/kube-system"
	clusterInfo = "/api/v1/namespaces/kube-public/configmaps/cluster-info"
	kubeProxy   = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy"
)

var listKinds = map[string]string{
	"nodes": "Node", "pods": "Pod", "configmaps": "ConfigMap", "secrets": "Secret",
	"daemonsets": "DaemonSet", "deployments": "Deployment", "statefulsets": "StatefulSet", "cronjobs": "CronJob",
}

// create takes an object's YAML, without the name and the namespace that its path has.
func (r *rig) create(at, text string) {
	o := &unstructured.Unstructured{Object: map[string]any{}}
	must(0, yaml.Unmarshal([]byte(text), &o.Object))
	o.SetName(path.Base(at))
	if _, rest, namespaced := strings.Cut(at, "/namespaces/"); namespaced {
		o.SetNamespace(strings.Split(rest, "/")[0])
	}
	r.set(func() { r.objects[at] = o.Object })
}

// object returns one as JSON.
func (r *rig) object(at string) (text string) {
	r.set(func() { text = string(must(json.Marshal(r.objects[at]))) })
	return text
}

func mergePatch(object, patch map[string]any) map[string]any {
	if object == nil {
		object = map[string]any{}
	}
	for key, value := range patch {
		if inner, nested := value.(map[string]any); nested {
			old, _ := object[key].(map[string]any)
			object[key] = mergePatch(old, inner)
		} else if object[key] = value; value == nil {
			delete(object, key)
		}
	}
	return object
}

// serveObjects reports whether the request was its own.
func (r *rig) serveObjects(w http.ResponseWriter, req *http.Request) bool {
	at, body := req.URL.Path, must(io.ReadAll(req.Body))
	var answer any = r.objects[at]
	var sent map[string]any
	_ = json.Unmarshal(body, &sent)
	switch kind := listKinds[path.Base(at)]; {
	case path.Base(at) == "selfsubjectaccessreviews":
		var review authorizationv1.SelfSubjectAccessReview
		_, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, &review)
		must(0, err)
		a := review.Spec.ResourceAttributes
		review.Status.Allowed = a == nil || a.Resource != "endpointslices" || r.objects[sliceRole] != nil
		answer = review
	case req.Method == http.MethodPost:
		r.objects[at+"/"+sent["metadata"].(map[string]any)["name"].(string)], answer = sent, sent
	case req.Method == http.MethodPatch:
		if strings.Contains(req.Header.Get("Content-Type"), "apply") {
			r.applied = append(r.applied, at)
		}
		r.objects[at] = mergePatch(r.objects[at], sent)
		answer = r.objects[at]
	case kind != "":
		items := []any{}
		for _, name := range slices.Sorted(maps.Keys(r.objects)) {
			if path.Base(path.Dir(name)) == path.Base(at) {
				items = append(items, r.objects[name])
			}
		}
		answer = map[string]any{"apiVersion": "v1", "kind": kind + "List", "items": items}
	case r.objects[at] == nil:
		return false
	}
	fmt.Fprintf(w, "%s", must(json.Marshal(answer)))
	return true
}

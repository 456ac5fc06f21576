// Package inject adds a sidecar to the pods in Kubernetes manifests, and takes it out again.
// The chart's MutatingAdmissionPolicy follows the same rules, and an end-to-end test holds the two equal.
package inject

import (
	"cmp"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/apilb/apilb/internal/cli/inject/manifest"
	"github.com/apilb/apilb/internal/kube"
)

// The annotations that users put on a pod.
const (
	injectAnnotation = kube.Prefix + "inject"
	skipAnnotation   = kube.Prefix + "skip-containers"
	portAnnotation   = kube.Prefix + "port"
)

// Config describes the sidecar. Its addresses are canonical "host:port".
type Config struct {
	Envoy     bool
	Image     string
	Resources corev1.ResourceRequirements
	// XDSServers is not empty. Each must prove XDSServerName against XDSCA, which is PEM.
	XDSServers           []string
	XDSServerName, XDSCA string
	// Seeds are apiservers to use, beside the kubernetes Service, until an xds-server answers.
	Seeds []string
}

// templates has the way from each kind of object to its pod template.
var templates = map[schema.GroupKind][]string{
	{Kind: "Pod"}:                        {},
	{Kind: "PodTemplate"}:                {"template"},
	{Kind: "ReplicationController"}:      {"spec", "template"},
	{Group: "apps", Kind: "DaemonSet"}:   {"spec", "template"},
	{Group: "apps", Kind: "Deployment"}:  {"spec", "template"},
	{Group: "apps", Kind: "ReplicaSet"}:  {"spec", "template"},
	{Group: "apps", Kind: "StatefulSet"}: {"spec", "template"},
	{Group: "batch", Kind: "Job"}:        {"spec", "template"},
	{Group: "batch", Kind: "CronJob"}:    {"spec", "jobTemplate", "spec", "template"},
}

// Result is a text's documents, and a line for each pod or container that its owner should know more about.
type Result struct {
	Documents, Notices []string
}

// Inject gives every pod in a clean text the sidecar, in place of any that it was given before.
func Inject(text []byte, config Config) (Result, error) { return edit(text, &config) }

// Uninject is the reverse of Inject.
func Uninject(text []byte) (Result, error) { return edit(text, nil) }

func edit(text []byte, config *Config) (result Result, err error) {
	result.Documents, err = manifest.Edit(text, func(o manifest.Object) (bool, error) {
		notice := func(format string, args ...any) {
			result.Notices = append(result.Notices, o.Place+": "+fmt.Sprintf(format, args...))
		}
		path, known := templates[schema.FromAPIVersionAndKind(strings.TrimSpace(o.APIVersion), o.Kind).GroupKind()]
		if !known {
			if config != nil && o.Peek().Get("spec", "template", "spec", "containers").Exists() {
				notice("left alone, since %s %s is not one of Kubernetes' own kinds; the chart's policy can inject its pods", o.APIVersion, o.Kind)
			}
			return false, nil
		}
		object := o.Open()
		if err := object.Err(); err != nil {
			return false, err
		}
		p := newPod(object.Get(path...), notice)
		removed, err := p.uninject()
		if err != nil || config == nil {
			return removed, cmp.Or(object.Err(), err)
		}
		if misplaced := object.Get("metadata", "annotations", injectAnnotation); len(path) > 0 && misplaced.Exists() {
			return false, misplaced.Errorf("has no effect there: move it to %s", p.annotations.Path())
		}
		added, err := p.inject(*config)
		return removed || added, cmp.Or(object.Err(), err)
	})
	return result, err
}

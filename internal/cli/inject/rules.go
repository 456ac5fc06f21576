package inject

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/apilb/apilb/internal/cli/inject/manifest"
	"github.com/apilb/apilb/internal/endpoint/address"
)

const (
	defaultPort = 7445
	// The sidecar has no capabilities, and also takes the port after the one given.
	lowestPort, highestPort = 1024, 65534
)

// ownAccount matches the ServiceAccount's folder and what is in it. In most images /var/run is a link to /run.
var ownAccount = regexp.MustCompile(`^(/var)?/run/secrets/kubernetes\.io/serviceaccount(/|$)`)

// exemption says why the pod is to have no sidecar, or returns "".
func (p *pod) exemption() (string, error) {
	switch choice := p.annotations.Get(injectAnnotation); {
	case choice.Text() == "disabled":
		return "it has the annotation " + injectAnnotation + ": disabled", nil
	case choice.Exists() && choice.Text() != "enabled":
		return "", choice.Errorf("must be enabled or disabled, and is %q", choice.Text())
	case p.metadata.Get("labels", "app.kubernetes.io/name").Text() == "xds-server":
		return "xds-server must reach each apiserver itself", nil
	case !p.spec.Get("automountServiceAccountToken").Bool(true):
		return "automountServiceAccountToken is false", nil
	case p.spec.Get("os", "name").Text() == "windows" || p.spec.Get("nodeSelector", "kubernetes.io/os").Text() == "windows":
		return "the sidecar does not run on Windows", nil
	}
	return "", nil
}

// clients returns the containers that are to use the sidecar.
func (p *pod) clients() ([]manifest.Field, error) {
	containers, skip := p.containers(), p.annotations.Get(skipAnnotation)
	if container, found := find(containers, ""); found {
		return nil, container.Errorf("has no name")
	}
	skipped := address.Items(strings.Split(skip.Text(), ","))
	for _, name := range skipped {
		if _, found := find(containers, name); !found {
			return nil, skip.Errorf("names %q, which is none of the pod's containers", name)
		}
	}
	return slices.DeleteFunc(containers, func(container manifest.Field) bool {
		name := container.Get("name").Text()
		if slices.Contains(skipped, name) {
			return true
		}
		reason := ownWay(container)
		if reason != "" {
			p.notice("the container %q is left alone, since it %s", name, reason)
		}
		return reason != ""
	}), nil
}

// ownWay says how a container departs from in-cluster config, or returns "". Such a one may be meant for another cluster.
func ownWay(container manifest.Field) string {
	for _, name := range serviceVariables {
		if _, found := find(container.Get("env").Items(), name); found {
			return "sets " + name + " itself"
		}
	}
	for _, mount := range container.Get("volumeMounts").Items() {
		if ownAccount.MatchString(mount.Get("mountPath").Text()) {
			return "mounts the ServiceAccount's folder itself"
		}
	}
	return ""
}

// port returns the first of the sidecar's two ports.
func (p *pod) port() (int32, error) {
	port, given := int64(defaultPort), p.annotations.Get(portAnnotation)
	if given.Exists() {
		var err error
		if port, err = strconv.ParseInt(given.Text(), 10, 32); err != nil || port < lowestPort || port > highestPort {
			return 0, given.Errorf("must be a port from %d to %d, and is %q", lowestPort, highestPort, given.Text())
		}
	} else if host := p.spec.Get("hostNetwork"); host.Bool(false) {
		return 0, host.Errorf("makes the sidecar share the node's ports: choose two in a row that are free there, and give the first in the annotation %s; or set %s: disabled",
			portAnnotation, injectAnnotation)
	}
	for _, container := range p.containers() {
		for _, declared := range container.Get("ports").Items() {
			if number, _ := declared.Get("containerPort").Int(); number == port || number == port+1 {
				return 0, declared.Errorf("is port %d, and the sidecar needs %d and %d: move it with the annotation %s", number, port, port+1, portAnnotation)
			}
		}
	}
	return int32(port), nil
}

// checkNames refuses a pod that has a container or a volume of its own with a name of ours.
func (p *pod) checkNames() error {
	if container, found := find(p.containers(), sidecarName); found {
		return container.Errorf("is named %s, as the sidecar is: rename it", sidecarName)
	}
	for _, name := range volumeNames {
		if volume, found := find(p.spec.Get("volumes").Items(), name); found {
			return volume.Errorf("is named %s, as a volume of the sidecar is: rename it", name)
		}
	}
	return nil
}

// lacksClusterDNS reports whether the pod has only its node's resolver.
func (p *pod) lacksClusterDNS() bool {
	policy := p.spec.Get("dnsPolicy").Text()
	return policy == "Default" || p.spec.Get("hostNetwork").Bool(false) && (policy == "" || policy == "ClusterFirst")
}

// find returns the first item that has a name.
func find(items []manifest.Field, name string) (manifest.Field, bool) {
	for _, item := range items {
		if item.Get("name").Text() == name {
			return item, true
		}
	}
	return manifest.Field{}, false
}

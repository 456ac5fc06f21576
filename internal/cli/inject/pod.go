package inject

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/apilb/apilb/internal/cli/inject/manifest"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube"
)

// The annotations that injection adds.
const (
	// sidecarAnnotation marks an injected pod, and says which sidecar it has.
	sidecarAnnotation = kube.Prefix + "sidecar"
	// caAnnotation carries xds-server's CA, so that a namespace needs no ConfigMap.
	caAnnotation = kube.Prefix + "xds-ca"
	// secretAnnotation carries the file that tells Envoy where its token is.
	secretAnnotation = kube.Prefix + "envoy-sds"
	// blanksAnnotation records the fields that were there and empty, which uninject would otherwise remove.
	blanksAnnotation = kube.Prefix + "empty-fields"
)

// pod is a Pod or a pod template.
type pod struct {
	root, metadata, annotations, spec manifest.Field
	notice                            func(format string, args ...any)
	// blanks is the content of blanksAnnotation: a spelling for each name that blankName gives.
	blanks map[string]string
}

func newPod(root manifest.Field, notice func(string, ...any)) *pod {
	return &pod{root: root, metadata: root.Get("metadata"), annotations: root.Get("metadata", "annotations"), spec: root.Get("spec"), notice: notice}
}

func (p *pod) containers() []manifest.Field {
	return slices.Concat(p.spec.Get("initContainers").Items(), p.spec.Get("containers").Items())
}

func (p *pod) inject(config Config) (changed bool, err error) {
	if len(p.spec.Get("containers").Items()) == 0 {
		return false, p.spec.Get("containers").Errorf("is missing or empty")
	}
	if reason, err := p.exemption(); err != nil {
		return false, err
	} else if reason != "" {
		p.notice("left alone, since %s", reason)
		return false, nil
	}
	clients, err := p.clients()
	if err != nil || len(clients) == 0 {
		return false, err
	}
	site := site{hostNetwork: p.spec.Get("hostNetwork").Bool(false)}
	if user, given := p.spec.Get("securityContext", "runAsUser").Int(); given {
		site.user = &user
	}
	if site.port, err = p.port(); err != nil {
		return false, err
	}
	if err := p.checkNames(); err != nil {
		return false, err
	}
	s, err := newSidecar(config, site)
	if err != nil {
		return false, err
	}
	if host := address.HostOf(config.XDSServers[0]); p.lacksClusterDNS() && strings.Contains(host+".", ".svc.") {
		p.notice("its dnsPolicy cannot resolve %s, so the sidecar would know only its seeds: give --xds-server an IP address", host)
	}
	p.add(s, clients)
	return true, nil
}

// add puts everything first in its list. So the sidecar starts before the other init containers and
// stops after them, and a container's own variables can refer to ours.
func (p *pod) add(s sidecar, clients []manifest.Field) {
	p.blanks = map[string]string{}
	for _, container := range clients {
		prepend(p, container, "env", s.env...)
		prepend(p, container, "volumeMounts", s.mounts...)
	}
	prepend(p, p.spec, "initContainers", s.container)
	prepend(p, p.spec, "volumes", s.volumes...)
	prepend(p, p.spec, "hostAliases", s.aliases...)
	p.remember(p.root, "metadata")
	p.remember(p.metadata, "annotations")
	if len(p.blanks) > 0 {
		record, _ := json.Marshal(p.blanks) // Strings always marshal.
		s.annotations[blanksAnnotation] = string(record)
	}
	for _, key := range slices.Sorted(maps.Keys(s.annotations)) {
		p.annotations.Get(key).Set(manifest.Text(s.annotations[key]))
	}
}

func prepend[T corev1.EnvVar | corev1.VolumeMount | corev1.Container | corev1.Volume | corev1.HostAlias](p *pod, owner manifest.Field, key string, items ...T) {
	for _, item := range slices.Backward(items) {
		p.remember(owner, key)
		owner.Get(key).Prepend(manifest.Struct(item))
	}
}

// uninject removes what add added, and reports whether there was any.
func (p *pod) uninject() (changed bool, err error) {
	kind := p.annotations.Get(sidecarAnnotation).Text()
	if kind == "" {
		return false, nil
	}
	if record := p.annotations.Get(blanksAnnotation); record.Exists() && json.Unmarshal([]byte(record.Text()), &p.blanks) != nil {
		return false, record.Errorf("is not as apilb inject wrote it: remove it")
	}
	p.remove(p.spec, "initContainers", sidecarName)
	p.remove(p.spec, "volumes", volumeNames...)
	host := loopback
	if kind == kindEnvoy {
		host = envoyHost
		p.removeAlias()
	}
	for _, container := range p.containers() {
		if isClient(container, host) {
			p.remove(container, "env", serviceVariables...)
		}
		p.remove(container, "volumeMounts", accountVolume)
	}
	for _, key := range []string{sidecarAnnotation, caAnnotation, secretAnnotation, blanksAnnotation} {
		p.annotations.Get(key).Remove()
	}
	p.restore(p.metadata, "annotations")
	p.restore(p.root, "metadata")
	return true, nil
}

// isClient tells a container that was given our variables from one that has its own, even if those lead to the same host.
func isClient(container manifest.Field, host string) bool {
	env := container.Get("env").Items()
	for _, name := range serviceVariables {
		if variable, found := find(env, name); !found || name == hostVariable && variable.Get("value").Text() != host {
			return false
		}
	}
	_, mounted := find(container.Get("volumeMounts").Items(), accountVolume)
	return mounted || host == envoyHost
}

func (p *pod) removeAlias() {
	for _, alias := range p.spec.Get("hostAliases").Items() {
		if names := alias.Get("hostnames").Items(); alias.Get("ip").Text() == loopback && len(names) == 1 && names[0].Text() == envoyHost {
			alias.Remove()
			p.restore(p.spec, "hostAliases")
			return
		}
	}
}

// remove takes from a list the first item that has each of the names.
func (p *pod) remove(owner manifest.Field, list string, names ...string) {
	for _, name := range names {
		if item, found := find(owner.Get(list).Items(), name); found {
			item.Remove()
			p.restore(owner, list)
		}
	}
}

// blankName names a field in blanksAnnotation. A container's name outlasts a change of its index.
func blankName(owner manifest.Field, key string) string {
	if key == "env" || key == "volumeMounts" {
		return owner.Get("name").Text() + "." + key
	}
	return key
}

// remember notes a field that is about to be filled, if it is there and empty.
func (p *pod) remember(owner manifest.Field, key string) {
	if spelling, blank := owner.Get(key).Blank(); blank {
		p.blanks[blankName(owner, key)] = spelling
	}
}

// restore returns a field that has become empty to what it was before.
func (p *pod) restore(owner manifest.Field, key string) {
	field := owner.Get(key)
	if _, blank := field.Blank(); !blank {
		return
	}
	if spelling, was := p.blanks[blankName(owner, key)]; was {
		field.SetBlank(spelling)
	} else {
		field.Remove()
	}
}

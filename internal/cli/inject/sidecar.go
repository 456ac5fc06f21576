package inject

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

const (
	sidecarName = "apilb-proxy"
	kindProxy   = "apilb-proxy"
	kindEnvoy   = "envoy"

	// configVolume has the CAs, and the token for xds-server.
	configVolume, configDir = "apilb-config", "/var/run/apilb/config"
	// stateVolume has the key of the pod's CA, which outlasts a restart of the sidecar, and which no other container sees.
	stateVolume, stateDir = "apilb-state", "/var/run/apilb/state"
	// accountVolume is the clients' ServiceAccount folder, which the proxy fills. Mounting only ca.crt over the real folder cannot
	// work: the kubelet makes each nested mount point in a projected volume a directory, and swaps the volume's files as tokens rotate.
	accountVolume, accountDir = "apilb-serviceaccount", "/var/run/apilb/serviceaccount"
	// The ServiceAccount admission plugin mounts the token at serviceAccountDir in each container that has nothing there, which leaves
	// only the sidecar. So the plugin still decides whether the pod has a token.
	serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

	loopback = "127.0.0.1"
	// envoyHost is in an apiserver's certificate. Its alias would break programs that have the name built in, and those use the longer ones.
	envoyHost    = "kubernetes"
	hostVariable = "KUBERNETES_SERVICE_HOST"
	nonRootUser  = 65532

	// The kubelet fills these in.
	podID       = "$(POD_NAMESPACE)/$(POD_NAME)"
	serviceSeed = "[$(KUBERNETES_SERVICE_HOST)]:$(KUBERNETES_SERVICE_PORT)"
)

var (
	volumeNames      = []string{configVolume, stateVolume, accountVolume}
	serviceVariables = []string{hostVariable, "KUBERNETES_SERVICE_PORT", "KUBERNETES_SERVICE_PORT_HTTPS"}
)

// site is what the sidecar must know of its pod.
type site struct {
	// port is for clients, and the next one for probes and metrics.
	port        int32
	hostNetwork bool
	// user is the pod's runAsUser, or nil.
	user *int64
}

// probeHost is empty for the pod's own address. On the node's network the kubelet can reach loopback, and others should not reach the port.
func (s site) probeHost() string {
	if s.hostNetwork {
		return loopback
	}
	return ""
}

// sidecar is all that a pod gains. Its env and mounts are for each client.
type sidecar struct {
	annotations map[string]string
	container   corev1.Container
	volumes     []corev1.Volume
	aliases     []corev1.HostAlias
	env         []corev1.EnvVar
	mounts      []corev1.VolumeMount
}

func newSidecar(config Config, site site) (sidecar, error) {
	if config.Envoy {
		return envoySidecar(config, site)
	}
	return proxySidecar(config, site), nil
}

func proxySidecar(config Config, site site) sidecar {
	c := container(config, site)
	c.Command = []string{"/usr/local/bin/apilb-proxy"}
	c.Args = []string{
		fmt.Sprintf("--reading-listen=%s:%d", loopback, site.port),
		// Nothing is passed through, so that listener should take no port that another wants.
		"--listen=" + loopback + ":0",
		fmt.Sprintf("--metrics-bind-address=%s:%d", site.probeHost(), site.port+1),
		"--id=" + podID,
		"--apiserver-endpoints=" + strings.Join(append([]string{serviceSeed}, config.Seeds...), ","),
		"--certificate-authority=" + configDir + "/ca.crt",
		"--xds-server=" + strings.Join(config.XDSServers, ","),
		"--xds-server-name=" + config.XDSServerName,
		"--xds-ca-file=" + configDir + "/xds-ca.crt",
		"--xds-token-file=" + configDir + "/xds-token",
		"--serving-dir=" + stateDir + "/serving",
		"--state-file=" + stateDir + "/endpoints.json",
		"--trust-bundle=" + accountDir + "/ca.crt",
		"--service-account-dir=" + serviceAccountDir,
	}
	c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: stateVolume, MountPath: stateDir}, corev1.VolumeMount{Name: accountVolume, MountPath: accountDir})
	inMemory := corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}}
	return sidecar{
		annotations: map[string]string{sidecarAnnotation: kindProxy, caAnnotation: config.XDSCA},
		container:   c,
		volumes:     []corev1.Volume{projected(), {Name: stateVolume, VolumeSource: inMemory}, {Name: accountVolume, VolumeSource: inMemory}},
		env:         clientEnv(loopback, site.port),
		mounts:      []corev1.VolumeMount{{Name: accountVolume, MountPath: serviceAccountDir, ReadOnly: true}},
	}
}

// container is what the two sidecars share.
func container(config Config, site site) corev1.Container {
	// Neither probe depends on an apiserver or on xds-server, or their outage would stop pods that could have run.
	alive := corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Host: site.probeHost(), Path: "/livez", Port: intstr.FromInt32(site.port + 1)}}
	c := corev1.Container{
		Name: sidecarName, Image: config.Image, Resources: config.Resources,
		RestartPolicy: new(corev1.ContainerRestartPolicyAlways),
		Env:           []corev1.EnvVar{fieldEnv("POD_NAMESPACE", "metadata.namespace"), fieldEnv("POD_NAME", "metadata.name"), fieldEnv("NODE_NAME", "spec.nodeName")},
		// With hostNetwork, this keeps the scheduler from putting two such pods on one node.
		Ports:         []corev1.ContainerPort{{Name: "apilb-metrics", ContainerPort: site.port + 1}},
		StartupProbe:  &corev1.Probe{ProbeHandler: alive, PeriodSeconds: 1, FailureThreshold: 120},
		LivenessProbe: &corev1.Probe{ProbeHandler: alive, TimeoutSeconds: 5},
		VolumeMounts:  []corev1.VolumeMount{{Name: configVolume, MountPath: configDir, ReadOnly: true}},
		SecurityContext: &corev1.SecurityContext{
			RunAsNonRoot: new(true), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
			Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
	}
	// A user is named only where it would be root, since some clusters assign their own. Envoy's usual image starts as root.
	if site.user == nil && config.Envoy || site.user != nil && *site.user == 0 {
		c.SecurityContext.RunAsUser = new(int64(nonRootUser))
	}
	return c
}

// projected returns configVolume, with any further files from the pod's annotations.
func projected(more ...corev1.DownwardAPIVolumeFile) corev1.Volume {
	return corev1.Volume{Name: configVolume, VolumeSource: corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{
		{ConfigMap: &corev1.ConfigMapProjection{
			LocalObjectReference: corev1.LocalObjectReference{Name: "kube-root-ca.crt"}, Items: []corev1.KeyToPath{{Key: "ca.crt", Path: "ca.crt"}},
		}},
		{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{Audience: "apilb", Path: "xds-token"}},
		{DownwardAPI: &corev1.DownwardAPIProjection{Items: append([]corev1.DownwardAPIVolumeFile{annotationFile("xds-ca.crt", caAnnotation)}, more...)}},
	}}}}
}

func annotationFile(path, annotation string) corev1.DownwardAPIVolumeFile {
	return corev1.DownwardAPIVolumeFile{Path: path, FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.annotations['" + annotation + "']"}}
}

func fieldEnv(name, path string) corev1.EnvVar {
	return corev1.EnvVar{Name: name, ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: path}}}
}

func clientEnv(host string, port int32) []corev1.EnvVar {
	env := []corev1.EnvVar{{Name: hostVariable, Value: host}}
	for _, name := range serviceVariables[1:] {
		env = append(env, corev1.EnvVar{Name: name, Value: fmt.Sprint(port)})
	}
	return env
}

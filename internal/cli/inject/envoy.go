package inject

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/apilb/apilb/internal/cli/envoy"
	"github.com/apilb/apilb/internal/files/tlsfiles"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
)

// envoySidecar passes TLS through. So clients keep their ServiceAccount folder, and need a name that the apiservers can prove.
func envoySidecar(config Config, site site) (sidecar, error) {
	const sdsFile = "xds-token-sds.json"
	settings := envoy.Config{
		Identity: xdsnode.Identity{Client: balancer.Client{ID: podID, Node: "$(NODE_NAME)"}},
		Cluster:  snapshot.APIServers, Seeds: append([]string{serviceSeed}, config.Seeds...),
		Listen: fmt.Sprintf("%s:%d", loopback, site.port), Livez: fmt.Sprintf("%s:%d", cmp.Or(site.probeHost(), "$(POD_IP)"), site.port+1),
		CAFile: configDir + "/ca.crt", ProbeInterval: envoy.ProbeInterval, ProbeTimeout: envoy.ProbeTimeout,
		TokenSecret: configDir + "/" + sdsFile,
	}
	for _, server := range config.XDSServers {
		settings.XDS = append(settings.XDS, bootstrap.Server{
			Address: server, TLS: true, ServerName: config.XDSServerName, Files: tlsfiles.Files{CA: configDir + "/xds-ca.crt"},
		})
	}
	text, err := envoy.JSON(settings)
	if err != nil {
		return sidecar{}, err
	}
	secret, err := envoy.TokenSecret(configDir + "/xds-token")
	c := container(config, site)
	c.Env = append(c.Env, fieldEnv("POD_IP", "status.podIP"))
	c.Command = []string{"/usr/local/bin/envoy"}
	c.Args = []string{"--concurrency", "1", "--disable-hot-restart", "--config-yaml", string(text)}
	return sidecar{
		annotations: map[string]string{sidecarAnnotation: kindEnvoy, caAnnotation: config.XDSCA, secretAnnotation: secret},
		container:   c,
		volumes:     []corev1.Volume{projected(annotationFile(sdsFile, secretAnnotation))},
		aliases:     []corev1.HostAlias{{IP: loopback, Hostnames: []string{envoyHost}}},
		env:         clientEnv(envoyHost, site.port),
	}, err
}

package kubeconfig

import (
	"cmp"
	"errors"
	"maps"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

// Merged returns the files' contents, with the context that the flags chose as the current one.
func Merged(clientConfig clientcmd.ClientConfig) (clientcmdapi.Config, error) {
	if overriding, is := clientConfig.(clientcmd.OverridingClientConfig); is {
		return overriding.MergedRawConfig()
	}
	return clientConfig.RawConfig()
}

// Sidecar says how to reach one.
type Sidecar struct {
	HostPort string
	// Name and CA, which is PEM, verify a sidecar that ends TLS itself. They are empty for one that passes it through.
	// Name is also empty if the sidecar's certificate has its address.
	Name string
	CA   []byte
}

// ForSidecar returns a kubeconfig with only the current context, whose server is a sidecar. Its paths are absolute.
func ForSidecar(clientConfig clientcmd.ClientConfig, sidecar Sidecar) ([]byte, error) {
	merged, err := Merged(clientConfig)
	if err != nil {
		return nil, err
	}
	config := merged.DeepCopy()
	if err := clientcmdapi.MinifyConfig(config); err != nil {
		return nil, err
	}
	for _, cluster := range config.Clusters {
		server, err := address.ParseServer(cluster.Server)
		if err != nil {
			return nil, err
		}
		if sidecar.CA != nil {
			// In the file itself, so that a static pod needs no further mount.
			cluster.CertificateAuthority, cluster.CertificateAuthorityData, cluster.TLSServerName = "", sidecar.CA, sidecar.Name
		} else {
			// The sidecar's own address is seldom in an apiserver's certificate.
			cluster.TLSServerName = cmp.Or(cluster.TLSServerName, trust.SharedName)
		}
		if cluster.InsecureSkipTLSVerify || server.Scheme != "https" {
			return nil, errors.New("a sidecar's clients must verify TLS, or their credentials would go to any address that it is given: " +
				"give the cluster a certificate-authority")
		}
		cluster.Server, cluster.ProxyURL = "https://"+sidecar.HostPort, ""
		maps.DeleteFunc(cluster.Extensions, func(name string, _ runtime.Object) bool { return isOurs(name) })
	}
	return clientcmd.Write(*config)
}

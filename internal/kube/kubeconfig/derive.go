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

// ForSidecar returns a kubeconfig with only the current context, whose server
// is a sidecar at "host:port". Its paths are absolute.
func ForSidecar(clientConfig clientcmd.ClientConfig, hostPort string) ([]byte, error) {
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
		if cluster.InsecureSkipTLSVerify || server.Scheme != "https" {
			return nil, errors.New("a sidecar's clients must verify TLS, or their credentials would go to any address that it is given: " +
				"give the cluster a certificate-authority")
		}
		cluster.Server, cluster.ProxyURL = "https://"+hostPort, ""
		// The sidecar's own address is in no apiserver's certificate.
		cluster.TLSServerName = cmp.Or(cluster.TLSServerName, trust.SharedName)
		maps.DeleteFunc(cluster.Extensions, func(name string, _ runtime.Object) bool { return isOurs(name) })
	}
	return clientcmd.Write(*config)
}

package kubeconfig

import (
	"os"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/internal/endpoint/trust"
)

// Origin returns the config's own server. Its credentials follow the chosen cluster and user as
// their kubeconfig is rewritten, whatever the current context becomes.
func (r Resolved) Origin() (trust.Origin, error) {
	origin, err := trust.OriginOf(r.Config)
	if err != nil || r.Cluster == nil {
		return origin, err
	}
	cluster, user := r.Cluster, r.user
	clusterFile, userFile := watched{path: cluster.LocationOfOrigin}, watched{path: user.LocationOfOrigin}
	first := true
	origin.Credentials = trust.Follow(func() rest.TLSClientConfig {
		// The config was made from the entries as they were first read.
		if !first {
			if next := clusterFile.read().Clusters[r.ClusterName]; next != nil {
				cluster = next
			}
			if next := userFile.read().AuthInfos[r.userName]; next != nil {
				user = *next
			}
		}
		first = false
		if cluster.Server != r.Cluster.Server {
			// The names now stand for what may be another cluster.
			return rest.TLSClientConfig{}
		}
		return rest.TLSClientConfig{
			CAFile: cluster.CertificateAuthority, CAData: cluster.CertificateAuthorityData,
			CertFile: user.ClientCertificate, CertData: user.ClientCertificateData, KeyFile: user.ClientKey, KeyData: user.ClientKeyData,
		}
	})
	return origin, nil
}

// watched is a kubeconfig file.
type watched struct {
	path string
	last os.FileInfo
}

// read returns the file's entries, or none if it is unchanged or cannot be read.
func (w *watched) read() *clientcmdapi.Config {
	info, err := os.Stat(w.path)
	if err != nil || w.last != nil && os.SameFile(info, w.last) && info.ModTime().Equal(w.last.ModTime()) && info.Size() == w.last.Size() {
		return &clientcmdapi.Config{}
	}
	config, err := clientcmd.LoadFromFile(w.path)
	if err != nil || clientcmd.ResolveLocalPaths(config) != nil {
		return &clientcmdapi.Config{}
	}
	w.last = info
	return config
}

// chosenUser returns the entry of the user that the context selects. It is empty if there is none.
func chosenUser(clientConfig clientcmd.ClientConfig) (string, clientcmdapi.AuthInfo) {
	merged, _ := Merged(clientConfig)
	// As the file has it: a certificate that a flag gives must not be renewed by the file's.
	raw, _ := clientConfig.RawConfig()
	if context := merged.Contexts[merged.CurrentContext]; context != nil && raw.AuthInfos[context.AuthInfo] != nil {
		return context.AuthInfo, *raw.AuthInfos[context.AuthInfo]
	}
	return "", clientcmdapi.AuthInfo{}
}

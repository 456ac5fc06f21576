package node

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

// kubeconfig is the current context of one of kubeadm's. Its paths are absolute.
type kubeconfig struct {
	name    string
	cluster *clientcmdapi.Cluster
	user    *clientcmdapi.AuthInfo
}

func (p *pass) readKubeconfig(name string) (kubeconfig, error) {
	text, err := p.read(name)
	if err != nil {
		return kubeconfig{}, err
	}
	config, err := clientcmd.Load(text)
	if err == nil {
		err = clientcmdapi.MinifyConfig(config)
	}
	if err != nil || len(config.Clusters) != 1 || len(config.AuthInfos) != 1 {
		// The parser's own error may quote a key.
		return kubeconfig{}, fmt.Errorf("%s is not a kubeconfig with a current context: see what kubectl config view says of it", name)
	}
	current := config.Contexts[config.CurrentContext]
	k := kubeconfig{name, config.Clusters[current.Cluster], config.AuthInfos[current.AuthInfo]}
	return k, clientcmd.ResolveConfigPaths(config, path.Dir(name))
}

// at returns a kubeconfig with the same credentials for one apiserver, or for anything that leads to one.
func (k kubeconfig) at(server string) kubeconfig {
	k.cluster = k.cluster.DeepCopy()
	k.cluster.Server, k.cluster.TLSServerName = "https://"+server, trust.SharedName
	return k
}

// localAdmin returns the config of a client that takes admin.conf to this node's own apiserver.
func (p *pass) localAdmin() (*rest.Config, error) {
	admin, err := p.readKubeconfig(adminConf)
	if err != nil {
		return nil, err
	}
	return p.connect(admin.at(p.record.Local))
}

// inline returns what a kubeconfig holds either itself or in a file.
func (p *pass) inline(data []byte, file string) ([]byte, error) {
	if len(data) > 0 || file == "" {
		return data, nil
	}
	return p.read(file)
}

func (p *pass) certificateOf(k kubeconfig) (tls.Certificate, error) {
	certText, certErr := p.inline(k.user.ClientCertificateData, k.user.ClientCertificate)
	keyText, keyErr := p.inline(k.user.ClientKeyData, k.user.ClientKey)
	pair, err := tls.X509KeyPair(certText, keyText)
	if cause := errors.Join(certErr, keyErr); cause != nil {
		err = cause
	}
	if err != nil {
		return pair, fmt.Errorf("the client certificate of %s: %w", k.name, err)
	}
	return pair, nil
}

// connect returns the config of a client that does as the kubeconfig says.
func (p *pass) connect(k kubeconfig) (*rest.Config, error) {
	pair, err := p.certificateOf(k)
	if err != nil {
		return nil, err
	}
	ca, err := p.inline(k.cluster.CertificateAuthorityData, k.cluster.CertificateAuthority)
	if err != nil {
		return nil, err
	}
	pool, err := cert.NewPoolFromBytes(ca)
	if err != nil {
		return nil, fmt.Errorf("the CA of %s: %w", k.name, err)
	}
	return p.clientConfig(k.cluster.Server, &tls.Config{
		MinVersion: tls.VersionTLS12, RootCAs: pool, ServerName: k.cluster.TLSServerName, Certificates: []tls.Certificate{pair},
	}), nil
}

// clientConfig is for a client that leaves no connection behind.
func (p *pass) clientConfig(server string, config *tls.Config) *rest.Config {
	return &rest.Config{
		Host: server, Timeout: requestTimeout, QPS: -1, WarningHandler: rest.NoWarnings{},
		Transport: &http.Transport{DialContext: p.Dial, TLSClientConfig: config, DisableKeepAlives: true},
	}
}

func (p *pass) readCerts(name string) ([]*x509.Certificate, error) {
	text, err := p.read(name)
	if err != nil {
		return nil, err
	}
	certs, err := cert.ParseCertsPEM(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return certs, nil
}

// nodeCAs returns what the node trusts, which is nothing until it has joined. A rotation changes one of the two files first.
func (p *pass) nodeCAs() ([]*x509.Certificate, error) {
	cas, err := p.readCerts(clusterCA)
	if unlessMissing(err) != nil {
		return nil, err
	}
	// What is wrong with this file is told when the kubelet is moved.
	if k, err := p.readKubeconfig(kubeletConf); err == nil {
		text, _ := p.inline(k.cluster.CertificateAuthorityData, k.cluster.CertificateAuthority)
		more, _ := cert.ParseCertsPEM(text)
		for _, ca := range more {
			if !slices.ContainsFunc(cas, ca.Equal) {
				cas = append(cas, ca)
			}
		}
	}
	return cas, nil
}

// advertiseAnnotation has an apiserver's address, in its manifest and so on its mirror pod.
const advertiseAnnotation = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"

// findLocal notes whether this is a control-plane node, and the address of its apiserver.
func (p *pass) findLocal() error {
	if !p.exists(apiserverManifest) {
		if !p.exists(apiserverCert) {
			p.record.Local = ""
		}
		return nil
	}
	var pod metav1.PartialObjectMetadata
	text, err := p.read(apiserverManifest)
	if err == nil {
		err = yaml.Unmarshal(text, &pod)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", apiserverManifest, err)
	}
	local, err := address.HostPort(pod.Annotations[advertiseAnnotation])
	if err != nil {
		return fmt.Errorf("%s needs kubeadm's annotation %s: %w", apiserverManifest, advertiseAnnotation, err)
	}
	p.record.Local = local
	return nil
}

// writeKubeconfig returns the text of one with a single context.
func writeKubeconfig(cluster *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) []byte {
	const name = "apilb"
	text, _ := clientcmd.Write(clientcmdapi.Config{ // Plain fields cannot fail.
		CurrentContext: name, Contexts: map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		Clusters: map[string]*clientcmdapi.Cluster{name: cluster}, AuthInfos: map[string]*clientcmdapi.AuthInfo{name: user},
	})
	return text
}

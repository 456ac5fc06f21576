package node

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// The units of the proxy and xds-server show each only a few folders. The files that they need stand among the
// cluster's keys, and a mount of a single file would miss its replacement. So each is given a folder of copies.
const (
	// givenDir is closed to other users, since xds-server's own user must be able to read the keys inside.
	givenDir = configDir + "/given"

	proxyDir = givenDir + "/proxy"
	proxyCA  = proxyDir + "/ca.crt"
	// A kubelet uses the certificate that it has rotated, even if its kubeconfig holds another.
	ownIdentity, rotatedIdentity = proxyDir + "/kubelet.conf", proxyDir + "/kubelet-rotated.conf"
	proxyClientCert              = proxyDir + "/client.pem"

	xdsDir          = givenDir + "/xds-server"
	xdsCA           = xdsDir + "/ca.crt"
	xdsConf         = xdsDir + "/xds-server.conf"
	xdsGivenClient  = xdsDir + "/xds-server-client.pem"
	xdsGivenServing = xdsDir + "/xds-server.pem"
)

// give writes a file in givenDir.
func (p *pass) give(name string, content []byte) error {
	if !p.DryRun {
		if err := errors.Join(makeFolder(p.path(givenDir)), os.Chmod(p.path(givenDir), 0o700)); err != nil { //nolint:gosec // It is a folder.
			return err
		}
	}
	return p.write(name, content, 0o644)
}

func (p *pass) giveCopy(name, source string) error {
	text, err := p.read(source)
	if err != nil {
		return err
	}
	return p.give(name, text)
}

func (p *pass) giveToXDSServer() error {
	// The paths are relative to the kubeconfig. The files are read again as they change.
	client := path.Base(xdsGivenClient)
	config := writeKubeconfig(&clientcmdapi.Cluster{Server: "https://" + p.record.Local, CertificateAuthority: path.Base(xdsCA)},
		&clientcmdapi.AuthInfo{ClientCertificate: client, ClientKey: client})
	return errors.Join(p.giveCopy(xdsCA, clusterCA), p.giveCopy(xdsGivenClient, xdsClientCert), p.giveCopy(xdsGivenServing, xdsServingCert), p.give(xdsConf, config))
}

func (p *pass) giveToProxy() error {
	rotated := identityFor(&clientcmdapi.AuthInfo{ClientCertificate: kubeletCert, ClientKey: kubeletCert})
	return errors.Join(p.giveCopy(proxyCA, ownCA), p.give(rotatedIdentity, rotated))
}

func identityFor(user *clientcmdapi.AuthInfo) []byte {
	return writeKubeconfig(&clientcmdapi.Cluster{Server: "https://" + Endpoint}, user)
}

// giveKubeletCertificate copies that of kubelet.conf. What is wrong with that file is told when the kubelet is moved.
func (p *pass) giveKubeletCertificate() error {
	var own tls.Certificate
	k, err := p.readKubeconfig(kubeletConf)
	if err == nil {
		own, err = p.certificateOf(k)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return errors.Join(p.remove(ownIdentity), p.remove(proxyClientCert))
	} else if err != nil {
		return nil //nolint:nilerr // See above.
	}
	text, err := encodePair(own)
	if err != nil {
		return err
	}
	// xds-server is shown the later of the two. With rotateCertificates: false, the first node has only the one in kubelet.conf.
	later := text
	if rotated, err := p.read(kubeletCert); err == nil {
		if pair, err := tls.X509KeyPair(rotated, rotated); err == nil && pair.Leaf.NotBefore.After(own.Leaf.NotBefore) {
			later = rotated
		}
	}
	return errors.Join(p.give(ownIdentity, identityFor(&clientcmdapi.AuthInfo{ClientCertificateData: text, ClientKeyData: text})), p.give(proxyClientCert, later))
}

func encodePair(pair tls.Certificate) ([]byte, error) {
	var chain []*x509.Certificate
	for _, der := range pair.Certificate {
		chain = append(chain, &x509.Certificate{Raw: der})
	}
	certText, certErr := cert.EncodeCertificates(chain...)
	key, keyErr := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	return append(certText, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), errors.Join(certErr, keyErr)
}

// proxyMounts describes what the proxy's unit mounts from outside our own folders. A mount keeps showing
// what has been replaced, as kubeadm reset does to the kubelet's folder, so the proxy is restarted when this changes.
func (p *pass) proxyMounts() (string, error) {
	// The kubelet would make it only during the join, which a restart of the proxy could disturb.
	if dir := path.Dir(kubeletCert); !p.exists(dir) && p.announce("make %s", dir) {
		p.noteFolders(dir)
		if err := errors.Join(p.note(proxyUnit, ""), makeFolder(p.path(dir))); err != nil {
			return "", err
		}
	}
	mounts := []string{path.Dir(kubeletCert)}
	if slices.ContainsFunc(p.seeds(), func(seed string) bool { return !address.IsIP(address.HostOf(seed)) }) {
		mounts = append(mounts, "/etc/hosts", "/etc/resolv.conf")
	}
	var inodes []uint64
	for _, name := range mounts {
		inodes = append(inodes, inodeOf(p.path(name)))
	}
	return fmt.Sprint(inodes), nil
}

package node

import (
	"crypto/tls"
	"crypto/x509"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/internal/nodeproxy/identity"
)

// The guest's tests look from inside the real sandboxes.
func TestEachServiceSeesTheFilesOfItsFlagsAndNoKeyOfTheCluster(t *testing.T) {
	simulate(t, func(r *rig) {
		r.initialize(Endpoint)
		r.want(r.install())
		if mode := must(os.Stat(r.path(givenDir))).Mode().Perm(); mode != 0o700 {
			r.t.Errorf("%s has the mode %o", givenDir, mode)
		}
		for unit, forbidden := range map[string][]string{proxyUnit: {xdsClientCert, xdsServingCert}, xdsUnit: {kubeletCert, proxyClientCert}} {
			var mounts []string
			for _, line := range regexp.MustCompile(`(?m)^(BindReadOnlyPaths|StateDirectory)=(.*)`).FindAllStringSubmatch(r.text(unitDir+"/"+unit), -1) {
				for name := range strings.FieldsSeq(line[2]) {
					mounts = append(mounts, map[string]string{"StateDirectory": "/var/lib/"}[line[1]]+strings.TrimPrefix(name, "-"))
				}
			}
			for _, flag := range regexp.MustCompile(`=(/\S+)`).FindAllStringSubmatch(r.text("/etc/default/"+strings.TrimSuffix(unit, ".service")), -1) {
				if !regexp.MustCompile("^(" + strings.Join(mounts, "|") + ")/").MatchString(flag[1]) {
					r.t.Errorf("%s cannot see %s", unit, flag[1])
				}
			}
			for _, mount := range mounts {
				_ = filepath.WalkDir(r.path(mount), func(name string, _ fs.DirEntry, _ error) error {
					text, _ := os.ReadFile(name)
					for _, secret := range append(forbidden, clusterCAKey, adminConf) {
						if string(text) == r.text(secret) {
							r.t.Errorf("%s can read %s as %s", unit, secret, name)
						}
					}
					return nil
				})
			}
		}
	})
}

func TestTheProxyIsGivenTheKubeletsCertificate(t *testing.T) {
	simulate(t, func(r *rig) {
		// With rotateCertificates: false, kubeadm init leaves the only one in kubelet.conf.
		r.initialize(Endpoint)
		text := []byte(r.text(kubeletCert))
		own := must(tls.X509KeyPair(text, text))
		must(0, os.Remove(r.path(kubeletCert)))
		r.put(kubeletConf, writeKubeconfig(&clientcmdapi.Cluster{Server: "https://" + first, CertificateAuthorityData: r.ca.text},
			&clientcmdapi.AuthInfo{ClientCertificateData: text, ClientKeyData: text}))
		r.want(r.install())
		given := regexp.MustCompile(`--xds-cert-file=(\S+)`).FindStringSubmatch(r.text("/etc/default/apilb-proxy"))[1]
		if pair, err := tls.LoadX509KeyPair(r.path(given), r.path(given)); err != nil || !pair.Leaf.Equal(own.Leaf) {
			r.t.Errorf("it has no credential for xds-server: %v", err)
		}
		if identity.Follow([]string{r.path(ownIdentity)}, logr.Discard()).Match([]*x509.Certificate{own.Leaf}) == nil {
			r.t.Error("it would refuse the kubelet")
		}

		time.Sleep(day)
		r.put(kubeletCert, r.ca.sign("system:node:n"))
		r.want(r.maintain())
		r.wantRestarts()
		if r.text(given) != r.text(kubeletCert) {
			r.t.Error("it was not given the rotated one")
		}

		r.reset()
		r.want(r.maintain())
		if r.text(given)+r.text(ownIdentity) != "" {
			r.t.Error("the kubelet's key outlived the reset")
		}
	})
}

func TestTheProxyRestartsWhenTheKubeletsFolderIsReplaced(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.want(r.install())
		dir := r.path(filepath.Dir(kubeletCert))
		must(0, os.Rename(dir, dir+".old"))
		r.put(kubeletCert, r.ca.sign("system:node:n"))
		r.want(r.maintain())
		r.wantRestarts(proxyUnit)
	})
}

package node

import (
	"os"
	"strings"
	"testing"
	"time"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// These are about what happens to a node after its install.

func TestASecondCluster(t *testing.T) {
	for name, between := range map[string]func(*rig){
		"with the same CA": func(r *rig) {
			r.put(xdsStateDir+"/state.json", []byte("{}"))
			r.want(r.maintain())
			if r.text(xdsStateDir+"/state.json") != "" {
				r.t.Error("xds-server would remember the old cluster's members")
			}
		},
		"before a pass has seen the reset": func(r *rig) { r.set(func() { r.ca = newAuthority() }) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.initialize(Endpoint)
				r.want(r.install())
				r.reset()
				between(r)
				r.set(func() { r.applied = nil })
				r.initialize(Endpoint)
				r.want(r.maintain())
				if len(r.applied) == 0 {
					r.t.Error("xds-server has no roles there")
				}
			})
		})
	}
}

func TestAControlPlaneNodeReturnsAsAWorker(t *testing.T) {
	simulate(t, func(r *rig) {
		r.initialize(Endpoint)
		r.want(r.install())
		r.reset()
		r.want(r.maintain())
		r.join(Endpoint)
		r.want(r.status(), "has found none")
		r.want(r.maintain())
		r.wantKubelet(movedConf)
		r.want(r.status())
	})
}

func TestAControlPlaneNodeIsNeverToldToReset(t *testing.T) {
	simulate(t, func(r *rig) {
		r.initialize(Endpoint)
		r.want(r.install())
		time.Sleep(366 * day)
		r.set(func() { r.ca = newAuthority() })
		for _, err := range []error{r.status(), r.maintain()} {
			r.want(err, "certificate expired", "kubeadm certs renew all", "kubelet-client*", "--node-name n --apiserver-advertise-address 192.0.2.11 ", "kubelet-finalize")
			if strings.Contains(err.Error(), "reset") {
				r.t.Error(err)
			}
		}
	})
}

func TestAnExpiredCertificateThatTheKubeletHasReplaced(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		own := []byte(r.text(kubeletCert))
		r.put(kubeletConf, writeKubeconfig(&clientcmdapi.Cluster{Server: "https://" + balancer, CertificateAuthorityData: r.ca.text},
			&clientcmdapi.AuthInfo{ClientCertificateData: own, ClientKeyData: own}))
		r.want(r.install())
		time.Sleep(366 * day)
		r.put(kubeletCert, r.ca.sign("system:node:n"))
		r.want(r.maintain(), "set its client-certificate and client-key to "+kubeletCert)
		r.set(r.startKubelet)
		r.wantKubelet(movedConf)
	})
}

func TestAFullDiskRestartsNoKubelet(t *testing.T) {
	simulate(t, func(r *rig) {
		r.options.Pins = r.ca.pins()
		r.want(r.install(first))
		r.join(Endpoint)
		obstacle := recordFile + newSuffix
		r.put(obstacle+"/file", nil)
		for range 2 {
			r.want(r.maintain(), obstacle)
			r.wantRestarts()
		}
		must(0, os.RemoveAll(r.path(obstacle)))
		r.want(r.maintain())
		r.wantKubelet(movedConf)
	})
}

func TestALaterMoveHasTheInstallsTimeout(t *testing.T) {
	simulate(t, func(r *rig) {
		r.options.Pins, r.Patience = r.ca.pins(), 10*time.Minute
		r.want(r.install(first))
		r.Patience, r.allergic = DefaultPatience, true
		r.join(Endpoint)
		r.want(r.maintain(), "within 10m0s")

		// A node that joins again gets another try.
		r.reset()
		r.want(r.maintain())
		r.set(func() { r.allergic = false })
		r.join(Endpoint)
		r.want(r.maintain())
		r.wantKubelet(movedConf)
	})
}

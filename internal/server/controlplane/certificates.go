package controlplane

import (
	"crypto/tls"

	certutil "k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/program/metric"
)

// certificateExpiries reports the certificates in use now. Both kinds of file are read again when they change.
func (c *ControlPlane) certificateExpiries(emit metric.Emit) {
	if serving := c.config.ServingTLS; serving != nil {
		if current, err := serving.GetConfigForClient(&tls.ClientHelloInfo{}); err == nil && len(current.Certificates) > 0 {
			emit(float64(current.Certificates[0].Leaf.NotAfter.Unix()), "serving")
		}
	}
	if c.config.Cluster == nil {
		return
	}
	chain, err := certutil.ParseCertsPEM(c.config.Cluster.CertData)
	if err != nil {
		chain, err = certutil.CertsFromFile(c.config.Cluster.CertFile)
	}
	if err == nil {
		emit(float64(chain[0].NotAfter.Unix()), "kubeconfig")
	}
}

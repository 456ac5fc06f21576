package controlplane

import (
	"crypto/tls"

	"github.com/apilb/apilb/internal/program/metric"
	"github.com/apilb/apilb/pkg/snapshot"
)

// certificateExpiries reports the certificates in use now. Both kinds of file are read again when they change.
func (c *ControlPlane) certificateExpiries(emit metric.Emit) {
	if serving := c.config.ServingTLS; serving != nil {
		if current, err := serving.GetConfigForClient(&tls.ClientHelloInfo{}); err == nil && len(current.Certificates) > 0 {
			emit(float64(current.Certificates[0].Leaf.NotAfter.Unix()), "serving")
		}
	}
	if expiry := c.config.Credentials.Expiry(); !expiry.IsZero() {
		emit(float64(expiry.Unix()), "kubeconfig")
	}
}

// serverExpiries reports the apiservers' certificates.
func (c *ControlPlane) serverExpiries(emit metric.Emit) {
	for _, s := range c.apiservers.view() {
		if expiry := s.verdict.Certificate.NotAfter; !expiry.IsZero() {
			emit(float64(expiry.Unix()), snapshot.APIServers, s.Name)
		}
	}
}

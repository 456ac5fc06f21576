// Package servingca keeps the authority that the reading proxy's callers trust.
// It can vouch for one name, which no other server has, so its key is worth nothing elsewhere.
package servingca

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"sync"
	"time"
)

// Name is what a caller asks for in its TLS hello, to have its requests read.
const Name = "apilb.localhost"

const (
	// caYears outlasts the machine, since most callers read their CA only once.
	caYears = 100
	// leafLife is how long the serving certificate lasts. It is renewed halfway.
	leafLife = 48 * time.Hour
)

// Authority is safe for concurrent use.
type Authority struct {
	cert *x509.Certificate
	key  crypto.Signer

	mu   sync.Mutex
	leaf *tls.Certificate
}

func selfSign(key crypto.Signer) ([]byte, error) {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "apilb proxy"},
		// A node's clock may be wrong as it first boots.
		NotBefore: time.Unix(0, 0), NotAfter: time.Now().AddDate(caYears, 0, 0),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
		KeyUsage: x509.KeyUsageCertSign, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		PermittedDNSDomainsCritical: true, PermittedDNSDomains: []string{Name}, ExcludedDNSDomains: []string{"." + Name},
		ExcludedIPRanges: []*net.IPNet{{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}, {IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)}},
	}
	return x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
}

// Certificate is for tls.Config's GetCertificate. The certificate's key is never written down.
func (a *Authority) Certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	if a.leaf != nil && now.After(a.leaf.Leaf.NotBefore) && now.Before(a.leaf.Leaf.NotAfter.Add(-leafLife/2)) {
		return a.leaf, nil
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{CommonName: Name}, DNSNames: []string{Name}, NotBefore: now.Add(-time.Hour), NotAfter: now.Add(leafLife),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, a.cert, key.Public(), a.key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	a.leaf = &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
	return a.leaf, nil
}

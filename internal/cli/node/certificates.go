package node

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// certLife is how long xds-server's certificates last. They are renewed halfway.
const certLife = 90 * 24 * time.Hour

// ownCertificate is one of xds-server's. Its key is in the same file, so that the two change together.
type ownCertificate struct {
	file, name string
	usage      x509.ExtKeyUsage
}

var ownCertificates = []ownCertificate{
	{xdsServingCert, xdsName, x509.ExtKeyUsageServerAuth},
	{xdsClientCert, "apilb:xds-server", x509.ExtKeyUsageClientAuth},
}

// signer is the cluster's CA.
type signer struct {
	cert *x509.Certificate
	key  crypto.Signer
}

// renewCertificates needs no apiserver, so a node that has been off for long mends itself as it boots.
func (p *pass) renewCertificates() error {
	cas, err := p.readCerts(clusterCA)
	if err != nil {
		return err
	}
	ca, caErr := p.signer(cas)
	// In a rotation, a new CA is not trusted everywhere as soon as its key is here. It is once the apiserver's certificate is from it.
	apiserver, err := p.readCerts(apiserverCert)
	inUse := caErr == nil && err == nil && apiserver[0].CheckSignatureFrom(ca.cert) == nil

	var problems []error
	for _, c := range ownCertificates {
		leaf, err := p.verifyOwn(c, cas)
		switch {
		case err == nil && time.Until(leaf.NotAfter) > leaf.NotAfter.Sub(leaf.NotBefore)/2 && (!inUse || leaf.CheckSignatureFrom(ca.cert) == nil):
		case caErr != nil:
			problems = append(problems, fmt.Errorf("cannot make %s: %w; with an external CA, put a certificate for %s there, with its key", c.file, caErr, c.name))
		default:
			text, err := ca.issue(c)
			if err == nil {
				err = p.write(c.file, text, 0o600)
			}
			problems = append(problems, err)
		}
	}
	return errors.Join(problems...)
}

// verifyOwn returns the certificate if it is good now.
func (p *pass) verifyOwn(c ownCertificate, cas []*x509.Certificate) (*x509.Certificate, error) {
	text, err := p.read(c.file)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(text, text)
	if err == nil {
		_, err = pair.Leaf.Verify(x509.VerifyOptions{Roots: poolOf(cas), KeyUsages: []x509.ExtKeyUsage{c.usage}})
	}
	return pair.Leaf, err
}

// signer finds, among the CAs, the one whose key the node has.
func (p *pass) signer(cas []*x509.Certificate) (signer, error) {
	text, err := p.read(clusterCAKey)
	if err != nil {
		return signer{}, err
	}
	parsed, _ := keyutil.ParsePrivateKeyPEM(text)
	key, signs := parsed.(crypto.Signer)
	i := slices.IndexFunc(cas, func(ca *x509.Certificate) bool {
		public, compares := ca.PublicKey.(interface{ Equal(crypto.PublicKey) bool })
		return signs && compares && public.Equal(key.Public()) && !time.Now().Before(ca.NotBefore) && time.Now().Before(ca.NotAfter)
	})
	if i < 0 {
		return signer{}, fmt.Errorf("%s is not the key of a certificate in %s that is valid now", clusterCAKey, clusterCA)
	}
	return signer{cas[i], key}, nil
}

func (s signer) issue(c ownCertificate) ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		// Other nodes' clocks may be behind.
		Subject: pkix.Name{CommonName: c.name}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(certLife),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{c.usage}, BasicConstraintsValid: true,
	}
	if c.usage == x509.ExtKeyUsageServerAuth {
		template.DNSNames = []string{c.name}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, s.cert, key.Public(), s.key)
	if err != nil {
		return nil, err
	}
	certText, certErr := cert.EncodeCertificates(&x509.Certificate{Raw: der})
	keyText, keyErr := keyutil.MarshalPrivateKeyToPEM(key)
	return append(certText, keyText...), errors.Join(certErr, keyErr)
}

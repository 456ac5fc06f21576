// Package testpki makes certificates for tests. It panics on failure.
package testpki

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"time"
)

// Pair is a certificate and its key, in PEM.
type Pair struct {
	Cert, Key []byte
	parsed    *x509.Certificate
	signer    *ecdsa.PrivateKey
}

// Lifetime is how long a certificate lasts by default. A shorter time would count as expiring soon.
const Lifetime = 365 * 24 * time.Hour

// NewCA returns a self-signed authority.
func NewCA(name string) *Pair {
	return create(&x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}, Lifetime, nil)
}

// Issue returns a certificate for a server with the given names and addresses, or for a client called name.
func (p *Pair) Issue(name string, hosts ...string) *Pair { return p.IssueFor(Lifetime, name, hosts...) }

// IssueFor is Issue for a certificate that expires after the given time.
func (p *Pair) IssueFor(lifetime time.Duration, name string, hosts ...string) *Pair {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, KeyUsage: x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return create(template, lifetime, p)
}

// IssueUser returns a client's certificate, with its groups where Kubernetes looks for them.
func (p *Pair) IssueUser(name string, groups ...string) *Pair {
	return create(&x509.Certificate{
		Subject: pkix.Name{CommonName: name, Organization: groups}, KeyUsage: x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, Lifetime, p)
}

func create(template *x509.Certificate, lifetime time.Duration, ca *Pair) *Pair {
	// synctest's clock starts in 2000.
	template.NotBefore, template.NotAfter = time.Unix(0, 0), time.Now().Add(lifetime)
	p := &Pair{parsed: template, signer: must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))}
	if ca == nil {
		ca = p
	}
	der := must(x509.CreateCertificate(rand.Reader, template, ca.parsed, p.signer.Public(), ca.signer))
	p.parsed = must(x509.ParseCertificate(der))
	p.Cert = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	p.Key = pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: must(x509.MarshalECPrivateKey(p.signer))})
	return p
}

// Write saves name.crt and name.key in a folder, and returns their paths.
func (p *Pair) Write(dir, name string) (cert, key string) {
	cert, key = filepath.Join(dir, name+".crt"), filepath.Join(dir, name+".key")
	must(0, os.WriteFile(cert, p.Cert, 0o600))
	must(0, os.WriteFile(key, p.Key, 0o600))
	return cert, key
}

// Config returns a TLS config that presents own, if it is not nil, and trusts the authority.
func (p *Pair) Config(own *Pair) *tls.Config {
	pool := x509.NewCertPool()
	pool.AddCert(p.parsed)
	config := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: pool, ClientCAs: pool, ClientAuth: tls.VerifyClientCertIfGiven}
	if own != nil {
		config.Certificates = []tls.Certificate{must(tls.X509KeyPair(own.Cert, own.Key))}
	}
	return config
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

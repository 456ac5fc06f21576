// Package servingca keeps the authority that the reading proxy's callers trust.
// It can vouch only for one name and for loopback addresses, so its key is worth nothing on another machine.
package servingca

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/util/cert"
)

// Name is what a caller asks for in its TLS hello, to have its requests read.
const Name = "apilb.localhost"

const (
	// caYears outlasts the machine, since most callers read their CA only once.
	caYears = 100
	// leafLife is how long the serving certificate lasts. It is renewed halfway.
	leafLife = 48 * time.Hour
)

// Authority is safe for concurrent use, once Upgrade has returned.
type Authority struct {
	dir  string
	cert *x509.Certificate
	key  crypto.Signer

	mu sync.Mutex
	// leaves has a certificate for each address that is read. The zero address has the one for Name alone.
	leaves map[netip.Addr]*tls.Certificate
}

// selfSign returns a CA as PEM. keyID is nil for a new one.
func selfSign(key crypto.Signer, keyID []byte) ([]byte, error) {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "apilb proxy"}, SubjectKeyId: keyID,
		// A node's clock may be wrong as it first boots.
		NotBefore: time.Unix(0, 0), NotAfter: time.Now().AddDate(caYears, 0, 0),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
		KeyUsage: x509.KeyUsageCertSign, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		PermittedDNSDomainsCritical: true, PermittedDNSDomains: []string{Name}, ExcludedDNSDomains: []string{"." + Name},
		PermittedIPRanges: []*net.IPNet{{IP: net.IP{127, 0, 0, 0}, Mask: net.CIDRMask(8, 32)}, {IP: net.IPv6loopback, Mask: net.CIDRMask(128, 128)}},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return encode(der), err
}

func encode(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: der})
}

// CA returns the authority's certificate as PEM.
func (a *Authority) CA() []byte { return encode(a.cert.Raw) }

// Certificate is for tls.Config's GetCertificate. The certificate's key is never written down.
func (a *Authority) Certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	dialled := dialledAddress(hello)
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	if held := a.leaves[dialled]; held != nil && now.After(held.Leaf.NotBefore) && now.Before(held.Leaf.NotAfter.Add(-leafLife/2)) {
		return held, nil
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{CommonName: Name}, DNSNames: []string{Name}, IPAddresses: addressesFor(dialled),
		NotBefore: now.Add(-time.Hour), NotAfter: now.Add(leafLife),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, a.cert, key.Public(), a.key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	a.leaves[dialled] = &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
	return a.leaves[dialled], nil
}

// dialledAddress is zero for a caller that asks for Name. It may hold the CA of version 1, under which a certificate with any address is invalid.
func dialledAddress(hello *tls.ClientHelloInfo) netip.Addr {
	if strings.EqualFold(hello.ServerName, Name) {
		return netip.Addr{}
	}
	if hello.Conn != nil {
		if local, is := hello.Conn.LocalAddr().(*net.TCPAddr); is && local.IP.IsLoopback() {
			return local.AddrPort().Addr().Unmap()
		}
	}
	return netip.IPv6Loopback()
}

func addressesFor(dialled netip.Addr) []net.IP {
	if !dialled.IsValid() {
		return nil
	}
	addresses := []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback}
	if own := net.IP(dialled.AsSlice()); !slices.ContainsFunc(addresses, own.Equal) {
		addresses = append(addresses, own)
	}
	return addresses
}

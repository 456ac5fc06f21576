package cluster

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/internal/testutil/testpki"
)

// ServeCertificateUntil gives the server a certificate that differs from its own only in when it expires, and
// waits until new connections get it. The returned function brings the old one back, which the server takes up by itself.
func (s *APIServer) ServeCertificateUntil(t T, expiry time.Time) (restore func()) {
	t.Helper()
	before, ca := Value(os.ReadFile(s.certFile))(t), Value(tls.X509KeyPair(s.cluster.CA.Cert, s.cluster.CA.Key))(t)
	block, _ := pem.Decode(before)
	leaf := Value(x509.ParseCertificate(block.Bytes))(t)
	leaf.NotAfter = expiry.Truncate(time.Second)
	block.Bytes = Value(x509.CreateCertificate(rand.Reader, leaf, ca.Leaf, leaf.PublicKey, ca.PrivateKey))(t)
	replaceFile(t, s.certFile, pem.EncodeToMemory(block))

	roots := x509.NewCertPool()
	roots.AddCert(ca.Leaf)
	dialer := tls.Dialer{Config: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}}
	s.Await(t, "serves the new certificate", func() error {
		conn, err := dialer.DialContext(t.Context(), "tcp", s.Address)
		if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Cert.NotAfter.Equal(leaf.NotAfter) {
			return nil
		} else if err != nil {
			return err
		}
		defer conn.Close()
		return Expect(conn.(*tls.Conn).ConnectionState().PeerCertificates[0].NotAfter.Equal(leaf.NotAfter), "it serves the old one")
	})
	return func() { replaceFile(t, s.certFile, before) }
}

func (s *APIServer) distrustClients(t T) (restore func()) {
	file, holder, config := s.needs(t).clientCAFile, s.cluster.CA.Issue("tester"), s.cluster.Config(s.Address)
	config.BearerToken, config.CertData, config.KeyData = "", holder.Cert, holder.Key
	client := kubernetes.NewForConfigOrDie(config).Discovery().RESTClient()
	replaceFile(t, file, testpki.NewCA("kubernetes").Cert)
	s.Await(t, "rejects client certificates", func() error {
		err := client.Get().AbsPath("/api").Do(t.Context()).Error()
		return Expect(apierrors.IsUnauthorized(err), "got %v", err)
	})
	return func() { replaceFile(t, file, s.cluster.CA.Cert) }
}

// replaceFile renames, so that a program that watches the file never reads half of it.
func replaceFile(t T, path string, content []byte) {
	Must(t, os.WriteFile(path+".new", content, 0o600))
	Must(t, os.Rename(path+".new", path))
}

package servingca

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/testutil/testpki"
)

func must[V any](value V, err error) V {
	if err != nil {
		panic(err)
	}
	return value
}

var byName, byAddress = &tls.ClientHelloInfo{ServerName: Name}, &tls.ClientHelloInfo{}

func verify(ca []byte, leaf *x509.Certificate, name string) error {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	_, err := leaf.Verify(x509.VerifyOptions{Roots: roots, DNSName: name})
	return err
}

func TestTheFirstCAStaysGoodThroughRenewalsAndRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := filepath.Join(t.TempDir(), "new")
		path := filepath.Join(dir, certFile)
		a := must(Open(dir))
		ca := must(ReadCA(path))
		for name, change := range map[string]func(){
			"nothing": func() {},
			"years":   func() { time.Sleep(20 * 365 * 24 * time.Hour) },
			"restart": func() { a = must(Open(dir)) },
			"a crash before ca.crt was written": func() {
				must(0, os.Remove(path))
				a = must(Open(dir))
			},
			"an editor": func() {
				must(0, os.WriteFile(path, append([]byte("\ufeff"), bytes.ReplaceAll(ca, []byte("\n"), []byte("\r\n"))...), 0o600))
				a = must(Open(dir))
			},
		} {
			change()
			if err := verify(ca, must(a.Certificate(byName)).Leaf, Name); err != nil {
				t.Errorf("after %s: %v", name, err)
			}
		}
		if mode := must(os.Stat(filepath.Join(dir, keyFile))).Mode(); mode != 0o600 {
			t.Errorf("the key has mode %v", mode)
		}
	})
}

func TestTheKeyCanVouchForNoOtherMachine(t *testing.T) {
	dir := t.TempDir()
	a := must(Open(dir))
	own := []string{Name, "127.0.0.1", "127.0.0.3", "::1"}
	for _, name := range append(own, "a."+Name, "localhost", "kubernetes.default.svc", "192.0.2.1", "0.0.0.0", "2001:db8::1", "::") {
		template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), DNSNames: []string{name}}
		if ip := net.ParseIP(name); ip != nil {
			template.DNSNames, template.IPAddresses = nil, []net.IP{ip}
		}
		leaf := must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, a.cert, must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)).Public(), a.key))))
		if err := verify(must(ReadCA(filepath.Join(dir, certFile))), leaf, name); (err == nil) != slices.Contains(own, name) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestAFolderThatIsWrongIsRefusedAndLeftAlone(t *testing.T) {
	for want, spoil := range map[string]func(dir string) error{
		"is not the CA that apilb proxy makes": func(dir string) error { testpki.NewCA("kubernetes").Write(dir, "ca"); return nil },
		"does not contain any valid":           func(dir string) error { return os.WriteFile(filepath.Join(dir, certFile), nil, 0o600) },
		"restore " + keyFile:                   func(dir string) error { return os.Remove(filepath.Join(dir, keyFile)) },
		"does not match": func(dir string) error {
			return os.WriteFile(filepath.Join(dir, keyFile), testpki.NewCA("other").Key, 0o600)
		},
		"mode 600":  func(dir string) error { return os.Chmod(filepath.Join(dir, keyFile), 0o644) },
		"chmod o-w": func(dir string) error { return os.Chmod(dir, 0o777) },
	} {
		dir := t.TempDir()
		must(Open(dir))
		must(0, spoil(dir))
		before := must(os.ReadFile(filepath.Join(dir, certFile)))
		if _, err := Open(dir); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if !bytes.Equal(before, must(os.ReadFile(filepath.Join(dir, certFile)))) {
			t.Errorf("%s: ca.crt was changed", want)
		}
	}
}

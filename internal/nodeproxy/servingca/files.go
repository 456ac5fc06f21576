package servingca

import (
	"crypto"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/apilb/apilb/internal/files/textfile"
)

const (
	certFile = "ca.crt"
	// keyFile is not ca.key, so that a slip of the folder cannot lead to the cluster's.
	keyFile = "apilb-ca.key"
	maxFile = 64 << 10
)

// ReadCA returns the text of a proxy's ca.crt, and refuses any other certificate.
func ReadCA(path string) ([]byte, error) {
	text, err := textfile.Read(path, maxFile)
	if err != nil {
		return nil, err
	}
	certs, err := cert.ParseCertsPEM(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if len(certs) != 1 || !slices.Equal(certs[0].PermittedDNSDomains, []string{Name}) {
		return nil, fmt.Errorf("%s is not the CA that apilb proxy makes in a --serving-dir of its own", path)
	}
	return cert.EncodeCertificates(certs[0])
}

// Open returns the authority in a folder, and makes what is missing. It never replaces a file.
func Open(dir string) (*Authority, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil { //nolint:gosec // Callers read ca.crt.
		return nil, err
	}
	if info, err := os.Stat(dir); err == nil && info.Mode().Perm()&0o002 != 0 {
		return nil, fmt.Errorf("every user can write to %s, and so could pose as the proxy: use a new folder inside it, such as %s, or run chmod o-w on it", dir, filepath.Join(dir, "serving"))
	}
	certPath, keyPath := filepath.Join(dir, certFile), filepath.Join(dir, keyFile)
	certText, err := ReadCA(certPath)
	if errors.Is(err, fs.ErrNotExist) {
		if err = create(certPath, keyPath); err == nil {
			certText, err = ReadCA(certPath)
		}
	}
	if err != nil {
		return nil, err
	}
	keyText, err := readKey(keyPath)
	var pair tls.Certificate
	if err == nil {
		pair, err = tls.X509KeyPair(certText, keyText)
	}
	if err != nil {
		return nil, fmt.Errorf("the key of %s: %w; restore %s, or remove both and write the callers' kubeconfigs again", certPath, err, keyFile)
	}
	return &Authority{dir: dir, cert: pair.Leaf, key: pair.PrivateKey.(crypto.Signer), leaves: map[netip.Addr]*tls.Certificate{}}, nil
}

func readKey(path string) ([]byte, error) {
	if info, err := os.Stat(path); err == nil && info.Mode().Perm()&0o006 != 0 {
		return nil, fmt.Errorf("%s is open to every user, and should have mode 600", path)
	}
	return textfile.Read(path, maxFile)
}

// create writes the key first. If one is there already, as after a crash, it is used.
func create(certPath, keyPath string) error {
	fresh, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	if err := publish(keyPath, fresh, 0o600); err != nil {
		return err
	}
	text, err := readKey(keyPath)
	if err != nil {
		return err
	}
	key, err := keyutil.ParsePrivateKeyPEM(text)
	signer, signs := key.(crypto.Signer)
	if err != nil || !signs {
		return fmt.Errorf("%s holds no private key: remove it", keyPath)
	}
	ca, err := selfSign(signer, nil)
	if err != nil {
		return err
	}
	return publish(certPath, ca, 0o644)
}

// publish writes a file whole, unless it exists.
func publish(path string, text []byte, mode fs.FileMode) error {
	temp, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*")
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	_, err = temp.Write(text)
	if err := errors.Join(err, temp.Chmod(mode), temp.Sync(), temp.Close()); err != nil {
		return err
	}
	if err := os.Link(temp.Name(), path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

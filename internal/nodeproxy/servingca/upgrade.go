package servingca

import (
	"errors"
	"io/fs"
	"path/filepath"

	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/files/textfile"
)

// firstCertFile keeps the CA that an upgrade replaced.
const firstCertFile = "ca.version1.crt"

// Upgrade lets the CA of a version 1 folder, which excludes every address, vouch for loopback. It keeps the key and the
// subject, so callers that hold the old certificate go on working, and so does the release that made the folder.
func (a *Authority) Upgrade() error {
	if len(a.cert.ExcludedIPRanges) == 0 {
		return nil
	}
	text, err := selfSign(a.key, a.cert.SubjectKeyId)
	if err != nil {
		return err
	}
	certs, err := cert.ParseCertsPEM(text)
	if err != nil {
		return err
	}
	if err := publish(filepath.Join(a.dir, firstCertFile), a.CA(), 0o644); err != nil {
		return err
	}
	if err := textfile.Replace(filepath.Join(a.dir, certFile), text); err != nil {
		return err
	}
	a.cert = certs[0]
	return nil
}

// ReadFirstCA returns the CA that a folder began with. It is good for Name, and an upgrade does not change it.
func ReadFirstCA(dir string) ([]byte, error) {
	// In this order, since an upgrade may come in between.
	current, err := ReadCA(filepath.Join(dir, certFile))
	if err != nil {
		return nil, err
	}
	first, err := ReadCA(filepath.Join(dir, firstCertFile))
	if errors.Is(err, fs.ErrNotExist) {
		return current, nil
	}
	return first, err
}

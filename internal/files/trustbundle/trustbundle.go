// Package trustbundle keeps a file with a local server's CA and the cluster's, for a program to use as its ca.crt.
// The cluster's is there because some programs copy that file into kubeconfigs for others.
package trustbundle

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/files/textfile"
)

const (
	maxFile = 1 << 20
	period  = time.Second
)

// Bundle describes the file.
type Bundle struct {
	Path string
	// Own is PEM, and comes first.
	Own []byte
	// ClusterFile has the cluster's CA. Only its certificates are copied.
	ClusterFile string
}

// Write brings the file up to date. It writes in place, since a bind mount of a file does not follow a rename.
func (b Bundle) Write() error {
	want, err := b.text()
	if err != nil {
		return err
	}
	if info, err := os.Lstat(b.Path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is a folder, a link or a device: remove it, or name another file", b.Path)
	}
	f, err := os.OpenFile(b.Path, os.O_RDWR|os.O_CREATE, 0o644) //nolint:gosec // It holds only certificates.
	if err != nil {
		return err
	}
	return errors.Join(b.overwrite(f, want), f.Close())
}

// Follow repeats Write until ctx ends. After a failure the file stays as it was.
func (b Bundle) Follow(ctx context.Context, failed func(error)) {
	wait.UntilWithContext(ctx, func(context.Context) {
		if err := b.Write(); err != nil {
			failed(err)
		}
	}, period)
}

func (b Bundle) text() ([]byte, error) {
	text, err := textfile.Read(b.ClusterFile, maxFile)
	if err != nil {
		return nil, err
	}
	certs, err := cert.ParseCertsPEM(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", b.ClusterFile, err)
	}
	text, err = cert.EncodeCertificates(certs...)
	return slices.Concat(b.Own, text), err
}

func (b Bundle) overwrite(f *os.File, want []byte) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if source, err := os.Stat(b.ClusterFile); err == nil && os.SameFile(info, source) {
		return fmt.Errorf("%s is the cluster's CA itself: name another file", b.Path)
	}
	have, err := textfile.Read(b.Path, maxFile)
	if err != nil {
		return err
	}
	if bytes.Contains(have, []byte("PRIVATE KEY-----")) {
		return fmt.Errorf("%s holds a private key: name another file", b.Path)
	}
	if !bytes.Equal(have, want) {
		// Blank lines cover the rest of a longer text, so that a reader finds no piece of it before the file is cut.
		padding := bytes.Repeat([]byte{'\n'}, max(0, int(info.Size())-len(want)))
		if _, err := f.WriteAt(slices.Concat(want, padding), 0); err != nil {
			return err
		}
		if err := f.Truncate(int64(len(want))); err != nil {
			return err
		}
	}
	if mode := info.Mode().Perm(); mode&0o444 != 0o444 {
		return f.Chmod(mode | 0o444)
	}
	return nil
}

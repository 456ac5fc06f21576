// Package serviceaccount keeps a copy of a pod's ServiceAccount folder, which the pod's other containers mount in its place.
// That is how they get another ca.crt: no file can be mounted over one in the kubelet's own folder.
package serviceaccount

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/files/textfile"
)

const (
	maxFile = 1 << 20
	// period is ample, since the kubelet replaces a token minutes before it expires.
	period = time.Second
)

// Mirror names the two folders.
type Mirror struct{ From, To string }

// Copy brings every file but ca.crt up to date. If From is missing, the pod is meant to have no token, and gets none.
func (m Mirror) Copy() error {
	entries, err := os.ReadDir(m.From)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		// The kubelet's names are links into folders that start with dots.
		if name := entry.Name(); name != "ca.crt" && !strings.HasPrefix(name, ".") && !entry.IsDir() {
			err = errors.Join(err, copyFile(filepath.Join(m.From, name), filepath.Join(m.To, name)))
		}
	}
	return err
}

// Follow repeats Copy until ctx ends.
func (m Mirror) Follow(ctx context.Context, failed func(error)) {
	wait.UntilWithContext(ctx, func(context.Context) {
		if err := m.Copy(); err != nil {
			failed(err)
		}
	}, period)
}

func copyFile(from, to string) error {
	want, err := textfile.Read(from, maxFile)
	if err != nil {
		return err
	}
	if have, err := textfile.Read(to, maxFile); err != nil || !bytes.Equal(have, want) {
		if err := textfile.Replace(to, want); err != nil {
			return err
		}
	}
	if info, err := os.Stat(to); err != nil || info.Mode().Perm()&0o444 == 0o444 {
		return err
	}
	return os.Chmod(to, 0o644) //nolint:gosec // The containers may run as any users, and then the kubelet gives its own files this mode.
}

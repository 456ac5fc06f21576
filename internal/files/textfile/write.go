package textfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// abandonedAfter is the age at which a temporary file cannot be that of a write in progress.
const abandonedAfter = time.Minute

// Replace writes a file so that a crash leaves either the old text or the new.
// It keeps a symbolic link, and the mode and owner of a file that exists. A new
// file is private.
func Replace(path string, data []byte) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	dir, prefix := filepath.Dir(path), "."+filepath.Base(path)+".apilb-tmp-"
	sweep(dir, prefix)
	temp, err := os.CreateTemp(dir, prefix)
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	old, err := os.Stat(path)
	if err == nil {
		err = errors.Join(temp.Chmod(old.Mode().Perm()), keepOwner(temp, old))
	} else if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	if err == nil {
		_, err = temp.Write(data)
	}
	if err = errors.Join(err, temp.Sync(), temp.Close()); err != nil {
		return err
	}
	return os.Rename(temp.Name(), path)
}

// sweep removes what writers that were killed have left.
func sweep(dir, prefix string) {
	entries, _ := os.ReadDir(dir) // A folder may be writable and not readable.
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), prefix) {
			continue
		}
		if info, err := e.Info(); err == nil && time.Since(info.ModTime()) > abandonedAfter {
			os.Remove(filepath.Join(dir, e.Name()))
		}
	}
}

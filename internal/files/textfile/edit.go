package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// Edit passes a file's clean text to change, and saves the result as UTF-8 with
// LF line ends, as kubectl does. It takes the lock file that kubectl takes.
func Edit(path string, change func([]byte) ([]byte, error)) error {
	lock, err := os.OpenFile(path+".lock", os.O_CREATE|os.O_EXCL, 0o600) //nolint:gosec // The user names the file.
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("another program is editing it; if none is, remove %s.lock", path)
	} else if err != nil {
		return err
	}
	lock.Close()
	defer os.Remove(lock.Name())

	before, err := os.ReadFile(path) //nolint:gosec // As above.
	if err == nil {
		before, err = Clean(before)
	}
	if err != nil {
		return err
	}
	after, err := change(before)
	if err != nil || bytes.Equal(before, after) {
		return err
	}
	return Replace(path, after)
}

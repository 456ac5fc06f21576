package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
)

// Edit passes a file's clean text to change, and saves the result with the
// file's own encoding and line ends. It takes the lock file that kubectl takes.
func Edit(path string, change func([]byte) ([]byte, error)) error {
	lock, err := os.OpenFile(path+".lock", os.O_CREATE|os.O_EXCL, 0o600) //nolint:gosec // The user names the file.
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("another program is editing it; if none is, remove %s.lock", path)
	} else if err != nil {
		return err
	}
	lock.Close()
	defer os.Remove(lock.Name())

	raw, err := os.ReadFile(path) //nolint:gosec // As above.
	if err != nil {
		return err
	}
	before := Clean(raw)
	after, err := change(before)
	if err != nil || bytes.Equal(before, after) {
		return err
	}
	codec := encoding.Nop
	switch {
	case bytes.HasPrefix(raw, []byte("\xef\xbb\xbf")):
		codec = unicode.UTF8BOM
	case bytes.HasPrefix(raw, []byte("\xff\xfe")):
		codec = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	case bytes.HasPrefix(raw, []byte("\xfe\xff")):
		codec = unicode.UTF16(unicode.BigEndian, unicode.UseBOM)
	}
	if decoded, err := codec.NewDecoder().Bytes(raw); err == nil && bytes.Contains(decoded, []byte("\r\n")) {
		after = bytes.ReplaceAll(after, []byte("\n"), []byte("\r\n"))
	}
	if after, err = codec.NewEncoder().Bytes(after); err != nil {
		return err
	}
	return Replace(path, after)
}

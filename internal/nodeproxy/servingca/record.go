package servingca

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/apilb/apilb/internal/files/textfile"
)

const (
	recordFile = "serving.json"
	// version is the folder's. A folder of version 1 has no record.
	version = 2
)

// Addresses says where a proxy that uses the folder listens.
type Addresses struct {
	// Listen reads the callers that ask for Name, and Reading reads all.
	Listen  string `json:"listen"`
	Reading string `json:"reading"`
	// OnlyListenIsHeld means that systemd keeps Listen open while the proxy restarts, and not Reading.
	OnlyListenIsHeld bool `json:"onlyListenIsHeld,omitempty"`
}

type record struct {
	Version int         `json:"version"`
	Proxies []Addresses `json:"proxies"`
}

// ReadAddresses returns those of each proxy that has used a folder, the latest first.
func ReadAddresses(dir string) ([]Addresses, error) {
	path := filepath.Join(dir, recordFile)
	text, err := textfile.Read(path, maxFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var r record
	err = textfile.Decode(text, &r, false)
	switch {
	case r.Version > version:
		return nil, fmt.Errorf("%s has version %d, and this release knows only %d: use a later release", path, r.Version, version)
	case err != nil:
		return nil, fmt.Errorf("%s: %w; remove it, and restart the proxy", path, err)
	}
	return r.Proxies, nil
}

// SaveAddresses records a proxy's, in place of any that have one of the same. It writes nothing if they are there.
func SaveAddresses(dir string, own Addresses) error {
	// maxProxies bounds the record where --listen differs at each start.
	const maxProxies = 32
	proxies, err := ReadAddresses(dir)
	if err != nil || slices.Contains(proxies, own) {
		return err
	}
	others := slices.DeleteFunc(proxies, func(other Addresses) bool { return other.Listen == own.Listen || other.Reading == own.Reading })
	text, err := json.MarshalIndent(record{version, append([]Addresses{own}, others[:min(len(others), maxProxies-1)]...)}, "", "  ")
	if err != nil {
		return err
	}
	path := filepath.Join(dir, recordFile)
	if err := textfile.Replace(path, append(text, '\n')); err != nil {
		return err
	}
	return os.Chmod(path, 0o644) //nolint:gosec // Whoever makes a kubeconfig reads it.
}

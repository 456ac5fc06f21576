package node

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"hash/crc64"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// The services run copies of the programs, in programDir. So a package can be upgraded or removed under a running
// node, and the copies, which are on nobody's PATH, cannot hide a newer package.
var programNames = []string{"apilb", "apilb-proxy", "xds-server"}

// copyPrograms returns a checksum of them.
func (p *pass) copyPrograms(o Options) (string, error) {
	release := crc64.New(crc64.MakeTable(crc64.ECMA))
	for i, source := range []string{o.APILB, o.Proxy, o.XDSServer} {
		program, err := os.ReadFile(source) //nolint:gosec // It is beside this program.
		if programNames[i] == "xds-server" && errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return "", err
		}
		release.Write(program)
		if err := p.write(programDir+"/"+programNames[i], program, 0o755); err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%x", release.Sum(nil)), nil
}

// releaseLocalBin takes back the copies that earlier releases made in localBin. If this program runs from there, the user has replaced them, and they stay.
func (p *pass) releaseLocalBin(o Options) error {
	for _, program := range programNames {
		name := localBin + "/" + program
		if _, ours := p.record.Files[name]; !ours {
			continue
		}
		if filepath.Dir(o.APILB) != p.path(localBin) {
			if err := p.restore(name); err != nil {
				return err
			}
		}
		delete(p.record.Files, name)
	}
	return p.save()
}

// otherPrograms returns those, in the usual places and beside this one, that differ from what the services run.
// copied, if set, is the apilb that an install has just copied, whose folder need not be read again.
func (p *pass) otherPrograms(copied string) (others []string) {
	for _, dir := range slices.Compact(slices.Sorted(slices.Values([]string{localBin, "/usr/bin", cmp.Or(p.ProgramFolder, localBin)}))) {
		for _, program := range programNames {
			name := filepath.Join(dir, program)
			if p.path(dir) == filepath.Dir(copied) || !p.exists(name) {
				continue
			}
			text, textErr := os.ReadFile(p.path(name))
			used, usedErr := os.ReadFile(p.path(programDir + "/" + program))
			if textErr == nil && usedErr == nil && !bytes.Equal(text, used) {
				others = append(others, name)
			}
		}
	}
	return others
}

func (p *pass) programsFinding() Finding {
	if others := p.otherPrograms(""); len(others) > 0 {
		return warning("programs", "the services run the copies in %s, which differ from %s: "+
			"to use a newer release, run its apilb node install; remove an older one", programDir, some(others))
	}
	return finding("programs", "the services run copies of those that are installed", nil)
}

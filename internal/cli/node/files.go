package node

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/apilb/apilb/internal/files/textfile"
)

const (
	maxFile = 1 << 20
	// keptSuffix is added to the name of a file that was replaced, and newSuffix to one that is being written.
	keptSuffix, newSuffix = ".before-apilb", ".apilb-new"
)

func (p *pass) read(name string) ([]byte, error) {
	if text, found := p.pretended[name]; found {
		return text, nil
	}
	return textfile.Read(p.path(name), maxFile)
}

func (p *pass) exists(name string) bool {
	_, err := os.Lstat(p.path(name))
	return err == nil || p.pretended[name] != nil
}

// write gives a file that content, and keeps any that was not ours.
func (p *pass) write(name string, content []byte, mode fs.FileMode) error {
	if old, err := os.ReadFile(p.path(name)); err == nil && bytes.Equal(old, content) || p.DryRun && bytes.Equal(p.pretended[name], content) {
		return nil
	}
	if !p.announce("write %s", name) {
		p.pretended[name] = content
		return nil
	}
	if !strings.HasPrefix(name, configDir+"/") {
		if err := p.keep(name); err != nil {
			return err
		}
	}
	return replace(p.path(name), content, mode)
}

// keep makes sure that restore can undo a write. A second name keeps all of a file: its owner, its mode, and its being a link.
func (p *pass) keep(name string) error {
	if _, known := p.record.Files[name]; !known {
		p.record.Files[name] = p.exists(name)
		p.noteFolders(path.Dir(name))
	}
	if err := p.save(); err != nil || !p.record.Files[name] || p.exists(name+keptSuffix) {
		return err
	}
	return unlessMissing(os.Link(p.path(name), p.path(name+keptSuffix)))
}

// noteFolders comes before a folder is made, so that an uninstall can remove it.
func (p *pass) noteFolders(dir string) {
	for ; !p.exists(dir); dir = path.Dir(dir) {
		if !slices.Contains(p.record.Folders, dir) {
			p.record.Folders = append(p.record.Folders, dir)
		}
	}
}

// restore undoes every write of a file.
func (p *pass) restore(name string) error {
	if !p.record.Files[name] {
		return errors.Join(p.remove(name), p.remove(name+newSuffix))
	}
	if p.exists(name+keptSuffix) && p.announce("restore %s", name) {
		// The removal is for two names of one file, of which a rename leaves both.
		if err := os.Rename(p.path(name+keptSuffix), p.path(name)); err != nil {
			return err
		}
		return errors.Join(p.remove(name+keptSuffix), p.remove(name+newSuffix))
	}
	return nil
}

// remove takes a file or a whole folder.
func (p *pass) remove(name string) error {
	if p.exists(name) && p.announce("remove %s", name) {
		return os.RemoveAll(p.path(name))
	}
	return nil
}

// removeEmpty takes those folders that nothing else has come to use.
func (p *pass) removeEmpty(folders []string) {
	for _, dir := range slices.Backward(slices.Sorted(slices.Values(folders))) {
		if !p.DryRun {
			_ = os.Remove(p.path(dir))
		}
	}
}

// replace writes a file so that a crash leaves the old or the new. Unlike textfile.Replace it sets the mode, and
// replaces a link and not its target. The folder is synced, since the order of the changes must survive a loss of power.
func replace(name string, content []byte, mode fs.FileMode) error {
	if err := makeFolder(filepath.Dir(name)); err != nil {
		return err
	}
	temp, err := os.OpenFile(name+newSuffix, os.O_CREATE|os.O_TRUNC|os.O_WRONLY, 0o600) //nolint:gosec // The path is our own.
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	_, err = temp.Write(content)
	if err := errors.Join(err, temp.Chmod(mode), temp.Sync(), temp.Close()); err != nil {
		return err
	}
	if err := os.Rename(temp.Name(), name); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(name))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// makeFolder is os.MkdirAll without the umask, which could shut out the services that are not root.
func makeFolder(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeFolder(filepath.Dir(dir)); err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(dir, 0o755), os.Chmod(dir, 0o755)) //nolint:gosec // Each file has its own mode.
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

//go:build unix

package textfile

import (
	"io/fs"
	"os"
	"syscall"
)

// keepOwner matters under sudo, which would otherwise take a user's file from them.
func keepOwner(f *os.File, old fs.FileInfo) error {
	if stat, is := old.Sys().(*syscall.Stat_t); is && os.Geteuid() == 0 {
		return f.Chown(int(stat.Uid), int(stat.Gid))
	}
	return nil
}

//go:build unix

package node

import (
	"os"
	"syscall"
)

// inodeOf returns zero for a file that is missing.
func inodeOf(path string) uint64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return info.Sys().(*syscall.Stat_t).Ino
}

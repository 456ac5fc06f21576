package incluster

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// capabilities returns the calling thread's.
func capabilities() (header unix.CapUserHeader, sets [2]unix.CapUserData, err error) {
	header.Version = unix.LINUX_CAPABILITY_VERSION_3
	err = unix.Capget(&header, &sets[0])
	return header, sets, err
}

// rightToMount gives a process with no capability a user namespace, in which it is the same user. One that
// has any gets none, since they would stop working there: it can mount only if CAP_SYS_ADMIN is among them.
func rightToMount() *syscall.SysProcAttr {
	if _, sets, err := capabilities(); err != nil || sets[0].Permitted|sets[1].Permitted != 0 {
		return nil
	}
	return &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}},
		AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN},
	}
}

// mount moves the calling thread to a mount namespace of its own, and puts the view in place there.
func mount(dir string) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("making a mount namespace: %w", err)
	}
	// The pod's later mounts still arrive, and ours do not leave.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("making mounts private: %w", err)
	}
	for _, bind := range [][2]string{{accountDir, filepath.Join(dir, originalName)}, {filepath.Join(dir, viewName), accountDir}} {
		if err := unix.Mount(bind[0], bind[1], "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
			return fmt.Errorf("mounting %s: %w", bind[1], err)
		}
	}
	// This takes it from the ambient set too, so the command does not inherit what rightToMount lent.
	header, sets, err := capabilities()
	if err == nil {
		sets[0].Inheritable &^= 1 << unix.CAP_SYS_ADMIN
		err = unix.Capset(&header, &sets[0])
	}
	if err != nil {
		return fmt.Errorf("giving up the right to mount: %w", err)
	}
	return nil
}

// Package sandbox runs a program again inside a network namespace of its own,
// where packets can be dropped without touching the machine, and where nothing
// can leave by mistake. Without root it uses a user namespace.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

const marker = "APILB_E2E_SANDBOX"

// Inside reports whether this process has its own network namespace.
func Inside() bool { return os.Getenv(marker) != "" }

// Enter returns only inside the namespace, or with an error if the machine
// allows none. Otherwise it exits as the inner process does.
func Enter() error {
	if Inside() {
		return loopbackUp()
	}
	// The parent-death signal follows the thread that started the child.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(context.Background(), self, os.Args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.Env = os.Stdin, os.Stdout, os.Stderr, append(os.Environ(), marker+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("no network namespace: %w", err)
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s)
		}
	}()
	_ = cmd.Wait() // The exit code says it all.
	if cmd.ProcessState.ExitCode() == refused {
		signal.Stop(signals)
		return errors.New("no rights inside a user namespace")
	}
	os.Exit(cmd.ProcessState.ExitCode()) //nolint:gocritic // The thread ends with the process.
	return nil
}

// refused is the inner process's exit code where a namespace can be made but not used, as under AppArmor.
const refused = 99

func loopbackUp() error {
	if configure("lo", unix.SIOCSIFFLAGS, func(r *unix.Ifreq) { r.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING) }) != nil {
		os.Exit(refused)
	}
	return nil
}

// Claim gives the namespace's loopback device an IPv4 address and the rest of
// its classful network, until release is called.
func Claim(ip netip.Addr) (release func() error, err error) {
	if !Inside() {
		return nil, errors.New("there is no network namespace")
	}
	const alias = "lo:claimed"
	return func() error { return configure(alias, unix.SIOCSIFFLAGS, func(*unix.Ifreq) {}) },
		configure(alias, unix.SIOCSIFADDR, func(r *unix.Ifreq) { _ = r.SetInet4Addr(ip.AsSlice()) })
}

func configure(device string, operation uint, set func(*unix.Ifreq)) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq(device)
	if err != nil {
		return err
	}
	set(request)
	return unix.IoctlIfreq(socket, operation, request)
}

package proxy

import (
	"cmp"
	"io"
	"net"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const bufferSize = 32 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// copyBytes copies until an error, which is io.EOF at a clean end. It holds a
// buffer only while there are bytes to move, since most connections are idle
// watches. (io.Copy would splice, and hold two more descriptors for each direction.)
func copyBytes(to, from *net.TCPConn, moved func()) error {
	raw, err := from.SyscallConn()
	if err != nil {
		return err
	}
	out, err := to.SyscallConn()
	if err != nil {
		return err
	}
	var ended error
	var pending []byte
	write := func(fd uintptr) {
		if n, err := transfer(unix.SYS_WRITE, fd, pending); err == nil {
			pending = pending[n:]
		}
	}
	err = raw.Read(func(fd uintptr) (done bool) {
		buffer := buffers.Get().(*[bufferSize]byte)
		defer buffers.Put(buffer)
		for {
			n, err := transfer(unix.SYS_READ, fd, buffer[:])
			switch {
			case err == unix.EAGAIN: //nolint:errorlint // A raw errno.
				return false
			case err == unix.EINTR: //nolint:errorlint // A raw errno.
				continue
			case n <= 0:
				ended = cmp.Or(err, io.EOF)
				return true
			}
			pending = buffer[:n]
			if ended = out.Control(write); ended == nil && len(pending) > 0 {
				// The socket is full, or broken. Write waits, or says how.
				_, ended = to.Write(pending)
			}
			if pending = nil; ended != nil {
				return true
			}
			moved()
		}
	})
	return cmp.Or(err, ended)
}

// transfer reads or writes a socket that never blocks. It does not tell the
// scheduler, which would wake a thread to stand in for this one.
func transfer(call, fd uintptr, data []byte) (int, error) {
	n, _, errno := unix.RawSyscall(call, fd, uintptr(unsafe.Pointer(&data[0])), uintptr(len(data))) //nolint:gosec // How a buffer is passed to the kernel.
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// setUserTimeout ends a connection whose data goes unacknowledged. Keepalives cover only one that is idle.
func setUserTimeout(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 6000) })
}

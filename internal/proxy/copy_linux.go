package proxy

import (
	"cmp"
	"io"
	"net"
	"sync"
	"syscall"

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
	var ended error
	err = raw.Read(func(fd uintptr) (done bool) {
		buffer := buffers.Get().(*[bufferSize]byte)
		defer buffers.Put(buffer)
		for {
			n, err := unix.Read(int(fd), buffer[:])
			switch {
			case err == unix.EAGAIN: //nolint:errorlint // A raw errno.
				return false
			case err == unix.EINTR: //nolint:errorlint // A raw errno.
				continue
			case n <= 0:
				ended = cmp.Or(err, io.EOF)
				return true
			}
			if _, ended = to.Write(buffer[:n]); ended != nil {
				return true
			}
			moved()
		}
	})
	return cmp.Or(err, ended)
}

// setUserTimeout ends a connection whose data goes unacknowledged. Keepalives cover only one that is idle.
func setUserTimeout(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 6000) })
}

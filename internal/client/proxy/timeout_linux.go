package proxy

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// setUserTimeout ends a connection whose data goes unacknowledged. Keepalives cover only one that is idle.
func setUserTimeout(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 6000) })
}

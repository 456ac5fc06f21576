package nodeproxy

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// bindFreely sets IP_FREEBIND, which needs no capability and holds for IPv6 too. Where that fails, the address must exist.
func bindFreely(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1) })
}

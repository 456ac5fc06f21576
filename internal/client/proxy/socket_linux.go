package proxy

import (
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"
)

// spareFiles are kept from clients: for pings, xDS and the state file, and so that the next client can be told no.
const spareFiles = 32

// prepareSocket makes a connection end if its data goes unacknowledged. Keepalives cover only one that is idle.
func prepareSocket(raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 6000) })
}

func maxFiles() uint64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // It fails only for an unknown resource.
	return limit.Cur
}

// affordable refuses a socket that is one of the spare files. A new file gets the lowest number that is free.
func affordable(raw syscall.RawConn) (err error) {
	limit := maxFiles()
	_ = raw.Control(func(fd uintptr) {
		if uint64(fd)+spareFiles >= limit {
			err = fmt.Errorf("%w: raise the limit of %d", syscall.EMFILE, limit)
		}
	})
	return err
}

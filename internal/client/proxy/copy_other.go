//go:build !linux

package proxy

import (
	"net"
	"syscall"
)

// copyBytes copies until an error, which is io.EOF at a clean end.
func copyBytes(to, from *net.TCPConn, moved func()) error {
	buffer := make([]byte, 16<<10)
	for {
		n, err := from.Read(buffer)
		if err == nil {
			_, err = to.Write(buffer[:n])
		}
		if err != nil {
			return err
		}
		moved()
	}
}

func setUserTimeout(_, _ string, _ syscall.RawConn) error { return nil }

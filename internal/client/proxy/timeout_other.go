//go:build !linux

package proxy

import "syscall"

func setUserTimeout(_, _ string, _ syscall.RawConn) error { return nil }

//go:build !linux

package nodeproxy

import "syscall"

func bindFreely(string, string, syscall.RawConn) error { return nil }

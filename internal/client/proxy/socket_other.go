//go:build !linux

package proxy

import "syscall"

func prepareSocket(syscall.RawConn) error { return nil }

func affordable(syscall.RawConn) error { return nil }

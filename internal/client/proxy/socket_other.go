//go:build !linux

package proxy

import (
	"math"
	"syscall"
)

func maxFiles() uint64 { return math.MaxUint64 }

func prepareSocket(syscall.RawConn) error { return nil }

func affordable(syscall.RawConn) error { return nil }

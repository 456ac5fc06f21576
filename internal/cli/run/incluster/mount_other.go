//go:build !linux

package incluster

import (
	"errors"
	"syscall"
)

func rightToMount() *syscall.SysProcAttr { return nil }

func mount(string) error { return errors.New("only Linux has mount namespaces") }

//go:build !unix

package node

import (
	"context"
	"errors"
)

func lock(context.Context, string) (func(), error) {
	return nil, errors.New("apilb node needs Linux and systemd")
}

package nodeproxy

import (
	"context"
	"fmt"
	"net"

	"github.com/coreos/go-systemd/v22/activation"
)

// listenForClients takes the socket that systemd holds, if there is one. Connections wait in it during a restart.
func listenForClients(ctx context.Context, address string) (net.Listener, error) {
	inherited, err := activation.Listeners()
	switch {
	case err != nil:
		return nil, err
	case len(inherited) == 0:
		return listenOn(ctx, "--listen", address)
	}
	if tcp, is := inherited[0].(*net.TCPListener); is && len(inherited) == 1 {
		return tcp, nil
	}
	return nil, fmt.Errorf("systemd passed %d sockets: the socket unit must have one ListenStream, with a TCP address", len(inherited))
}

func listenOn(ctx context.Context, flag, address string) (net.Listener, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return listener, nil
}

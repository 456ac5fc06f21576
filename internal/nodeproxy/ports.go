package nodeproxy

import (
	"context"
	"fmt"
	"net"
	"slices"

	"github.com/coreos/go-systemd/v22/activation"
)

// clientPorts are the listeners that systemd may hold. Connections then wait in them during a restart.
type clientPorts struct {
	// reading is nil unless systemd passed a second socket.
	shared, reading net.Listener
	held            bool
}

func listenForClients(ctx context.Context, address string) (clientPorts, error) {
	inherited, err := activation.Listeners()
	if err != nil {
		return clientPorts{}, err
	}
	notTCP := func(l net.Listener) bool { _, is := l.(*net.TCPListener); return !is }
	switch {
	case len(inherited) == 0:
		shared, err := listenOn(ctx, "--listen", address)
		return clientPorts{shared: shared}, err
	case len(inherited) > 2 || slices.ContainsFunc(inherited, notTCP):
		return clientPorts{}, fmt.Errorf("systemd passed %d sockets: the socket unit must have a ListenStream with a TCP address for --listen, and may have a second for --reading-listen", len(inherited))
	case len(inherited) == 2:
		return clientPorts{shared: inherited[0], reading: inherited[1], held: true}, nil
	}
	return clientPorts{shared: inherited[0], held: true}, nil
}

// listenForPods takes an address that the machine may not have yet. The kubelet's proxy must start whether or not the pods' address has been added.
func listenForPods(ctx context.Context, address string) (net.Listener, error) {
	listener, err := (&net.ListenConfig{Control: bindFreely}).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--pod-listen: %w", err)
	}
	return listener, nil
}

func listenOn(ctx context.Context, flag, address string) (net.Listener, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return listener, nil
}

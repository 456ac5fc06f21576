package nodeproxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/apilb/apilb/internal/nodeproxy/servingca"
)

const (
	// readingOffset takes the usual 7445 to 17445, clear of the ports next to it, of NodePorts and of outgoing connections.
	readingOffset = 10000
	// readingTries is how many ports are tried from there.
	readingTries = 100
)

// readingPort returns the listener on which every caller is read, or nil. Only one that was asked for can stop
// the proxy from starting: the callers of the other ports, a kubelet among them, do not need it.
func (c Config) readingPort(ctx context.Context, authority *servingca.Authority, own clientPorts) (net.Listener, error) {
	if authority == nil {
		if own.reading != nil {
			return nil, errors.New("systemd passed a second socket, which is for reading requests: add --serving-dir, or remove that ListenStream")
		}
		return nil, nil
	}
	asked := c.ReadingListen != "" || own.reading != nil
	listener, err := c.listenForReading(ctx, authority, own)
	switch {
	case err != nil && asked:
		return nil, err
	case err != nil:
		c.Log.Error(err, "Reading only the callers that ask for "+servingca.Name+"; mend this and restart, or set --reading-listen")
		return nil, nil
	}
	addresses := servingca.Addresses{Listen: own.shared.Addr().String(), Reading: listener.Addr().String(), OnlyListenIsHeld: own.held && own.reading == nil}
	if err := servingca.SaveAddresses(c.ServingDir, addresses); err != nil {
		c.Log.Error(err, "Cannot record the reading address, so apilb kubeconfig will not find it")
	}
	c.Log.Info("Reading every caller", "address", addresses.Reading)
	return listener, nil
}

func (c Config) listenForReading(ctx context.Context, authority *servingca.Authority, own clientPorts) (net.Listener, error) {
	if err := authority.Upgrade(); err != nil {
		return nil, fmt.Errorf("--serving-dir must be writable once, so that its CA can be made good for loopback addresses: %w", err)
	}
	switch {
	case own.reading != nil:
		return own.reading, requireLoopback("the second socket from systemd", own.reading.Addr().String())
	case c.ReadingListen != "":
		if err := requireLoopback("--reading-listen", c.ReadingListen); err != nil {
			return nil, err
		}
		return listenOn(ctx, "--reading-listen", c.ReadingListen)
	}
	known, err := servingca.ReadAddresses(c.ServingDir)
	if err != nil {
		return nil, err
	}
	shared := own.shared.Addr()
	if at := slices.IndexFunc(known, func(a servingca.Addresses) bool { return a.Listen == shared.String() }); at >= 0 {
		// Kubeconfigs name it, so no other will do.
		const what = "the reading address in --serving-dir"
		if err := requireLoopback(what, known[at].Reading); err != nil {
			return nil, err
		}
		return listenOn(ctx, what, known[at].Reading)
	}
	return listenNear(ctx, shared.(*net.TCPAddr).AddrPort())
}

// listenNear takes the first free port from one that depends on the shared address, so that two proxies start from different ones.
func listenNear(ctx context.Context, shared netip.AddrPort) (listener net.Listener, err error) {
	host := shared.Addr().Unmap()
	if !host.IsLoopback() {
		host = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	first := readingOffset + shared.Port()%(2*readingOffset)
	for try := range uint16(readingTries) {
		listener, err = listenOn(ctx, "the reading address", netip.AddrPortFrom(host, first+try).String())
		if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	return listener, err
}

func requireLoopback(what, address string) error {
	if parsed, err := netip.ParseAddrPort(address); err != nil || !parsed.Addr().IsLoopback() {
		return fmt.Errorf("%s is %s, but the proxy's certificate is good only for loopback: give an address such as 127.0.0.1:17445", what, address)
	}
	return nil
}

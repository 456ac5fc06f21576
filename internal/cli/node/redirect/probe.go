package redirect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"
)

const (
	probeTimeout = 3 * time.Second
	// admitTime is how long the proxy has to turn a connection away.
	admitTime = 250 * time.Millisecond
)

var (
	errTurnedAway = errors.New("it turns connections away, as it does at its limit")
	errSilent     = errors.New("it does not react to a connection")
)

// probe returns nil if the proxy would serve a pod. It costs the apiservers nothing, since every node does it every second.
func probe(ctx context.Context, listener netip.AddrPort, ready func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	if err := admits(ctx, listener); err != nil {
		return fmt.Errorf("the proxy does not serve on %s: %w", listener, err)
	}
	if err := ready(ctx); err != nil {
		return fmt.Errorf("the proxy is not ready: %w", err)
	}
	return nil
}

// admits returns nil if the proxy waits for a connection's hello, and closes it once none can come. A connection
// alone shows little, since the kernel accepts it for a process that hangs.
func admits(ctx context.Context, listener netip.AddrPort) error {
	// Bound to the same address, so that nothing leaves the machine if that is missing.
	conn, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPortFrom(listener.Addr(), 0), listener)
	if err != nil {
		// Without the addresses, so that the same trouble has the same text.
		return errors.Unwrap(err)
	}
	defer conn.Close()
	endsBy := func(deadline time.Time) bool {
		_ = conn.SetReadDeadline(deadline) // It is open.
		_, err := conn.Read(make([]byte, 1))
		return !errors.Is(err, os.ErrDeadlineExceeded)
	}
	if endsBy(time.Now().Add(admitTime)) || conn.CloseWrite() != nil {
		return errTurnedAway
	}
	if deadline, _ := ctx.Deadline(); !endsBy(deadline) {
		return errSilent
	}
	return nil
}

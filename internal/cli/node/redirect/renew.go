package redirect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// renewEvery is the pause between probes. With probeTimeout it is less than Lapse.
	renewEvery = 750 * time.Millisecond
	// endAfter failed probes in a row end the rule before it lapses. That is before an informer's second retry, after which its waits grow long.
	// One is too few: pods keep a connection for days, so those that went to kube-proxy during a restart of the proxy would stay there.
	endAfter = 3
)

// Renewer keeps the rule in force while the proxy serves. It needs CAP_NET_ADMIN, and no credential.
type Renewer struct {
	// Service must be a ValidService.
	Service netip.AddrPort
	// ProxyReady asks the proxy whether it has a healthy apiserver.
	ProxyReady func(context.Context) error
	// Report is told each new reason for which the rule is not renewed, and nil when it is.
	Report func(error)
}

// Run renews the rule until ctx ends, and then leaves it to lapse.
func (r Renewer) Run(ctx context.Context) error {
	if err := load(ctx, Exec, r.Service); err != nil {
		return err
	}
	last, failures := "nothing has been reported", 0
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		err := probe(ctx, Listener(r.Service), r.ProxyReady)
		s := leave
		failures++
		switch {
		case ctx.Err() != nil:
			return
		case err == nil:
			s, failures = renew, 0
		case failures >= endAfter:
			s = end
		}
		err = errors.Join(err, r.tell(ctx, s))
		text := fmt.Sprint(err)
		if text != last && ctx.Err() == nil {
			r.Report(err)
		}
		last = text
	}, renewEvery)
	return nil
}

// tell sends a signal, and first restores the table if a firewall's reload has flushed it, or the address if a network manager has removed it.
func (r Renewer) tell(ctx context.Context, s signal) error {
	if s.send(r.Service) {
		return nil
	}
	if err := load(ctx, Exec, r.Service); err != nil {
		return err
	}
	if !s.send(r.Service) {
		return fmt.Errorf("the table has no effect: see nft list table inet %s", Table)
	}
	return nil
}

// signal is a datagram to the chain "renewal".
//
// To renew with nft would take a transaction each second. Each makes every program that is
// reading the rules start again, and kube-proxy's can take longer than that to read.
type signal byte

const (
	// leave changes nothing. It is sent because the table also guards the listener, and so must be there even if the rule has lapsed.
	leave signal = iota
	renew
	end
)

// send reports whether the chain is in place: it drops the datagram, which fails the write.
func (s signal) send(service netip.AddrPort) bool {
	// From the same address, so that nothing leaves the machine if that is missing.
	ip := Listener(service).Addr().AsSlice()
	conn, err := net.DialUDP("udp", &net.UDPAddr{IP: ip}, &net.UDPAddr{IP: ip, Port: int(service.Port())})
	if err != nil {
		return false
	}
	defer conn.Close()
	_, err = conn.Write([]byte{byte(s)})
	return errors.Is(err, syscall.EPERM)
}

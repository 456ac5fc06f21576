// Package redirect sends a node's connections to the kubernetes Service to that node's proxy, with nftables.
//
// The rule matches only while a set holds the Service's port, and that element has a timeout. So
// whatever becomes of the proxy or of the process that renews the element, kube-proxy takes over.
package redirect

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"time"
)

// Lapse is how long the rule outlasts its last renewal.
const Lapse = 5 * time.Second

// The proxy listens for pods on an address of the loopback device. It cannot be 127.0.0.1, which pods
// reach only with route_localnet, and that would open every loopback port to the node's neighbours.
// The port is the one that the proxy has on 127.0.0.1, so no other program can hold it for all addresses.
var (
	listener4 = netip.MustParseAddrPort("169.254.74.45:7445")
	listener6 = netip.MustParseAddrPort("[fd61:7069:6c62::7445]:7445")
)

// Listener returns the proxy's --pod-listen for a Service, whose IP family it shares.
func Listener(service netip.AddrPort) netip.AddrPort {
	if service.Addr().Is4() {
		return listener4
	}
	return listener6
}

// ValidService reports whether an address can be a Service's. Only such a one may go into a rule, since a zone is free text.
func ValidService(service netip.AddrPort) bool {
	ip := service.Addr()
	return ip.IsGlobalUnicast() && ip.Zone() == "" && !ip.Is4In6() && service.Port() != 0 && ip != listener6.Addr()
}

// Runner runs a program with some input, and returns its output.
type Runner func(ctx context.Context, input, program string, args ...string) (string, error)

// Exec is the Runner for this machine.
func Exec(ctx context.Context, input, program string, args ...string) (string, error) {
	var complaint strings.Builder
	cmd := exec.CommandContext(ctx, program, args...) //nolint:gosec // The arguments are our own.
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &complaint
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s %s: %w", program, strings.Join(args, " "), err)
		if complaint.Len() > 0 {
			err = fmt.Errorf("%w: %s", err, strings.TrimSpace(complaint.String()))
		}
	}
	return string(out), err
}

// Supported returns nil if this machine has the programs, and its kernel accepts the rules. It changes nothing.
func Supported(ctx context.Context, run Runner) error {
	if _, err := run(ctx, "", "ip", "-Version"); err != nil {
		return fmt.Errorf("install iproute2: %w", err)
	}
	if _, err := run(ctx, rules(netip.MustParseAddrPort("10.96.0.1:443"), 0), "nft", "--check", "--file", "-"); err != nil {
		return fmt.Errorf("install nftables 1.0.1 or later, on Linux 5.4 or later: %w", err)
	}
	return nil
}

// load adds the listener's address, and replaces the table with one whose rule has yet to be renewed.
func load(ctx context.Context, run Runner, service netip.AddrPort) error {
	// The table comes first, since it keeps other machines from the address.
	if _, err := run(ctx, rules(service, os.Geteuid()), "nft", "--file", "-"); err != nil {
		return err
	}
	// With these options the node does not choose it as the source of its own connections to others.
	options := []string{"scope", "host"}
	if service.Addr().Is6() {
		options = []string{"nodad", "preferred_lft", "0"}
	}
	_, err := run(ctx, "", "ip", append([]string{"address", "replace", Listener(service).Addr().String(), "dev", "lo"}, options...)...)
	return err
}

// RemoveTable sends new connections to kube-proxy at once. There need be no table.
func RemoveTable(ctx context.Context, run Runner) error {
	_, err := run(ctx, deleteTable, "nft", "--file", "-")
	return unlessNotFound(err)
}

// RemoveAddress is for after the proxy has closed the pods' connections, which would otherwise go silent. There need be no address.
func RemoveAddress(ctx context.Context, run Runner) error {
	for _, listener := range []netip.AddrPort{listener4, listener6} {
		if _, err := run(ctx, "", "ip", "address", "flush", "dev", "lo", "to", listener.Addr().String()); err != nil {
			return unlessNotFound(err)
		}
	}
	return nil
}

// unlessNotFound lets a node that has lost a program be uninstalled. What stays behind redirects nothing, and goes at the next boot.
func unlessNotFound(err error) error {
	if errors.Is(err, exec.ErrNotFound) {
		return nil
	}
	return err
}

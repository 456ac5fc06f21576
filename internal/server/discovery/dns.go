package discovery

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"

	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// Resolver turns names into addresses, which are all that Envoy takes from EDS.
type Resolver struct {
	resolver *net.Resolver
	// absent holds the names that have been reported as not existing.
	absent *sync.Map
}

// NewResolver returns one that asks the DNS server at "host:port", or the system's if that is empty.
func NewResolver(server string) Resolver {
	if server == "" {
		return Resolver{net.DefaultResolver, &sync.Map{}}
	}
	return Resolver{&net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return (&net.Dialer{}).DialContext(ctx, network, server)
	}}, &sync.Map{}}
}

// CheckDNSName refuses what Lookup could not take.
func CheckDNSName(name string) error {
	if _, err := parseDNSName(name); err != nil {
		return fmt.Errorf("%w; give NAME:PORT for A and AAAA records, or _SERVICE._tcp.NAME for SRV", err)
	}
	return nil
}

func parseDNSName(name string) (string, error) {
	if isSRV(name) {
		return address.Host(name)
	}
	return address.HostPort(name)
}

func isSRV(name string) bool { return strings.HasPrefix(strings.TrimSpace(name), "_") }

// Lookup returns the members behind "name:port", or behind an SRV name. The
// priorities and weights of SRV records are not used.
func (r Resolver) Lookup(ctx context.Context, name string) ([]Member, error) {
	name, err := parseDNSName(name)
	if err != nil {
		return nil, err
	}
	if !isSRV(name) {
		return r.Resolve(ctx, []Member{{Address: name}})
	}
	_, records, err := r.resolver.LookupSRV(ctx, "", "", name)
	if err != nil {
		return nil, err
	}
	var named []Member
	for _, record := range records {
		if hostPort, err := address.HostPort(net.JoinHostPort(record.Target, strconv.Itoa(int(record.Port)))); err == nil {
			named = append(named, Member{Address: hostPort})
		}
	}
	return r.Resolve(ctx, named)
}

// Resolve replaces each member that has a name with one for each of its
// addresses. A name that does not exist is left out, unless none does. Any
// other failure fails it all, so that a hiccup in DNS removes nobody.
func (r Resolver) Resolve(ctx context.Context, named []Member) ([]Member, error) {
	var members []Member
	missing := errors.New("DNS names no server")
	for _, m := range named {
		host, port, _ := net.SplitHostPort(m.Address)
		if address.IsIP(host) {
			members = append(members, m)
			continue
		}
		ips, err := r.resolver.LookupNetIP(ctx, "ip", host)
		if dnsErr, is := errors.AsType[*net.DNSError](err); is && dnsErr.IsNotFound {
			missing = err
			if _, said := r.absent.LoadOrStore(host, true); !said {
				klog.FromContext(ctx).Error(err, "A server's name does not exist, and is left out until it does", "name", host)
			}
		} else if err != nil {
			return nil, err
		} else {
			r.absent.Delete(host)
		}
		for _, ip := range ips {
			m.Address = net.JoinHostPort(ip.Unmap().String(), port)
			members = append(members, m)
		}
	}
	if len(members) == 0 {
		return nil, missing
	}
	return members, nil
}

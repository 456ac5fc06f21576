package address

import (
	"fmt"
	"net"
)

// Map rewrites advertised addresses. Each side of an entry is a host, or a
// host and port. An entry with a port wins over one without.
type Map map[string]string

// NewMap checks the entries and makes their spelling canonical.
func NewMap(entries map[string]string) (Map, error) {
	m := Map{}
	for from, to := range entries {
		key, err := HostOrHostPort(from)
		if err == nil {
			m[key], err = HostOrHostPort(to)
		}
		if err != nil {
			return nil, fmt.Errorf("entry %q: %w; write ADVERTISED=REACHABLE, each a host or HOST:PORT", from+"="+to, err)
		}
	}
	return m, nil
}

// Apply returns where to reach a canonical "host:port".
func (m Map) Apply(hostPort string) string {
	host, port, _ := net.SplitHostPort(hostPort)
	to, found := m[hostPort]
	if !found {
		if to, found = m[host]; !found {
			return hostPort
		}
	}
	if _, _, err := net.SplitHostPort(to); err == nil {
		return to
	}
	return net.JoinHostPort(to, port)
}

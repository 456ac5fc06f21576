package address

import (
	"cmp"
	"errors"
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
		if err := m.add(from, to); err != nil {
			return nil, err
		}
	}
	return m, nil
}

func (m Map) add(from, to string) error {
	key, keyErr := HostOrHostPort(from)
	value, valueErr := HostOrHostPort(to)
	err := cmp.Or(keyErr, valueErr)
	if err == nil && (isPort(key) || isPort(value)) {
		err = errors.New("a port alone names no machine")
	}
	if err != nil {
		return fmt.Errorf("entry %q: %w; write ADVERTISED=REACHABLE, each a host or HOST:PORT", from+"="+to, err)
	}
	if other, twice := m[key]; twice && other != value {
		return fmt.Errorf("%s is mapped to both %s and %s: keep one", key, min(other, value), max(other, value))
	}
	m[key] = value
	return nil
}

// Apply returns where to reach a canonical "host:port".
func (m Map) Apply(hostPort string) string {
	host, port, _ := net.SplitHostPort(hostPort)
	to := cmp.Or(m[hostPort], m[host])
	if to == "" {
		return hostPort
	}
	if _, _, err := net.SplitHostPort(to); err == nil {
		return to
	}
	return net.JoinHostPort(to, port)
}

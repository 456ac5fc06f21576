// Package address parses servers' addresses into one spelling, and maps
// advertised addresses to reachable ones.
package address

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Host returns an IP address or DNS name in its canonical spelling.
func Host(text string) (string, error) {
	text = strings.TrimSpace(text)
	if ip, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(text, "["), "]")); err == nil {
		return ip.Unmap().String(), nil
	}
	name := strings.ToLower(text)
	// Container runtimes hand out names with underscores, and resolvers accept them.
	if len(validation.IsDNS1123Subdomain(strings.ReplaceAll(strings.TrimSuffix(name, "."), "_", "x"))) > 0 {
		return "", fmt.Errorf("%q is not an IP address or a DNS name", text)
	}
	return name, nil
}

// HostPort returns "host:port" in its canonical spelling.
func HostPort(text string) (string, error) {
	host, port, err := split(text)
	if err != nil {
		return "", err
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return "", fmt.Errorf("%q needs a port from 1 to 65535", text)
	}
	if host, err = Host(host); err != nil {
		return "", err
	}
	return net.JoinHostPort(host, strconv.FormatUint(number, 10)), nil
}

// split is net.SplitHostPort for what people type and paste.
func split(text string) (host, port string, err error) {
	if _, _, found := strings.Cut(text, "://"); found {
		// A URL may hold a password, so the error does not repeat it.
		return "", "", errors.New("a URL is not HOST:PORT: leave out the scheme, as in 10.0.0.1:6443")
	}
	if host, port, err = net.SplitHostPort(trim(text)); err != nil {
		return "", "", fmt.Errorf("%q is not HOST:PORT, such as 10.0.0.1:6443 or [fd00::1]:6443", text)
	}
	return strings.TrimSpace(host), strings.TrimSpace(port), nil
}

// trim removes what is left around an address that was copied from a URL or a list.
func trim(text string) string {
	return strings.TrimSpace(strings.TrimRight(strings.TrimSpace(text), "/, "))
}

// isPort reports text that is a port and nothing else, although DNS would allow it as a name.
func isPort(text string) bool {
	_, err := strconv.ParseUint(trim(text), 10, 16)
	return err == nil
}

// onLoopback gives a port alone the one host that cannot expose anything.
func onLoopback(text string) string {
	if isPort(text) {
		return "127.0.0.1:" + trim(text)
	}
	return text
}

// Dial is HostPort for an address that a user gives to connect to. A port alone is on 127.0.0.1.
func Dial(text string) (string, error) { return HostPort(onLoopback(text)) }

// Listen returns an address for net.Listen, in its canonical spelling. A port alone is
// on 127.0.0.1, an empty host is every interface, and port 0 of a host is any free one.
func Listen(text string) (string, error) {
	if trim(text) == "0" {
		// Some programs take it for "off".
		return "", errors.New(`"0" is not an address: give a port, or 127.0.0.1:0 for any free one`)
	}
	host, port, err := split(onLoopback(text))
	if err != nil {
		return "", err
	}
	number, err := net.DefaultResolver.LookupPort(context.Background(), "tcp", port)
	if err != nil {
		return "", fmt.Errorf("%q needs a port from 0 to 65535", text)
	}
	if host != "" {
		if host, err = Host(host); err != nil {
			return "", err
		}
	}
	return net.JoinHostPort(host, strconv.Itoa(number)), nil
}

// HostOrHostPort is HostPort for text whose port is optional.
func HostOrHostPort(text string) (string, error) {
	if host, err := Host(trim(text)); err == nil {
		return host, nil
	}
	return HostPort(text)
}

// WithPort is HostPort for text that may leave out the port, but not the host.
func WithPort(text string, port uint32) (string, error) {
	if isPort(text) {
		return "", fmt.Errorf("%q is a port alone: give HOST or HOST:PORT", text)
	}
	if host, err := Host(trim(text)); err == nil {
		text = net.JoinHostPort(host, strconv.FormatUint(uint64(port), 10))
	}
	return HostPort(text)
}

// Split returns the parts of an address that HostPort has accepted.
func Split(hostPort string) (host string, port uint32) {
	host, digits, _ := net.SplitHostPort(hostPort)
	number, _ := strconv.ParseUint(digits, 10, 16)
	return host, uint32(number)
}

// HostOf returns the host of an address that HostPort has accepted.
func HostOf(hostPort string) string {
	host, _ := Split(hostPort)
	return host
}

// IsLoopback reports whether traffic to the host stays on this machine.
func IsLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && ip.IsLoopback()
}

// Server is an apiserver's base URL.
type Server struct {
	// Scheme is "https" or "http".
	Scheme string
	// HostPort is canonical, and always has a port.
	HostPort string
	// Prefix is the path before "/api", with no trailing slash. Usually empty.
	Prefix string
}

// String returns the URL.
func (s Server) String() string { return s.Scheme + "://" + s.HostPort + s.Prefix }

// ParseServer reads a server as a kubeconfig gives it. The scheme defaults to
// https, and the port to the scheme's.
func ParseServer(text string) (Server, error) {
	text = strings.TrimSpace(strings.TrimRight(strings.TrimSpace(text), ","))
	if strings.Contains(text, "@") {
		// The text may hold a password, so the error does not repeat it.
		return Server{}, errors.New("a server's URL must not hold credentials: put them in the kubeconfig's user")
	}
	full := text
	if hostPort, err := HostPort(text); err == nil {
		// Unlike a URL, it may have any host in brackets, so one template serves for IPv4 and IPv6.
		full = "https://" + hostPort
	} else if !strings.Contains(full, "://") {
		full = "https://" + full
	}
	u, err := url.Parse(full)
	if err != nil || isPort(text) || u.Host == "" || u.RawQuery != "" || u.Fragment != "" || strings.Count(u.Host, ":") > 1 && u.Host[0] != '[' {
		return Server{}, fmt.Errorf("%q is not a server's URL, such as https://10.0.0.1:6443 or https://[fd00::1]:6443", text)
	}
	port, known := map[string]string{"https": "443", "http": "80"}[u.Scheme]
	if !known {
		return Server{}, fmt.Errorf("%q has the scheme %q: use https or http", text, u.Scheme)
	}
	if u.Port() != "" {
		port = u.Port()
	}
	hostPort, err := HostPort(net.JoinHostPort(u.Hostname(), port))
	if err != nil {
		return Server{}, err
	}
	return Server{Scheme: u.Scheme, HostPort: hostPort, Prefix: strings.TrimRight(u.Path, "/")}, nil
}

// maxAlternates bounds a list of servers.
const maxAlternates = 256

// ParseAlternates reads a list of servers that get the credentials meant for primary.
func ParseAlternates(primary Server, texts []string) ([]Server, error) {
	if len(texts) > maxAlternates {
		return nil, fmt.Errorf("%d servers are more than the limit of %d", len(texts), maxAlternates)
	}
	var servers []Server
	for _, text := range Items(texts) {
		server, err := ParseServer(text)
		if err != nil {
			return nil, err
		}
		if primary.Scheme == "https" && server.Scheme != "https" {
			return nil, fmt.Errorf("%s would get credentials in plaintext: use https", server)
		}
		servers = append(servers, server)
	}
	return servers, nil
}

// IsIP reports whether a host is an address and not a name.
func IsIP(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}

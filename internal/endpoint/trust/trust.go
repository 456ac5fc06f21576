// Package trust sends a request to a chosen address, and accepts only an
// apiserver there. An advertised address is a hint, never an identity: a
// kubelet's certificate from the same CA is also valid for its own address. So
// an advertised server must prove a name that the user configured, or
// SharedName. Verification itself is always crypto/tls's own.
package trust

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"sync"
	"syscall"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/utils/lru"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/address"
)

// SharedName is in every apiserver's serving certificate.
const SharedName = "kubernetes.default.svc"

// maxProved is more servers than any cluster has at once.
const maxProved = 256

// ErrUnverifiable means that an advertised address was not dialled.
var ErrUnverifiable = errors.New("advertised addresses need a client that verifies TLS: " +
	"give the config a CA and no insecure-skip-tls-verify, and give a custom Transport a ServerName")

// Source is where an address came from, which decides the names it may prove.
// A tls-server-name in the config overrides them all.
type Source uint8

const (
	// Primary is the config's own server. It proves its own host, as in plain client-go.
	Primary Source = iota
	// Alternate is another server that the user named. It proves its own host,
	// or a name that an advertised server could.
	Alternate
	// Advertised came from the control plane or from discovery. It proves
	// SharedName, or the primary's host if that is a DNS name.
	Advertised
)

// Target is a server to send to.
type Target struct {
	address.Server
	Source Source
}

// Route sends requests with one set of TLS credentials: those of the round
// tripper that client-go built. It is safe for concurrent use.
type Route struct {
	next http.RoundTripper
	// names are what an alternate may prove. The first is empty, for its own host.
	names []string
	// proved holds, by Target, the index of the name that worked if the first did not.
	proved *lru.Cache
	// verifies and named describe next's TLS settings.
	verifies, named bool

	siblings *siblings

	// upgrader is the TLS config of a SPDY or WebSocket round tripper. Those
	// serve one connection at a time and own their config.
	upgrader   *tls.Config
	upgraderMu sync.Mutex
}

// NewRoute returns a route through next for a config whose server is primary.
func NewRoute(next http.RoundTripper, primary address.Server) *Route {
	r := &Route{next: next, proved: lru.New(maxProved), names: []string{"", SharedName}}
	// The kubelet on the primary's machine could prove its address, and anyone's could prove localhost.
	if host := address.HostOf(primary.HostPort); host != SharedName && !address.IsLoopback(host) && !address.IsIP(host) {
		r.names = append(r.names, host)
	}
	config, err := utilnet.TLSClientConfig(next)
	r.verifies = err == nil && primary.Scheme == "https" && (config == nil || !config.InsecureSkipVerify)
	r.named = config != nil && config.ServerName != ""
	if IsUpgrader(next) {
		r.upgrader = config
	} else if baseTransport(next) != nil {
		r.siblings = &siblings{parent: next}
	}
	return r
}

// IsUpgrader reports whether the round tripper is client-go's for SPDY or WebSocket.
func IsUpgrader(rt http.RoundTripper) bool {
	_, holder := rt.(utilnet.TLSClientConfigHolder)
	return holder
}

// Traced reports whether requests reach net/http with their httptrace hooks.
func (r *Route) Traced() bool { return r.siblings != nil }

// Reaches reports whether the route can verify the target.
func (r *Route) Reaches(t Target) bool {
	return t.Source != Advertised || r.verifies && (r.named || r.renames())
}

func (r *Route) renames() bool { return r.siblings != nil || r.upgrader != nil }

// RoundTrip sends the request that build returns, whose URL must point at the
// target. It calls build again only if a certificate was refused, when nothing
// has been sent.
func (r *Route) RoundTrip(t Target, build func() (*http.Request, error)) (*http.Response, error) {
	if !r.Reaches(t) {
		return nil, ErrUnverifiable
	}
	if t.Source == Primary || r.named || !r.verifies || !r.renames() {
		return r.send("", build)
	}
	names, first := r.names, 0
	if t.Source == Advertised {
		names = names[1:]
	}
	if index, known := r.proved.Get(t); known {
		first = index.(int)
	}
	for i := 0; ; i++ {
		index := (first + i) % len(names)
		resp, err := r.send(names[index], build)
		if err == nil && i > 0 {
			r.proved.Add(t, index)
		}
		if i == len(names)-1 || !BadCertificate(err) {
			return resp, err
		}
	}
}

// send verifies the server as name, or as next does if the name is empty.
func (r *Route) send(name string, build func() (*http.Request, error)) (*http.Response, error) {
	req, err := build()
	if err != nil {
		return nil, err
	}
	if r.upgrader != nil && !r.named {
		r.upgraderMu.Lock()
		defer r.upgraderMu.Unlock()
		r.upgrader.ServerName = name
		defer func() { r.upgrader.ServerName = "" }()
	} else if r.siblings != nil {
		resp, err := r.siblings.named(name).RoundTrip(req)
		return resp, r.blameProxy(req, err)
	}
	return r.next.RoundTrip(req)
}

// CloseIdleConnections closes the idle connections that the route itself opened.
func (r *Route) CloseIdleConnections() {
	if r.siblings != nil {
		r.siblings.closeIdle()
	}
}

// BadCertificate reports whether the error is a rejected server certificate.
func BadCertificate(err error) bool {
	_, refused := errors.AsType[*tls.CertificateVerificationError](err)
	_, misnamed := errors.AsType[x509.HostnameError](err)
	return refused || misnamed
}

// Fault says what an error shows of the server. unconnected says that the caller knows it came before there
// was a connection. Silent shows nothing yet: a timeout may be a lost packet, a reset may be of one
// stream, as when an aggregated API dies, and a lack of files is this machine's.
func Fault(err error, unconnected bool) detector.Fault {
	timeout, is := errors.AsType[net.Error](err)
	switch {
	case BadCertificate(err) || errors.Is(err, ErrUnverifiable):
		return detector.Untrusted
	case is && timeout.Timeout(), errors.Is(err, context.Canceled), errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
		return detector.Silent
	case unconnected || IsDialError(err):
		return detector.Unreachable
	default:
		return detector.Silent
	}
}

// IsDialError reports whether the error came from opening a connection.
func IsDialError(err error) bool {
	op, is := errors.AsType[*net.OpError](err)
	return is && (op.Op == "dial" || op.Op == "proxyconnect")
}

// Package trust sends a request to a chosen address, and accepts only an
// apiserver there. An advertised address is a hint, never an identity: a
// kubelet's certificate from the same CA is also valid for its own address. So
// an advertised server must prove a name that the user configured, or
// SharedName. Verification itself is always crypto/tls's own.
package trust

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"maps"
	"net/http"
	"sync"
	"sync/atomic"

	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// SharedName is in every apiserver's serving certificate.
const SharedName = "kubernetes.default.svc"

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
	proved atomic.Pointer[map[Target]int]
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
	r := &Route{next: next, names: []string{"", SharedName}}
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
	proved := r.proved.Load()
	if proved != nil {
		first = (*proved)[t]
	}
	for i := 0; ; i++ {
		index := (first + i) % len(names)
		resp, err := r.send(names[index], build)
		if err == nil && i > 0 {
			next := map[Target]int{}
			if proved != nil {
				maps.Copy(next, *proved)
			}
			next[t] = index
			r.proved.Store(&next)
		}
		if i == len(names)-1 || !Refused(err) {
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
	} else if name != "" {
		return r.siblings.named(name).RoundTrip(req)
	}
	return r.next.RoundTrip(req)
}

// CloseIdleConnections closes the idle connections that the route itself opened.
func (r *Route) CloseIdleConnections() {
	if r.siblings != nil {
		r.siblings.closeIdle()
	}
}

// Refused reports whether the error is a rejected server certificate.
func Refused(err error) bool {
	_, refused := errors.AsType[*tls.CertificateVerificationError](err)
	_, misnamed := errors.AsType[x509.HostnameError](err)
	return refused || misnamed
}

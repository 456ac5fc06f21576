package reader

import (
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/client/gateway"
	"github.com/apilb/apilb/internal/client/transport"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
)

// maxUnread is how much of a response the proxy takes while its caller reads none. Go's default is four times that.
const maxUnread = 1 << 20

// origin is where requests are addressed until the balancer has picked a server. It is never dialled.
var origin = &url.URL{Scheme: "https", Host: servingca.Name}

// session is one caller's balancer and connections. Its 429s spend its own
// budget, and its 401s and unread responses touch only its own connections.
type session struct {
	caller caller
	// These two read the CA file at their first call, and so are not called under the lock of sessions.
	balanced  func() http.RoundTripper
	forwarder func() http.Handler
	balancer  *transport.Balancer
	plain     *http.Transport
	// last holds a standing.
	last atomic.Uint32

	// The lock of sessions guards these. open counts its requests, and used is when the last ended.
	open int
	used time.Time
}

func newSession(config Config, c caller, unsent func(error)) *session {
	// An apiserver closes an anonymous HTTP/2 connection after each request.
	s := &session{caller: c, plain: newTransport(config, c, !c.anonymous())}
	// Anonymous callers share a session, and a WebSocket may have a token elsewhere. So a failed upgrade must leave nothing for the next.
	upgrades := newTransport(config, c, false)
	upgrades.DisableKeepAlives = true
	s.balancer = transport.New(config.Pool,
		trust.Origin{Server: address.Server{Scheme: origin.Scheme, HostPort: origin.Host + ":443"}, Host: origin.Host, Credentials: config.Credentials},
		transport.Options{MinVersion: c.minVersion(), TolerateOlder: c.toleratesOlder, Counters: config.Counters, Log: config.Log})
	s.balanced = sync.OnceValue(func() http.RoundTripper { return s.balancer.Wrap(s.plain) })
	s.forwarder = sync.OnceValue(func() http.Handler {
		return gateway.NewForwarder(origin, noting{s, s.balanced()}, noting{s, s.balancer.Wrap(upgrades)}, unsent)
	})
	return s
}

func (s *session) standing() standing { return standing(s.last.Load()) }
func (s *session) stand(now standing) { s.last.Store(uint32(now)) }

// noting keeps a session's standing current.
type noting struct {
	session *session
	next    http.RoundTripper
}

func (n noting) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := n.next.RoundTrip(req)
	if err == nil {
		n.session.stand(standingOf(resp))
	}
	return resp, err
}

func (s *session) closeIdleConnections() {
	// After a rotation of the CA, the connections are in the balancer's copy of plain.
	s.balancer.CloseIdleConnections()
	s.plain.CloseIdleConnections()
}

// newTransport has client-go's timeouts.
func newTransport(config Config, c caller, http2 bool) *http.Transport {
	t := &http.Transport{
		TLSClientConfig: config.TLS.Clone(), DialContext: config.Dial, ForceAttemptHTTP2: http2,
		TLSHandshakeTimeout: 10 * time.Second, IdleConnTimeout: idleTimeout, MaxIdleConnsPerHost: 25,
		HTTP2: &http.HTTP2Config{SendPingTimeout: 30 * time.Second, PingTimeout: 15 * time.Second, MaxReceiveBufferPerStream: maxUnread},
	}
	if t.DialContext == nil {
		t.DialContext = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	if c.certificate != nil {
		t.TLSClientConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.certificate, nil }
	}
	return t
}

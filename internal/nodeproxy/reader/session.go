package reader

import (
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/client/gateway"
	"github.com/apilb/apilb/internal/client/transport"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
)

const (
	// maxIdle is how many callers with no open request are remembered. Forgetting one costs it a connection and a consistent read.
	maxIdle = 256
	// maxUnread is how much of a response the proxy takes while its caller reads none. Go's default is four times that.
	maxUnread = 1 << 20
)

// session is one caller's balancer and connections. Its 429s spend its own
// budget, and its 401s and unread responses touch only its own connections.
type session struct {
	caller caller
	// forwarder reads the CA file at its first call, and so is not called under the lock of sessions.
	forwarder func() http.Handler
	balancer  *transport.Balancer
	plain     *http.Transport
	// open counts its requests.
	open int
}

func newSession(config Config, c caller, unsent func(error)) *session {
	// An apiserver closes an anonymous HTTP/2 connection after each request.
	s := &session{caller: c, plain: newTransport(config, c, !c.anonymous())}
	// Anonymous callers share a session, and a WebSocket may have a token elsewhere. So a failed upgrade must leave nothing for the next.
	upgrades := newTransport(config, c, false)
	upgrades.DisableKeepAlives = true
	// Requests are addressed to this until the balancer has picked a server. It is never dialled.
	origin := trust.Origin{Server: address.Server{Scheme: "https", HostPort: servingca.Name + ":443"}, Host: servingca.Name, Credentials: config.Credentials}
	s.balancer = transport.New(config.Pool, origin, transport.Options{MinVersion: c.minVersion(), Counters: config.Counters, Log: config.Log})
	s.forwarder = sync.OnceValue(func() http.Handler {
		balance := s.balancer.Config(&rest.Config{}).WrapTransport
		return gateway.NewForwarder(&url.URL{Scheme: origin.Scheme, Host: origin.Host}, balance(s.plain), balance(upgrades), unsent)
	})
	return s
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

// sessions is safe for concurrent use.
type sessions struct {
	config Config
	unsent func(error)

	mu       sync.Mutex
	byCaller map[caller]*session
	// idle has the longest idle first.
	idle []*session
}

func newSessions(config Config, unsent func(error)) *sessions {
	return &sessions{config: config, unsent: unsent, byCaller: map[caller]*session{}}
}

func (all *sessions) acquire(c caller) *session {
	all.mu.Lock()
	defer all.mu.Unlock()
	s := all.byCaller[c]
	if s == nil {
		s = newSession(all.config, c, all.unsent)
		all.byCaller[c] = s
	} else if s.open == 0 {
		all.idle = slices.DeleteFunc(all.idle, func(other *session) bool { return other == s })
	}
	s.open++
	return s
}

func (all *sessions) release(s *session) {
	all.mu.Lock()
	defer all.mu.Unlock()
	s.open--
	if s.open == 0 {
		all.idle = append(all.idle, s)
	}
	if len(all.idle) > maxIdle {
		// A TLS goodbye could block.
		go all.idle[0].closeIdleConnections()
		delete(all.byCaller, all.idle[0].caller)
		all.idle = slices.Delete(all.idle, 0, 1)
	}
}

func (all *sessions) close() {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, s := range all.byCaller {
		s.closeIdleConnections()
	}
}

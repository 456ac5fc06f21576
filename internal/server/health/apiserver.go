package health

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"sync"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	clientgotransport "k8s.io/client-go/transport"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/readyz"
	"github.com/apilb/apilb/internal/endpoint/trust"
)

// ReadPath is a small object that every cluster has. A GET with no version
// asks etcd, for the object or from 1.38 for its revision, even if the answer is 404. The FlowSchemas in deploy/ exempt it.
const ReadPath = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes"

// Direct asks one advertised apiserver at a time, with a config's credentials
// and under the rules of package trust.
type Direct struct {
	transport http.RoundTripper
	route     *trust.Route
	readyz    *readyz.Reader
	origin    trust.Origin
	config    *rest.Config
}

// NewDirect returns a client for the config's cluster.
func NewDirect(config *rest.Config) (*Direct, error) {
	origin, err := trust.OriginOf(config)
	if err != nil {
		return nil, err
	}
	return NewDirectFrom(origin, config)
}

// NewDirectFrom is NewDirect for a caller that has the config's origin.
func NewDirectFrom(origin trust.Origin, config *rest.Config) (*Direct, error) {
	if !origin.Verified() {
		return nil, trust.ErrUnverifiable
	}
	d := &Direct{readyz: &readyz.Reader{}, origin: origin, config: config}
	config = rest.CopyConfig(config)
	// A probe that times out on HTTP/1.1 takes its connection with it. On
	// HTTP/2 the next probes would go down the same dead one.
	config.NextProtos = []string{"http/1.1"}
	if config.Dial == nil {
		// client-go shares one transport, and so its connections, among configs that have no dialer.
		config.Dial = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	config.WrapTransport = clientgotransport.Wrappers(func(next http.RoundTripper) http.RoundTripper {
		d.route = origin.Route(next)
		return advertised{d.route}
	}, config.WrapTransport)
	var err error
	d.transport, err = rest.TransportFor(config)
	return d, err
}

// Separate returns a client like d that has connections of its own.
func (d *Direct) Separate() (*Direct, error) { return NewDirectFrom(d.origin, d.config) }

// Proxy returns the host and port of the proxy through which a server is asked, or "".
func (d *Direct) Proxy(hostPort string) string {
	return d.route.Proxy(&http.Request{URL: &url.URL{Scheme: "https", Host: hostPort}})
}

type advertised struct{ route *trust.Route }

func (a advertised) RoundTrip(req *http.Request) (*http.Response, error) {
	target := trust.Target{Server: address.Server{Scheme: "https", HostPort: req.URL.Host}, Source: trust.Advertised}
	return a.route.RoundTrip(target, func() (*http.Request, error) { return req, nil })
}

// Get follows no redirect.
func (d *Direct) Get(ctx context.Context, hostPort, path string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+hostPort+path, nil)
	if err != nil {
		return nil, err
	}
	return d.RoundTrip(req)
}

// RoundTrip sends a request to the server at its URL's host.
func (d *Direct) RoundTrip(req *http.Request) (*http.Response, error) {
	return d.transport.RoundTrip(req)
}

// Ask puts a question to /readyz. The error is set too if there was no answer.
func (d *Direct) Ask(ctx context.Context, hostPort string, q detector.Question) (Result, error) {
	resp, err := d.Get(ctx, hostPort, readyz.Path(q)) //nolint:bodyclose // Fault closes it.
	if err != nil {
		return FailureOf(err), err
	}
	// A server that is only busy may be late with its check of etcd, and the others with it.
	fault, detail := d.readyz.Fault(resp)
	return Result{Failure: detail, Certain: fault == detector.Unready}, nil
}

// Checks returns the basic checks for apiservers. /readyz repeats its last word on etcd and
// cannot tell a slow one. So it is asked without etcd, and the second check is a consistent read.
func (d *Direct) Checks(log logr.Logger) []Check {
	// With a connection each, they need no new handshake, which a server whose certificate has expired would fail.
	pings, reads := d.separateOrSame(), d.separateOrSame()
	var warn, warnOfProxy sync.Once
	live := func(ctx context.Context, hostPort string) Result {
		if proxy := d.Proxy(hostPort); proxy != "" {
			warnOfProxy.Do(func() {
				log.Info("Probing through a proxy, whose faults will count as the server's; list all the apiservers in NO_PROXY", "server", hostPort, "proxy", proxy)
			})
		}
		result, _ := pings.Ask(ctx, hostPort, detector.Live)
		return result
	}
	read := func(ctx context.Context, hostPort string) Result {
		resp, err := reads.Get(ctx, hostPort, ReadPath)
		if err != nil {
			return FailureOf(err)
		}
		// Reading it all keeps the connection.
		_, _ = io.CopyN(io.Discard, resp.Body, readyz.MaxBody)
		resp.Body.Close()
		switch status := resp.StatusCode; {
		case status >= http.StatusInternalServerError:
			return Result{Failure: fmt.Sprintf("a read from etcd got status %d", status)}
		case status == http.StatusOK || status == http.StatusNotFound:
			return Result{}
		case status == http.StatusUnauthorized || status == http.StatusForbidden:
			warn.Do(func() {
				log.Info("A probe's read was refused; if that lasts, a slow etcd will go unseen. Allow get on EndpointSlice default/kubernetes",
					"server", hostPort, "status", status)
			})
		}
		result, _ := reads.Ask(ctx, hostPort, detector.Ready)
		result.Untimed = true
		return result
	}
	return []Check{{Name: "/readyz", Run: live}, {Name: "a read from etcd", Timed: true, Run: read}}
}

// separateOrSame falls back on d if the config's files have become unreadable since d was made.
func (d *Direct) separateOrSame() *Direct {
	separate, err := d.Separate()
	if err != nil {
		return d
	}
	separate.readyz = d.readyz
	return separate
}

// FailureOf describes an error in reaching a server, in words that stay the same from one try to the next.
func FailureOf(err error) Result {
	proxy, proxied := errors.AsType[trust.ProxyError](err)
	misnamed, isMisnamed := errors.AsType[x509.HostnameError](err)
	invalid, isInvalid := errors.AsType[x509.CertificateInvalidError](err)
	switch {
	case isMisnamed:
		return Result{Failure: "its certificate lacks the name " + cmp.Or(misnamed.Host, trust.SharedName), Certain: true, Untrusted: true}
	case isInvalid && invalid.Reason == x509.Expired:
		return Result{Failure: "its certificate has expired, or a clock is wrong", Certain: true, Untrusted: true}
	case trust.BadCertificate(err):
		return Result{Failure: "its certificate is not from a CA that the prober has", Certain: true, Untrusted: true}
	case proxied:
		return Result{Failure: "not reached through the proxy " + proxy.Proxy + "; see HTTPS_PROXY and NO_PROXY"}
	case errors.Is(err, syscall.ECONNREFUSED):
		return Result{Failure: "connection refused", Certain: true}
	}
	if errno, is := errors.AsType[syscall.Errno](err); is {
		return Result{Failure: errno.Error()}
	}
	return Result{Failure: "the connection failed"}
}

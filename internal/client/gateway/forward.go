// Package gateway serves the Kubernetes API over a balanced transport, to
// programs that cannot link one. apilb run and the reading proxy share it.
package gateway

import (
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/apilb/apilb/internal/client/apirequest"
)

// Quiet is for net/http's own log, which would repeat what callers have been told, at a rate that they choose.
var Quiet = log.New(io.Discard, "", 0)

type forwarder struct {
	proxy  httputil.ReverseProxy
	unsent func(error)
}

// NewForwarder returns a handler that sends each request to the target, with its own
// credentials and no others. Upgrades need a transport that speaks HTTP/1.1.
// unsent is told why a write reached no server, since its caller is not.
func NewForwarder(target *url.URL, plain, upgrades http.RoundTripper, unsent func(error)) http.Handler {
	f := &forwarder{unsent: unsent}
	f.proxy = httputil.ReverseProxy{
		Transport: transports{plain, upgrades}, BufferPool: buffers{}, ErrorLog: Quiet,
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) { f.fail(w, classOf(r), err) },
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(target)
			// The apiserver reads no trailers.
			r.Out.URL.RawQuery, r.Out.Trailer = r.In.URL.RawQuery, nil
			chooseEncoding(r.Out.Header, classOf(r.In).Proxied())
		},
	}
	return f
}

func (f *forwarder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	r = classified(r)
	switch {
	case r.Method == http.MethodConnect || !httpguts.ValidHeaderFieldName(r.Method):
		// HTTP/2 lets any method in. net/http would refuse to send it, and that would count against the server.
		Refuse(w, http.StatusMethodNotAllowed, errors.New("apilb: the Kubernetes API has no such method"))
	case classOf(r).Class == apirequest.Watch && translatable(r):
		f.watchOverWebSocket(w, r)
	case classOf(r).Class == apirequest.Watch:
		f.watch(w, r)
	default:
		limitUpload(w, r)
		f.proxy.ServeHTTP(w, r)
	}
}

// chooseEncoding leaves gzip to the transport, which then decompresses, so that the balancer can see into the body.
func chooseEncoding(header http.Header, proxied bool) {
	switch accepted := header.Get("Accept-Encoding"); {
	case proxied && accepted != "":
	case strings.Contains(accepted, "gzip"):
		header.Del("Accept-Encoding")
	default:
		header.Set("Accept-Encoding", "identity")
	}
}

// transports chooses how a request is sent.
type transports struct{ plain, upgrades http.RoundTripper }

func (t transports) RoundTrip(req *http.Request) (*http.Response, error) {
	switch {
	case req.Header.Get("Upgrade") != "":
		return t.upgrades.RoundTrip(req)
	case classOf(req).Class == apirequest.Watch:
		return roundTripAside(t.plain, req)
	case req.Method == http.MethodGet || req.Method == http.MethodHead || classOf(req).Proxied():
		return t.plain.RoundTrip(req)
	default:
		return write(t.plain, req)
	}
}

package trust

import (
	"errors"
	"fmt"
	"io"
	"net/http"
)

// ProxyError is a failure to reach a server through a proxy, which may be the one at fault.
type ProxyError struct {
	// Proxy is its host and port. Its URL may hold a password.
	Proxy string
	Err   error
}

func (e ProxyError) Error() string { return fmt.Sprintf("through the proxy %s: %v", e.Proxy, e.Err) }
func (e ProxyError) Unwrap() error { return e.Err }

// Proxy returns the host and port of the proxy that a request would go through, or "".
func (r *Route) Proxy(req *http.Request) string {
	if base := baseTransport(r.next); base != nil && base.Proxy != nil {
		if proxy, _ := base.Proxy(req); proxy != nil {
			return proxy.Host
		}
	}
	return ""
}

// blameProxy names the proxy in a request's error, if it went through one.
func (r *Route) blameProxy(req *http.Request, err error) error {
	// client-go knows these by their identity.
	if err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || req.Context().Err() != nil {
		return err
	}
	if proxy := r.Proxy(req); proxy != "" {
		return ProxyError{proxy, err}
	}
	return err
}

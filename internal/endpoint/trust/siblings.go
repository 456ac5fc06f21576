package trust

import (
	"cmp"
	"crypto/tls"
	"net/http"
	"reflect"
	"sync"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
)

// caPoll is how often the parent gets a chance to reload its CA file.
const caPoll = 10 * time.Second

// siblings are copies of client-go's transport that differ only in the name
// they verify. An http.Transport takes one name for all hosts, and the parent
// must go on verifying configured servers by their own.
//
// A copy shares the parent's dialer, proxy and certificate callback, so
// certificate rotation and exec plugins close its connections too. The CA is
// the one thing that client-go replaces instead of sharing, so the copies are
// made again whenever the parent's transport changes, or the credentials do.
type siblings struct {
	parent      http.RoundTripper
	credentials *Credentials

	mu     sync.Mutex
	base   *http.Transport
	polled time.Time
	byName map[string]*http.Transport
	// generation is that of the credentials in byName.
	generation int64
}

// named returns a transport that verifies the name, or what the parent does if that is empty.
func (s *siblings) named(name string) http.RoundTripper {
	generation := s.credentials.generation()
	if name == "" && generation == 0 {
		return s.parent
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if generation > s.generation {
		s.closeIdleLocked()
		s.generation, s.byName = generation, map[string]*http.Transport{}
	}
	if time.Since(s.polled) > caPoll {
		s.polled = time.Now()
		// client-go looks at its CA file only on the way to a request. One with
		// no URL gets that far, and net/http then refuses it without any I/O.
		_, _ = s.parent.RoundTrip(&http.Request{}) //nolint:bodyclose // There is never a response.
		if base := baseTransport(s.parent); base != s.base {
			s.closeIdleLocked()
			s.base, s.byName = base, map[string]*http.Transport{}
		}
	}
	t := s.byName[name]
	if t == nil {
		t = s.base.Clone()
		if t.TLSClientConfig == nil {
			t.TLSClientConfig = &tls.Config{MinVersion: tls.VersionTLS12}
		}
		t.TLSClientConfig.ServerName = cmp.Or(name, t.TLSClientConfig.ServerName)
		s.credentials.renew(t.TLSClientConfig)
		if t.TLSNextProto["h2"] != nil {
			// The copied hook would put connections in the parent's HTTP/2 pool,
			// mixing those verified under different names.
			t.TLSNextProto = nil
			t = utilnet.SetTransportDefaults(t)
		}
		s.byName[name] = t
	}
	return t
}

func (s *siblings) closeIdle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeIdleLocked()
}

func (s *siblings) closeIdleLocked() {
	for _, t := range s.byName {
		t.CloseIdleConnections()
	}
}

// baseTransport returns the transport inside client-go's own holders. It is nil
// if anything else is in the way, since a copy would bypass that.
func baseTransport(rt http.RoundTripper) *http.Transport {
	for {
		switch t := rt.(type) {
		case *http.Transport:
			if t.DialTLSContext != nil || t.DialTLS != nil { //nolint:staticcheck // net/http still honours DialTLS.
				return nil
			}
			return t
		case utilnet.RoundTripperWrapper:
			if name := reflect.TypeOf(t).String(); name != "*transport.trackedTransport" && name != "*transport.atomicTransportHolder" {
				return nil
			}
			rt = t.WrappedRoundTripper()
		default:
			return nil
		}
	}
}

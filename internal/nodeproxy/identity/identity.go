// Package identity holds the client certificates that the reading proxy was
// given. One is handed out only for a caller that has shown the very same.
package identity

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
)

// maxKept is how many certificates of one kubeconfig are held. A program may go on using one that its file no longer has.
const maxKept = 4

// Set is safe for concurrent use.
type Set struct {
	log  logr.Logger
	held atomic.Pointer[[]*tls.Certificate]

	mu      sync.Mutex
	sources []source
}

type source struct {
	path string
	// kept has the newest first.
	kept []*tls.Certificate
	// problem is the last that was logged.
	problem string
}

// Follow reads the kubeconfigs. One that has no certificate is only logged,
// since a kubelet starts without, and needs the proxy to get one.
func Follow(paths []string, log logr.Logger) *Set {
	s := &Set{log: log}
	for _, path := range paths {
		s.sources = append(s.sources, source{path: path})
	}
	s.reload()
	return s
}

// Match returns the certificate, with its key, whose chain is exactly the one that a caller has
// proved in a handshake, or nil. It reads the files again before it gives up, so a rotation takes effect at once.
func (s *Set) Match(proved []*x509.Certificate) *tls.Certificate {
	if found := s.find(proved); found != nil {
		return found
	}
	s.reload()
	return s.find(proved)
}

func (s *Set) find(proved []*x509.Certificate) *tls.Certificate {
	for _, held := range *s.held.Load() {
		if slices.EqualFunc(held.Certificate, proved, func(der []byte, c *x509.Certificate) bool { return bytes.Equal(der, c.Raw) }) {
			return held
		}
	}
	return nil
}

func (s *Set) reload() {
	s.mu.Lock()
	defer s.mu.Unlock()
	var all []*tls.Certificate
	for i := range s.sources {
		s.sources[i].reload(s.log)
		all = append(all, s.sources[i].kept...)
	}
	s.held.Store(&all)
}

func (s *source) reload(log logr.Logger) {
	next, err := load(s.path)
	if err != nil {
		if err.Error() != s.problem {
			log.Error(err, "Cannot read an identity; trying again when a caller needs it", "identity", s.path)
		}
		s.problem = err.Error()
		return
	}
	s.problem = ""
	same := func(c *tls.Certificate) bool { return slices.EqualFunc(c.Certificate, next.Certificate, bytes.Equal) }
	if len(s.kept) > 0 && same(s.kept[0]) {
		return
	}
	log.Info("Holding an identity", "identity", s.path, "subject", next.Leaf.Subject.String(), "expires", next.Leaf.NotAfter)
	earlier := slices.DeleteFunc(s.kept, func(c *tls.Certificate) bool { return same(c) || time.Now().After(c.Leaf.NotAfter) })
	s.kept = append([]*tls.Certificate{next}, earlier[:min(len(earlier), maxKept-1)]...)
}

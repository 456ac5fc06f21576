package trust

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"
)

// lookEvery is the most often that credentials are read again.
const lookEvery = time.Second

// Credentials follow a client's CA and certificate through a rotation. They are
// safe for concurrent use, and a nil *Credentials never changes.
//
// A tls.Config cannot change its roots, and a connection keeps the certificate
// that opened it. So after a change, requests go through a new copy of the
// transport. Those that are open stay where they are.
type Credentials struct {
	source func() rest.TLSClientConfig
	start  time.Time
	// looked counts from start.
	looked, changes atomic.Int64

	mu     sync.Mutex
	newest edition
	// roots and chains are those of every edition so far, for renew to recognise. Only the newest has its key.
	roots  []*x509.CertPool
	chains [][][]byte
}

// edition is what the source held at one time.
type edition struct {
	text rest.TLSClientConfig
	// Either may be nil.
	roots *x509.CertPool
	own   *tls.Certificate
}

// Follow returns credentials that are whatever source returns, with the files
// that it names. Calls of source never overlap. While what it gives is torn or
// missing, the last good credentials stay.
func Follow(source func() rest.TLSClientConfig) *Credentials {
	c := &Credentials{source: source, start: time.Now()}
	c.look()
	return c
}

// FollowCA is Follow for one file of CAs.
func FollowCA(path string) *Credentials {
	return Follow(func() rest.TLSClientConfig { return rest.TLSClientConfig{CAFile: path} })
}

func (c *Credentials) look() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lookLocked()
}

func (c *Credentials) due() bool {
	return time.Since(c.start)-time.Duration(c.looked.Load()) >= lookEvery
}

func (c *Credentials) lookLocked() {
	defer func() { c.looked.Store(int64(time.Since(c.start))) }()
	config := rest.Config{TLSClientConfig: c.source()}
	if rest.LoadTLSFiles(&config) != nil {
		return
	}
	next, last := edition{text: config.TLSClientConfig}, c.newest
	if reflect.DeepEqual(next.text, last.text) {
		return
	}
	// A CA that has gone must not leave the system's in its place.
	if len(config.CAData) > 0 || last.roots != nil {
		next.roots = x509.NewCertPool()
		if !next.roots.AppendCertsFromPEM(config.CAData) {
			return
		}
	}
	if len(config.CertData) > 0 || last.own != nil {
		own, err := tls.X509KeyPair(config.CertData, config.KeyData)
		if err != nil {
			return
		}
		next.own, c.chains = &own, append(c.chains, own.Certificate)
	}
	c.newest, c.roots = next, append(c.roots, next.roots)
	c.changes.Store(int64(len(c.roots) - 1))
}

// Roots returns the newest CAs, or nil if there are none but the system's.
func (c *Credentials) Roots() *x509.CertPool {
	if c == nil {
		return nil
	}
	c.generation()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.newest.roots
}

// generation counts the changes so far.
func (c *Credentials) generation() int64 {
	if c == nil {
		return 0
	}
	if c.due() {
		c.mu.Lock()
		defer c.mu.Unlock()
		// Another request may have looked meanwhile.
		if c.due() {
			c.lookLocked()
		}
	}
	return c.changes.Load()
}

// renew puts the newest credentials in place of earlier ones. It leaves alone
// those that never came from the source, as when a caller has changed its copy of a config.
func (c *Credentials) renew(config *tls.Config) {
	if c.generation() == 0 {
		return
	}
	c.mu.Lock()
	newest, roots, chains := c.newest, c.roots, c.chains
	c.mu.Unlock()
	if config.RootCAs != nil && slices.ContainsFunc(roots, config.RootCAs.Equal) {
		config.RootCAs = newest.roots
	}
	get := config.GetClientCertificate
	if get == nil {
		return
	}
	config.GetClientCertificate = func(info *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		own, err := get(info)
		if own != nil && slices.ContainsFunc(chains, func(chain [][]byte) bool { return slices.EqualFunc(chain, own.Certificate, bytes.Equal) }) {
			return newest.own, nil
		}
		return own, err
	}
}

// Transport is a round tripper whose idle connections can be closed.
type Transport interface {
	http.RoundTripper
	CloseIdleConnections()
}

// Renewing returns a transport that is t until the credentials change, and then a copy with the new ones.
func (c *Credentials) Renewing(t *http.Transport) Transport {
	return renewing{t, &siblings{parent: t, credentials: c}}
}

type renewing struct {
	first    *http.Transport
	siblings *siblings
}

func (r renewing) RoundTrip(req *http.Request) (*http.Response, error) {
	return r.siblings.named("").RoundTrip(req)
}

func (r renewing) CloseIdleConnections() {
	r.first.CloseIdleConnections()
	r.siblings.closeIdle()
}

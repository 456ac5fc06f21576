// Package reader is the part of apilb proxy that ends TLS and reads requests, so
// that they get the promises of clientlb. A caller never has more rights than it
// brought: its headers go on as they came, over connections that have its own
// client certificate or none.
package reader

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/client/gateway"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/transport"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/nodeproxy/identity"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/program/ratelog"
)

const (
	// These two are the apiserver's.
	headerTimeout, idleTimeout = 32 * time.Second, 90 * time.Second
	// maxHeaders is well within the apiserver's limit, so that no caller's headers can make a ping fail.
	// It is not net/http's to enforce, which over HTTP/2 would end the connection and the caller's other requests with it.
	maxHeaders = 256 << 10
	// stopTimeout is how long open requests have to finish. New callers wait meanwhile, and a kubelet gives a renewal 10 s.
	stopTimeout = 3 * time.Second
)

// DefaultMaxCallers is twice as many as a large node has pods.
const DefaultMaxCallers = 512

// Config describes a reader.
type Config struct {
	Pool *pool.Pool
	// TLS verifies apiservers. It must have a ServerName, and no certificate.
	TLS *tls.Config
	// Credentials, if set, follow a rotation of the CA in TLS.
	Credentials *trust.Credentials
	Authority   *servingca.Authority
	Identities  *identity.Set
	// NeverOlderFor names programs, as their User-Agent does, that are kept from apiservers older than themselves.
	NeverOlderFor []string
	// MaxCallers is how many tokens may be in use at once. Zero means DefaultMaxCallers.
	MaxCallers int
	// Counters, if set, add up those of all callers, the forgotten ones too.
	Counters *transport.Counters
	// Dial is nil for TCP.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	Log  logr.Logger
}

// Reader serves the connections that it is given, until Close.
type Reader struct {
	config   Config
	server   *http.Server
	listener *handover
	sessions *sessions
	refused  func(error)
	stop     context.CancelFunc
	serving  sync.WaitGroup
}

// Start returns a reader that is running.
func Start(config Config) *Reader {
	config.MaxCallers = cmp.Or(config.MaxCallers, DefaultMaxCallers)
	ctx, stop := context.WithCancel(klog.NewContext(context.Background(), config.Log))
	r := &Reader{
		config: config, stop: stop, listener: newHandover(), sessions: newSessions(config, ratelog.New(ctx, "A write was not sent")),
		refused: ratelog.New(ctx, "Refusing a caller"),
	}
	stopping, endWatches := context.WithCancel(ctx)
	r.server = &http.Server{
		Handler: gateway.EndWatches(stopping, http.HandlerFunc(r.serve)), ErrorLog: gateway.Quiet, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
		// Its end closes the connections that have been upgraded.
		BaseContext: func(net.Listener) context.Context { return ctx },
		TLSConfig: &tls.Config{
			MinVersion: tls.VersionTLS12, GetCertificate: config.Authority.Certificate,
			// crypto/tls checks that a caller has its certificate's key, on each connection since
			// none is resumed. Who signed the certificate is for the apiserver to judge.
			ClientAuth: tls.RequestClientCert, SessionTicketsDisabled: true,
		},
	}
	r.server.RegisterOnShutdown(endWatches)
	r.serving.Go(func() { _ = r.server.ServeTLS(r.listener, "", "") })
	return r
}

// Take serves a connection whose TLS hello is still to be read.
func (r *Reader) Take(conn net.Conn) { r.listener.give(conn) }

// Close ends the watches, lets other requests finish for a time, and ends every connection.
func (r *Reader) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	_ = r.server.Shutdown(ctx)
	// Before the rest, so that no caller takes a request that is cut off for one that was answered.
	_ = r.server.Close()
	r.stop()
	r.listener.Close()
	r.serving.Wait()
	r.sessions.close()
}

func (r *Reader) serve(w http.ResponseWriter, req *http.Request) {
	if headerSize(req) > maxHeaders {
		gateway.Refuse(w, http.StatusRequestHeaderFieldsTooLarge, fmt.Errorf("apilb proxy: a request's URL and headers may have %d KiB", maxHeaders>>10))
		return
	}
	certificate, err := r.certificateOf(req)
	if err != nil {
		r.refused(err)
		// The caller may have a newer certificate by its next connection.
		w.Header().Set("Connection", "close")
		gateway.Refuse(w, http.StatusUnauthorized, err)
		return
	}
	who, err := r.callerOf(req, certificate)
	if err != nil {
		r.refused(err)
		gateway.Refuse(w, http.StatusBadRequest, err)
		return
	}
	switch s, err := r.sessions.acquire(req, who); {
	case err == nil:
		defer r.sessions.release(s)
		s.forwarder().ServeHTTP(w, req)
	case errors.Is(err, errUnauthorized):
		gateway.Refuse(w, http.StatusUnauthorized, err)
	case req.Context().Err() != nil:
		panic(http.ErrAbortHandler)
	default:
		r.refused(err)
		w.Header().Set("Retry-After", "5")
		gateway.Refuse(w, http.StatusTooManyRequests, err)
	}
}

// headerSize counts as HTTP/2 does.
func headerSize(req *http.Request) int {
	const perField = 32
	size := len(req.RequestURI)
	for name, values := range req.Header {
		for _, value := range values {
			size += len(name) + len(value) + perField
		}
	}
	return size
}

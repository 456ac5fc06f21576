package reader

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"go.uber.org/goleak"

	"github.com/apilb/apilb/internal/client/gateway"
	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/transport"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/nodeproxy/identity"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/testutil/simnet"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/pkg/snapshot"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const podPath = "/api/v1/namespaces/n/pods/p"

var (
	ca = testpki.NewCA("cluster")
	// The proxy is given these two.
	alice, bob = ca.Issue("alice"), ca.Issue("bob")
)

func must[V any](value V, err error) V {
	if err != nil {
		panic(err)
	}
	return value
}

// rig is a reader and two scripted apiservers, on a simulated clock and network.
type rig struct {
	*Reader
	t       *testing.T
	machine *simnet.Host
	address string
	roots   *x509.CertPool
	// requests counts those that the servers got, without pings.
	requests atomic.Int64
	// caFile is where the proxy reads the cluster's CA.
	caFile string
	// closed has the remote address of each connection to a server that has ended.
	closed sync.Map
	// withoutEtcd has the names of the servers whose /readyz says so.
	withoutEtcd sync.Map
	// silent has the names of those that answer nothing.
	silent sync.Map
	// expired has Authorization headers that get a 401, as do all that start with "Bearer expired".
	expired sync.Map
	// opened counts the connections to the servers.
	opened atomic.Int64
}

// script answers a request for the server "home", which the pool prefers, or "other".
type script func(server string, w http.ResponseWriter, r *http.Request)

// describe says which server a request reached, on which connection, and with which credentials.
func describe(server string, w http.ResponseWriter, r *http.Request) {
	certificate := "none"
	if len(r.TLS.PeerCertificates) > 0 {
		certificate = r.TLS.PeerCertificates[0].Subject.CommonName
	}
	fmt.Fprintf(w, "%s certificate=%s token=%s from %s", server, certificate, r.Header.Get("Authorization"), r.RemoteAddr)
}

func simulate(t *testing.T, serverName string, answer script, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) })
		r := &rig{t: t, machine: simnet.New(1).Host("127.0.0.1", nil), roots: x509.NewCertPool()}
		var members []snapshot.Member
		for _, name := range []string{"home", "other"} {
			server := &http.Server{TLSConfig: ca.Config(ca.Issue(name, serverName, "127.0.0.1")), ErrorLog: gateway.Quiet}
			server.Handler = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
				_, noEtcd := r.withoutEtcd.Load(name)
				_, silent := r.silent.Load(name)
				_, expired := r.expired.Load(req.Header.Get("Authorization"))
				switch {
				case silent:
					<-req.Context().Done()
				case expired || strings.HasPrefix(req.Header.Get("Authorization"), "Bearer expired"):
					if req.ProtoMajor == 2 {
						// As an apiserver does.
						w.Header().Set("Connection", "close")
					}
					w.WriteHeader(http.StatusUnauthorized)
				case req.URL.Path != "/readyz":
					r.requests.Add(1)
					answer(name, w, req)
				case noEtcd && !slices.Contains(req.URL.Query()["exclude"], "etcd"):
					http.Error(w, "[-]etcd failed", http.StatusInternalServerError)
				}
			})
			server.ConnState = func(conn net.Conn, state http.ConnState) {
				if state == http.StateNew {
					r.opened.Add(1)
				}
				if state == http.StateClosed {
					r.closed.Store(conn.RemoteAddr().String(), true)
				}
			}
			listener := r.machine.Listen()
			go func() { _ = server.ServeTLS(listener, "", "") }()
			t.Cleanup(func() { server.Close() })
			members = append(members, testxds.Member(listener.Addr().String()))
		}
		members[0].Weight = 1 << 30
		p := pool.New(pool.Config{})
		t.Cleanup(p.Close)
		p.Update(snapshot.Snapshot{Members: members})

		dir := t.TempDir()
		var paths []string
		for name, pair := range map[string]*testpki.Pair{"alice": alice, "bob": bob} {
			cert, key := pair.Write(dir, name)
			paths = append(paths, filepath.Join(dir, name+".conf"))
			must(0, os.WriteFile(paths[len(paths)-1], fmt.Appendf(nil,
				"{current-context: c, contexts: [{name: c, context: {user: u}}], users: [{name: u, user: {client-certificate: %q, client-key: %q}}]}", cert, key), 0o600))
		}
		r.caFile, _ = ca.Write(dir, "cluster")
		config := Config{
			Pool: p, TLS: ca.Config(nil), Authority: must(servingca.Open(dir)), Identities: identity.Follow(paths, logr.Discard()),
			NeverOlderFor: []string{"kube-scheduler", "kubelet"}, Dial: r.machine.Dial, Log: logr.Discard(), Credentials: trust.FollowCA(r.caFile),
			Counters: &transport.Counters{},
		}
		config.TLS.ServerName = trust.SharedName
		r.roots.AppendCertsFromPEM(must(servingca.ReadCA(filepath.Join(dir, "ca.crt"))))
		r.Reader = Start(config)
		t.Cleanup(r.Close)
		listener := r.machine.Listen()
		t.Cleanup(func() { listener.Close() })
		r.address = listener.Addr().String()
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				r.Take(conn)
			}
		}()
		test(r)
	})
}

// client is a caller with connections of its own.
type client struct {
	*http.Transport
	rig    *rig
	header http.Header
	// path is what expect asks for.
	path string
}

// client takes a certificate, which may be nil, and headers as pairs of name and value.
func (r *rig) client(pair *testpki.Pair, headers ...string) *client {
	config := &tls.Config{RootCAs: r.roots, ServerName: servingca.Name, Certificates: ca.Config(pair).Certificates}
	c := &client{rig: r, path: podPath, header: http.Header{}, Transport: &http.Transport{TLSClientConfig: config, DialContext: r.machine.Dial, ForceAttemptHTTP2: true}}
	for i := 0; i < len(headers); i += 2 {
		c.header.Set(headers[i], headers[i+1])
	}
	return c
}

func (c *client) open(method, path string) (*http.Response, error) {
	req := must(http.NewRequestWithContext(c.rig.t.Context(), method, "https://"+c.rig.address+path, nil))
	req.Header = c.header
	return c.RoundTrip(req)
}

// expect returns the status and the body, or the error, which must have the wanted text.
func (c *client) expect(method, want string) (got string) {
	c.rig.t.Helper()
	if resp, err := c.open(method, c.path); err != nil {
		got = err.Error()
	} else {
		defer resp.Body.Close()
		got = fmt.Sprint(resp.StatusCode, " ", string(must(io.ReadAll(resp.Body))))
	}
	if !strings.Contains(got, want) {
		c.rig.t.Errorf("%s: got %q, want %q", method, got, want)
	}
	return got
}

package clientlb_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr/funcr"
	"go.uber.org/goleak"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/pkg/balancer"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	podsPath = "/api/v1/namespaces/n/pods"
	podPath  = podsPath + "/p"
	// streamsPerConnection is the apiserver's default.
	streamsPerConnection = 100
)

var ca = testpki.NewCA("test")

// newServer returns a server that is not yet started, and that can prove the names.
func newServer(handler http.HandlerFunc, names ...string) *httptest.Server {
	return &httptest.Server{
		Listener: listen(), EnableHTTP2: true, TLS: ca.Config(ca.Issue("fake", names...)),
		Config: &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0), HTTP2: &http.HTTP2Config{MaxConcurrentStreams: streamsPerConnection}},
	}
}

// fake is a scripted apiserver. It is always ready, unless its handler is set to say otherwise.
type fake struct {
	*httptest.Server
	mu             sync.Mutex
	handler, ready http.HandlerFunc
	// before, if set, sees each request before its body is asked for, and reports whether to go on with it.
	before   func(http.ResponseWriter, *http.Request) bool
	requests []string
	pings    int
}

func newFake(t *testing.T, names ...string) *fake {
	f := &fake{handler: reply(http.StatusOK, object("1")), ready: reply(http.StatusOK, "ok")}
	f.Server = newServer(func(w http.ResponseWriter, r *http.Request) {
		f.mu.Lock()
		before := f.before
		f.mu.Unlock()
		if before != nil && !before(w, r) {
			return
		}
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return
		}
		f.mu.Lock()
		handler := f.handler
		if r.URL.Path == "/readyz" {
			handler, f.pings = f.ready, f.pings+1
		} else {
			f.requests = append(f.requests, strings.TrimSpace(r.Method+" "+r.URL.RawQuery+string(body)))
		}
		f.mu.Unlock()
		w.Header().Set("Content-Type", "application/json")
		handler(w, r)
	}, names...)
	f.StartTLS()
	t.Cleanup(f.kill)
	return f
}

func (f *fake) kill() {
	f.Listener.Close()
	f.CloseClientConnections()
	f.Close()
}

func (f *fake) address() string { return f.Listener.Addr().String() }

func (f *fake) set(handler http.HandlerFunc) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.handler = handler
}

func (f *fake) setBefore(before func(http.ResponseWriter, *http.Request) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.before = before
}

func (f *fake) setReady(handler http.HandlerFunc) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.ready = handler
}

// seen returns the method, query and body of each request since the last call.
func (f *fake) seen() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	requests := f.requests
	f.requests = nil
	return requests
}

func (f *fake) pinged() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.pings
}

func object(version string) string { return `{"metadata":{"resourceVersion":"` + version + `"}}` }

func reply(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		fmt.Fprint(w, body)
	}
}

// then sends a body and goes on to next, which may break the stream or hold it.
func then(body string, next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, body)
		_ = http.NewResponseController(w).Flush()
		next(w, r)
	}
}

func hang(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
func abort(http.ResponseWriter, *http.Request)    { panic(http.ErrAbortHandler) }

func configFor(url string) *rest.Config {
	return &rest.Config{Host: url, TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert}, Dial: dial}
}

// rig is a balanced client, and three servers in the order that it prefers them.
type rig struct {
	t       *testing.T
	lb      *clientlb.Balancer
	client  *http.Client
	host    string
	a, b, c *fake
	// refuse is an address that takes no new connection. The servers' port stays open.
	refuse atomic.Pointer[string]

	mu   sync.Mutex
	logs []string
}

func newRig(t *testing.T, options clientlb.Options) *rig {
	var fakes []*fake
	var endpoints []balancer.Endpoint
	for range 3 {
		f := newFake(t, "127.0.0.1")
		fakes, endpoints, options.Servers = append(fakes, f), append(endpoints, balancer.Endpoint{Name: f.address()}), append(options.Servers, f.URL)
	}
	options.ID = "test"
	order := balancer.NewPicker(endpoints, balancer.AffinityClient, balancer.Client{ID: options.ID}).Order()
	r := open(t, configFor(fakes[order[2]].URL), options)
	r.a, r.b, r.c = fakes[order[0]], fakes[order[1]], fakes[order[2]]
	return r
}

func open(t *testing.T, config *rest.Config, options clientlb.Options) *rig {
	r := &rig{t: t, host: config.Host}
	options.Logger = funcr.New(func(_, line string) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.logs = append(r.logs, line)
	}, funcr.Options{})
	if next := config.Dial; config.Transport == nil {
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if refused := r.refuse.Load(); refused != nil && *refused == address {
				address = "127.0.0.1:1"
			}
			return next(ctx, network, address)
		}
	}
	var err error
	if r.lb, err = clientlb.New(t.Context(), config, options); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { r.lb.Close() })
	if r.client, err = rest.HTTPClientFor(r.lb.Config()); err != nil {
		t.Fatal(err)
	}
	r.client.Timeout = time.Minute
	return r
}

func (r *rig) logged(text string) (lines []string) {
	// The log is written in the background.
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.logs), func(line string) bool { return !strings.Contains(line, text) })
}

func (r *rig) do(method, path string, body io.Reader) (string, error) {
	req, _ := http.NewRequestWithContext(r.t.Context(), method, r.host+path, body)
	resp, err := r.client.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return string(text), err
}

func (r *rig) expect(path, want string) {
	r.t.Helper()
	if got, err := r.do(http.MethodGet, path, nil); got != want || err != nil {
		r.t.Errorf("GET %s: got %.200q (%d bytes), %v; want %.200q (%d bytes)", path, got, len(got), err, want, len(want))
	}
}

func expectSeen(t *testing.T, f *fake, want ...string) {
	t.Helper()
	if got := f.seen(); !slices.Equal(got, want) {
		t.Errorf("the server saw %q, want %q", got, want)
	}
}

func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	if wait.PollUntilContextTimeout(t.Context(), 5*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return ok(), nil }) != nil {
		t.Fatal("never: " + what)
	}
}

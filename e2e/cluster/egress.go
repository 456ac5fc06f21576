package cluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"sync"
)

// WebhookIP is where an admission webhook must listen for LoseWebhooks to cut it off.
func WebhookIP() string { return IP(6) }

// egress is the HTTP CONNECT proxy that an apiserver's egress selector names, in the place of a Konnectivity server.
type egress struct {
	socket string

	mu      sync.Mutex
	blocked map[string]bool
	// tunnels has the IP address that each open connection leads to.
	tunnels map[net.Conn]string
}

func startEgress(t T) *egress {
	e := &egress{socket: filepath.Join(Dir(t), "egress"), blocked: map[string]bool{}, tunnels: map[net.Conn]string{}}
	listener := Value((&net.ListenConfig{}).Listen(context.Background(), "unix", e.socket))(t)
	server := &http.Server{Handler: e, ReadHeaderTimeout: Patience}
	go func() { _ = server.Serve(listener) }()
	// The tunnels end with the apiserver.
	t.Cleanup(func() { server.Close() })
	return e
}

// config covers webhooks that are given by URL, which count as the control plane's, and all that is in the cluster.
func (e *egress) config() []byte {
	return fmt.Appendf(nil, `apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
- {name: cluster, connection: {proxyProtocol: HTTPConnect, transport: {uds: {udsName: %[1]q}}}}
- {name: controlplane, connection: {proxyProtocol: HTTPConnect, transport: {uds: {udsName: %[1]q}}}}
`, e.socket)
}

func (e *egress) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	target, err := netip.ParseAddrPort(r.RequestURI)
	if err != nil || r.Method != http.MethodConnect || !target.Addr().IsLoopback() {
		http.Error(w, "only CONNECT to loopback is served", http.StatusForbidden)
		return
	}
	far, err := e.open(r.Context(), target)
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	defer e.close(far)
	near, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer near.Close()
	if _, err := io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n"); err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(far, buffered)
		far.Close()
	}()
	_, _ = io.Copy(near, far)
}

// open dials under the lock, so that no tunnel slips past a block.
func (e *egress) open(ctx context.Context, target netip.AddrPort) (net.Conn, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	ip := target.Addr().String()
	if e.blocked[ip] {
		return nil, fmt.Errorf("no route to %s", ip)
	}
	far, err := (&net.Dialer{}).DialContext(ctx, "tcp", target.String())
	if err == nil {
		e.tunnels[far] = ip
	}
	return far, err
}

func (e *egress) close(far net.Conn) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.tunnels, far)
	far.Close()
}

// block ends the tunnels to an IP address and refuses new ones, until the returned function is called.
func (e *egress) block(ip string) (heal func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.blocked[ip] = true
	for far, to := range e.tunnels {
		if to == ip {
			far.Close()
		}
	}
	return func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.blocked, ip)
	}
}

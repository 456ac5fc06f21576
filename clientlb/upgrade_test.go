package clientlb_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport/websocket"

	"github.com/apilb/apilb/clientlb"
)

// The WebSocket upgrader takes no dialer, so this runs on loopback and the real clock.
func TestAWebSocketHandshakeEndsAtTheCallersDeadline(t *testing.T) {
	const silence = 5 * time.Second
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Upgrade") != "" {
			select {
			case <-req.Context().Done():
			case <-time.After(silence):
			}
		}
	}))
	defer server.Close()
	plain := &rest.Config{Host: server.URL}
	lb, err := clientlb.New(t.Context(), plain, clientlb.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer lb.Close()
	for name, config := range map[string]*rest.Config{"plain": plain, "balanced": lb.Config()} {
		transport, holder, err := websocket.RoundTripperFor(config)
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, server.URL+podPath+"/exec", nil)
		start := time.Now()
		_, err = websocket.Negotiate(transport, holder, req, "v5.channel.k8s.io")
		cancel()
		if err == nil || time.Since(start) >= silence {
			t.Errorf("%s: got %v after %v", name, err, time.Since(start))
		}
	}
}

func TestAProxiedStreamEndsWithTheCallersDeadline(t *testing.T) {
	eachProtocol(t, func(t *testing.T, r *rig) {
		r.setAll(then("start", hang))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, r.host+podPath+"/proxy/x", nil)
		resp, err := r.client.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		_, err = io.ReadAll(resp.Body)
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want %v", err, context.DeadlineExceeded)
		}
	})
}

// It holds the balancer to the insides of client-go's upgrader.
func TestAnExecOfClientGosThatNeverReachedTheKubeletGoesElsewhere(t *testing.T) {
	const refused = `Internal error occurred: error sending request: Post "https://n:10250/exec": dial tcp n:10250: connect: connection refused`
	for failures, want := range map[int64]string{1: "\x01ran", 2: refused} {
		var asked atomic.Int64
		exec := http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			message := webSocketMessage(1, "ran")
			if asked.Add(1) <= failures {
				message = webSocketMessage(3, fmt.Sprintf(`{"message":%q}`, refused))
			}
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			// One write, so that the message cannot come late.
			fmt.Fprint(conn, acceptWebSocket(req)+message)
		})
		one, other := httptest.NewServer(exec), httptest.NewServer(exec)
		t.Cleanup(one.Close)
		t.Cleanup(other.Close)
		lb, err := clientlb.New(t.Context(), &rest.Config{Host: one.URL}, clientlb.Options{Servers: []string{one.URL, other.URL}})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { lb.Close() })
		transport, holder, err := websocket.RoundTripperFor(lb.Config())
		if err != nil {
			t.Fatal(err)
		}
		req, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, one.URL+podPath+"/exec", nil)
		conn, err := websocket.Negotiate(transport, holder, req, "v5.channel.k8s.io")
		got := fmt.Append(nil, err)
		if err == nil {
			_, got, _ = conn.ReadMessage()
			conn.Close()
		}
		if string(got) != want {
			t.Errorf("with %d servers failing, got %q", failures, got)
		}
	}
}

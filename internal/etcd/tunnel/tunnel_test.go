package tunnel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/httpstream"
	"k8s.io/apimachinery/pkg/util/httpstream/spdy"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
)

// dialPod goes through an apiserver that has only SPDY, to a pod that echoes on
// port 2379. The channel is closed when the apiserver sees the tunnel end.
func dialPod(t *testing.T, port int) (net.Conn, <-chan struct{}) {
	ended := make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodPost || r.URL.Path != "/api/v1/namespaces/ns/pods/etcd/portforward" {
			http.Error(w, "no", http.StatusBadRequest)
			return
		}
		w.Header().Set(httpstream.HeaderProtocolVersion, portforward.PortForwardProtocolV1Name)
		var problems httpstream.Stream
		session := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(s httpstream.Stream, replied <-chan struct{}) error {
			if s.Headers().Get(corev1.StreamType) == corev1.StreamTypeError {
				problems = s
				return nil
			}
			go func() {
				<-replied
				if s.Headers().Get(corev1.PortHeader) == "2379" {
					_, _ = io.Copy(s, s)
				} else {
					fmt.Fprint(problems, "connection refused")
					problems.Close()
				}
			}()
			return nil
		})
		<-session.CloseChan()
		close(ended)
	}))
	t.Cleanup(server.Close)
	ctx, cancel := context.WithCancel(t.Context())
	// The connection must outlive the dial's context.
	defer cancel()
	conn, err := Dial(ctx, &rest.Config{Host: server.URL}, "ns", "etcd", port)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn, ended
}

func TestATunnelCarriesBytesAndKeepsDeadlines(t *testing.T) {
	conn, ended := dialPod(t, 2379)
	fmt.Fprint(conn, "ping")
	got := make([]byte, 4)
	if _, err := io.ReadFull(conn, got); err != nil || string(got) != "ping" {
		t.Errorf("got %q, %v", got, err)
	}
	_ = conn.SetReadDeadline(time.Unix(1, 0))
	if _, err := conn.Read(got); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("past the deadline, got %v", err)
	}
	conn.Close()
	<-ended
}

func TestTheKubeletsReasonReplacesEOF(t *testing.T) {
	conn, _ := dialPod(t, 1)
	if _, err := conn.Read(make([]byte, 1)); err == nil || !strings.Contains(err.Error(), "the kubelet says: connection refused") {
		t.Errorf("got %v", err)
	}
}

func TestDialLeavesASilentApiserverWhenItsContextEnds(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		cancel()
		<-t.Context().Done()
	}))
	t.Cleanup(server.Close)
	if _, err := Dial(ctx, &rest.Config{Host: server.URL}, "ns", "etcd", 2379); !errors.Is(err, context.Canceled) || !strings.Contains(err.Error(), "ns/etcd") {
		t.Errorf("got %v", err)
	}
}

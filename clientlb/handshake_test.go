package clientlb_test

import (
	"context"
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
)

func TestRequestsShareAHandshakeThatIsUnderWay(t *testing.T) {
	var hellos atomic.Int64
	busy := make(chan struct{})
	server := httptest.NewUnstartedServer(reply(http.StatusOK, "ok"))
	server.EnableHTTP2, server.TLS = true, ca.Config(ca.Issue("busy", "127.0.0.1"))
	server.TLS.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
		hellos.Add(1)
		<-busy
		return nil, nil
	}
	server.StartTLS()
	defer server.Close()
	defer server.CloseClientConnections()
	lb, err := clientlb.New(t.Context(), configFor(server.URL), clientlb.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer lb.Close()
	client, err := rest.HTTPClientFor(lb.Config())
	if err != nil {
		t.Fatal(err)
	}
	get := func(ctx context.Context) error {
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, server.URL+podPath, nil)
		resp, err := client.Do(req)
		if err == nil {
			resp.Body.Close()
		}
		return err
	}

	var requests sync.WaitGroup
	for n := range 10 {
		requests.Go(func() {
			if err := get(t.Context()); err != nil {
				t.Errorf("request %d: %v", n, err)
			}
		})
		eventually(t, "the handshake has begun", func() bool { return hellos.Load() > 0 })
	}
	impatient, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if get(impatient) == nil {
		t.Error("a request outlived its deadline")
	}
	begun := hellos.Load()
	close(busy)
	if requests.Wait(); begun != 1 {
		t.Errorf("%d handshakes were under way", begun)
	}
}

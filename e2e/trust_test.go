package e2e

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

// This pins what package trust relies on in a client-go that reloads its CA, as
// the root module's does not: the names of its holders, and when it reloads.
func TestAdvertisedServersFollowTheCAFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, rotated := testpki.NewCA("old"), testpki.NewCA("new")
		caFile, _ := old.Write(t.TempDir(), "ca")
		serving := rotated.Config(rotated.Issue("apiserver", trust.SharedName))
		serving.SessionTicketsDisabled = true
		next, err := rest.TransportFor(&rest.Config{
			TLSClientConfig: rest.TLSClientConfig{CAFile: caFile},
			Dial: func(context.Context, string, string) (net.Conn, error) {
				near, far := net.Pipe()
				go func() {
					defer far.Close()
					_ = far.SetDeadline(time.Now().Add(time.Second))
					conn := tls.Server(far, serving)
					if _, err := conn.Read(make([]byte, 4096)); err == nil {
						_, _ = conn.Write([]byte("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"))
					}
				}()
				return near, nil
			},
		})
		if err != nil {
			t.Fatal(err)
		}
		route := trust.NewRoute(next, address.Server{Scheme: "https", HostPort: "127.0.0.1:1"})
		get := func() error {
			resp, err := route.RoundTrip(trust.Target{Source: trust.Advertised}, func() (*http.Request, error) { return http.NewRequest(http.MethodGet, "https://192.0.2.1:1", nil) })
			if err == nil {
				resp.Body.Close()
			}
			return err
		}
		if err := get(); !trust.BadCertificate(err) {
			t.Errorf("before the rotation: %v", err)
		}
		if err := os.WriteFile(caFile, rotated.Cert, 0o600); err != nil {
			t.Fatal(err)
		}
		time.Sleep(6 * time.Minute)
		if err := get(); err != nil {
			t.Errorf("after the rotation: %v", err)
		}
		time.Sleep(time.Minute)
	})
}

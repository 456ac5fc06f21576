package trust

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"syscall"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

func TestWhichNamesAServerMayProve(t *testing.T) {
	ca := testpki.NewCA("test")
	for _, test := range []struct {
		primary, proves string
		source          Source
		accepted        bool
	}{
		{"api.example", SharedName, Advertised, true},
		{"api.example", "api.example", Advertised, true},
		{"api.example", "127.0.0.1", Advertised, false},
		{"localhost", "localhost", Advertised, false},
		{"192.0.2.1", "192.0.2.1", Advertised, false},
		{"api.example", "127.0.0.1", Alternate, true},
		{"api.example", SharedName, Alternate, true},
		{"api.example", SharedName, Primary, false},
	} {
		server := httptest.NewUnstartedServer(http.NotFoundHandler())
		server.TLS, server.Config.ErrorLog = ca.Config(ca.Issue("server", test.proves)), log.New(io.Discard, "", 0)
		server.StartTLS()
		route := NewRoute(&http.Transport{TLSClientConfig: ca.Config(nil)}, address.Server{Scheme: "https", HostPort: test.primary + ":443"})
		target := Target{address.Server{Scheme: "https", HostPort: server.Listener.Addr().String()}, test.source}
		resp, err := route.RoundTrip(target, func() (*http.Request, error) { return http.NewRequest(http.MethodGet, server.URL, nil) })
		if err == nil {
			resp.Body.Close()
		}
		server.Close()
		if (err == nil) != test.accepted || err != nil && Fault(err, false) != detector.Untrusted {
			t.Errorf("%+v: got %v", test, err)
		}
	}
}

func TestOnlyAConfigThatChecksCertificatesIsVerified(t *testing.T) {
	for config, want := range map[*rest.Config]bool{
		{Host: "https://a.example/prefix"}: true,
		{Host: "http://a.example"}:         false,
		{Host: "https://a.example", TLSClientConfig: rest.TLSClientConfig{Insecure: true}}: false,
	} {
		if origin, err := OriginOf(config); err != nil || origin.Verified() != want || origin.Host != "a.example" {
			t.Errorf("%s: got %+v, %v", config.Host, origin, err)
		}
	}
}

func TestWhatAnErrorShows(t *testing.T) {
	dial := func(err error) error { return &net.OpError{Op: "dial", Err: err} }
	for _, test := range []struct {
		err         error
		unconnected bool
		want        detector.Fault
	}{
		{dial(syscall.ECONNREFUSED), false, detector.Unreachable},
		{io.EOF, true, detector.Unreachable},
		{io.EOF, false, detector.Silent},
		{dial(os.ErrDeadlineExceeded), true, detector.Silent},
		{dial(context.Canceled), true, detector.Silent},
		{dial(syscall.EMFILE), true, detector.Silent},
		{ErrUnverifiable, false, detector.Untrusted},
	} {
		if got := Fault(test.err, test.unconnected); got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
}

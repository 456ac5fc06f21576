package clientlb_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
)

// BenchmarkCachedGet is the balancer's own work for one request, with no network beneath it.
func BenchmarkCachedGet(b *testing.B) {
	header, body := http.Header{"Content-Type": {"application/json"}}, object("7")
	config := &rest.Config{Host: "https://a.example", Transport: roundTripFunc(func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: http.StatusOK, Header: header, ContentLength: int64(len(body)), Body: io.NopCloser(strings.NewReader(body))}, nil
	})}
	lb, err := clientlb.New(b.Context(), config, clientlb.Options{Servers: []string{"a.example", "b.example", "c.example"}})
	if err != nil {
		b.Fatal(err)
	}
	defer lb.Close()
	transport, _ := rest.TransportFor(lb.Config())
	req, _ := http.NewRequestWithContext(b.Context(), http.MethodGet, config.Host+podPath+"?resourceVersion=0", nil)
	b.ReportAllocs()
	for b.Loop() {
		resp, err := transport.RoundTrip(req)
		if err != nil {
			b.Fatal(err)
		}
		resp.Body.Close()
	}
}

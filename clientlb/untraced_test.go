package clientlb_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
)

// inspecting is a custom Transport that looks at each request and hands it to net/http, as one that measures or signs does.
type inspecting struct {
	next    http.RoundTripper
	inspect func(*http.Request)
}

func (i inspecting) RoundTrip(req *http.Request) (*http.Response, error) {
	i.inspect(req)
	return i.next.RoundTrip(req)
}

func openInspecting(t *testing.T, inspect func(*http.Request), servers ...*fake) *rig {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca.Cert)
	next := &http.Transport{DialContext: dial, ForceAttemptHTTP2: true, TLSClientConfig: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}}
	t.Cleanup(next.CloseIdleConnections)
	var options clientlb.Options
	for _, f := range servers {
		options.Servers = append(options.Servers, f.URL)
	}
	return open(t, &rest.Config{Host: servers[0].URL, Transport: inspecting{next, inspect}}, options)
}

func TestAWriteThroughACustomTransportIsSentOnce(t *testing.T) {
	for name, row := range map[string]struct {
		handler http.HandlerFunc
		want    string
	}{
		"a webhook takes a second": {func(http.ResponseWriter, *http.Request) { time.Sleep(time.Second) }, "done"},
		"the answer is lost":       {abort, "unknown"},
		"the answer is a 500":      {reply(500, ""), "done"},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T) {
				a, b := newFake(t, "127.0.0.1"), newFake(t, "127.0.0.1")
				a.set(row.handler)
				b.set(row.handler)
				openInspecting(t, func(*http.Request) {}, a, b).expectSend(http.MethodPost, podsPath, "body", row.want)
				time.Sleep(time.Minute)
				seen := append(a.seen(), b.seen()...)
				if len(seen) != 1 {
					t.Errorf("the servers saw %q, want one create", seen)
				}
			})
		})
	}
}

func TestACustomTransportCanReadACopyOfTheBody(t *testing.T) {
	simulate(t, func(t *testing.T) {
		f := newFake(t, "127.0.0.1")
		r := openInspecting(t, func(req *http.Request) {
			if req.GetBody != nil {
				body, _ := req.GetBody()
				defer body.Close()
				_, _ = io.Copy(io.Discard, body)
			}
		}, f)
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		got := r.send(ctx, http.MethodPost, podsPath, "body")
		if got != "done" {
			t.Errorf("got %q", got)
		}
		expectSeen(t, f, "POST body")
	})
}

func TestCreatesThroughACustomTransportOutlastGoAways(t *testing.T) {
	simulate(t, func(t *testing.T) {
		f := newFake(t, "127.0.0.1")
		goAwayOften([]*fake{f})
		var failures []string
		for _, err := range openInspecting(t, func(*http.Request) {}, f).createMany(false) {
			if err != nil {
				failures = append(failures, err.Error())
			}
		}
		if len(failures) > 0 {
			t.Errorf("%d failed: %.300s", len(failures), strings.Join(failures, "; "))
		}
	})
}

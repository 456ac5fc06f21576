package gateway

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/testutil/simnet"
)

// A kubelet's status is some tens of kilobytes.
const kubeletsWrite = 50 << 10

// putFunc sends a write, and returns "held" or "streamed" for how it was passed on, or else what went wrong.
type putFunc func(path string, body io.Reader, size int64) string

// withForwarder runs a test over HTTP/1.1 and over HTTP/2. The apiserver takes an hour to answer for the pod "slow".
func withForwarder(t *testing.T, test func(*testing.T, putFunc)) {
	apiserver := roundTripFunc(func(req *http.Request) (*http.Response, error) {
		if _, err := io.Copy(io.Discard, req.Body); err != nil {
			return nil, err
		}
		if strings.HasSuffix(req.URL.Path, "/slow") {
			time.Sleep(time.Hour)
		}
		if err := req.Context().Err(); err != nil {
			return nil, err
		}
		if req.GetBody == nil {
			return answer(strings.NewReader("streamed"))
		}
		return answer(strings.NewReader("held"))
	})
	for _, http2 := range []bool{false, true} {
		t.Run(fmt.Sprint("http2=", http2), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				t.Cleanup(func() { time.Sleep(time.Minute) })
				var protocols http.Protocols
				protocols.SetHTTP1(!http2)
				protocols.SetUnencryptedHTTP2(http2)
				machine := simnet.New(1).Host("127.0.0.1", nil)
				listener := machine.Listen()
				server := &http.Server{Protocols: &protocols, Handler: NewForwarder(&url.URL{Scheme: "https", Host: "cluster"}, apiserver, nil, func(error) {})}
				go func() { _ = server.Serve(listener) }()
				t.Cleanup(func() { server.Close() })
				caller := &http.Transport{Protocols: &protocols, DialContext: machine.Dial}
				test(t, func(path string, body io.Reader, size int64) string {
					req, _ := http.NewRequest(http.MethodPut, "http://"+listener.Addr().String()+path, body)
					req.ContentLength = size
					resp, err := caller.RoundTrip(req)
					if err != nil {
						return err.Error()
					}
					defer resp.Body.Close()
					text, _ := io.ReadAll(resp.Body)
					return string(text)
				})
			})
		})
	}
}

func TestStalledUploadsNeverKeepASmallWriteFromBeingHeldAndALargeOneNotForLong(t *testing.T) {
	withForwarder(t, func(t *testing.T, put putFunc) {
		const size = 2 << 20
		for range maxHeldInAll / size {
			stalled, _ := io.Pipe()
			defer stalled.Close()
			go put(pods, io.MultiReader(strings.NewReader(strings.Repeat("x", 2*maxSmall)), stalled), size)
		}
		expect := func(size int, want string) {
			t.Helper()
			if got := put(pods, strings.NewReader(strings.Repeat("x", size)), int64(size)); got != want {
				t.Errorf("%d bytes: got %q, want %q", size, got, want)
			}
		}
		time.Sleep(time.Second)
		expect(kubeletsWrite, "held")
		expect(size, "streamed")
		time.Sleep(time.Minute)
		expect(size, "held")
	})
}

func TestTheLimitOnAnUploadCutsNoSlowAnswerAndNoProxiedStream(t *testing.T) {
	withForwarder(t, func(t *testing.T, put putFunc) {
		if got := put(pods+"/slow", strings.NewReader("{}"), 2); got != "held" {
			t.Errorf("a slow answer: got %q", got)
		}
		body, late := io.Pipe()
		time.AfterFunc(time.Hour, func() {
			_, _ = io.WriteString(late, "{}")
			late.Close()
		})
		if got := put(podProxy, body, 2); got != "streamed" {
			t.Errorf("a slow upload to a pod: got %q", got)
		}
	})
}

package gateway

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"go.uber.org/goleak"

	"github.com/apilb/apilb/internal/client/transport"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	pods     = "/api/v1/namespaces/n/pods"
	podProxy = pods + "/p/proxy/page"
)

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func forward(req *http.Request, next roundTripFunc) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	NewForwarder(&url.URL{Scheme: "https", Host: "cluster"}, next, nil, func(error) {}).ServeHTTP(w, req)
	return w
}

func answer(body io.Reader) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(body)}, nil
}

func TestAFailureMakesClientGoDoWhatTheErrorWould(t *testing.T) {
	unknown := &transport.OutcomeUnknownError{Err: io.ErrUnexpectedEOF}
	for _, test := range []struct {
		method, path string
		err          error
		code         int
		retryAfter   string
	}{
		{"POST", pods, unknown, 424, ""},
		{"GET", podProxy, &transport.OutcomeUnknownError{Err: syscall.ECONNRESET}, 424, ""},
		{"POST", pods, transport.ErrTooOld, 502, ""},
		{"POST", pods + "/p/exec", syscall.ECONNREFUSED, 502, ""},
		{"GET", pods, syscall.ECONNRESET, 502, "1"},
		{"GET", pods + "?watch=false", syscall.ECONNREFUSED, 502, ""},
		{"GET", pods + "?watch=true", syscall.ECONNREFUSED, 429, ""},
	} {
		w := forward(httptest.NewRequest(test.method, test.path, nil), func(*http.Request) (*http.Response, error) { return nil, test.err })
		if w.Code != test.code || w.Header().Get("Retry-After") != test.retryAfter || strings.Contains(w.Body.String(), `"OutcomeUnknown"`) != transport.IsOutcomeUnknown(test.err) {
			t.Errorf("%+v: got %d %v %s", test, w.Code, w.Header(), w.Body)
		}
	}
	w := forward(httptest.NewRequest("POST", pods, nil), func(*http.Request) (*http.Response, error) {
		return answer(io.MultiReader(strings.NewReader("{"), iotest.ErrReader(unknown)))
	})
	if w.Code != http.StatusFailedDependency || !strings.Contains(w.Body.String(), `"OutcomeUnknown"`) {
		t.Errorf("an answer that broke off: got %d %s", w.Code, w.Body)
	}
}

func TestATargetsPrefixDoesNotHideWhatARequestIs(t *testing.T) {
	var sent string
	f := NewForwarder(&url.URL{Scheme: "https", Host: "gateway", Path: "/clusters/c"}, roundTripFunc(func(req *http.Request) (*http.Response, error) {
		sent = req.URL.Path
		return nil, syscall.ECONNREFUSED
	}), nil, func(error) {})
	w := httptest.NewRecorder()
	f.ServeHTTP(w, httptest.NewRequest("GET", pods+"?watch=true", nil))
	if sent != "/clusters/c"+pods || w.Code != http.StatusTooManyRequests {
		t.Errorf("a watch went to %s, and got %d", sent, w.Code)
	}
}

func TestAWriteThatWasNeverSentBreaksItsConnection(t *testing.T) {
	for _, cause := range []error{syscall.ECONNREFUSED, transport.ErrHeld} {
		var logged error
		failing := roundTripFunc(func(*http.Request) (*http.Response, error) { return nil, cause })
		server := httptest.NewServer(NewForwarder(&url.URL{Scheme: "https", Host: "cluster"}, failing, nil, func(err error) { logged = err }))
		resp, err := server.Client().Post(server.URL+"/api/v1/namespaces/n/events", "application/json", strings.NewReader("{}"))
		server.Close()
		if err == nil {
			resp.Body.Close()
			t.Errorf("%v: got %s", cause, resp.Status)
		}
		if !errors.Is(logged, cause) {
			t.Errorf("%v was logged as %v", cause, logged)
		}
	}
}

func TestAWriteCanBeOfferedAgainUpToTheLimit(t *testing.T) {
	for _, test := range []struct {
		path           string
		size           int
		chunked, again bool
	}{
		{pods, 1, false, true},
		{pods, maxHeld, false, true},
		{pods, maxHeld + 1, false, false},
		{pods, 1, true, true},
		{pods, maxHeld, true, true},
		{pods, maxHeld + 1, true, false},
		{podProxy, 1, false, false},
		{"/api/v1/namespaces/n/services/proxy", 1, false, true},
	} {
		sent := strings.Repeat("x", test.size)
		var body io.Reader = strings.NewReader(sent)
		if test.chunked {
			body = io.MultiReader(body)
		}
		w := forward(httptest.NewRequest("PUT", test.path, body), func(req *http.Request) (*http.Response, error) {
			if (req.GetBody != nil) != test.again {
				t.Errorf("%+v: it is not so", test)
			} else if test.again {
				_, _ = io.Copy(io.Discard, req.Body)
				req.Body, _ = req.GetBody()
			}
			return answer(req.Body)
		})
		if w.Body.String() != sent {
			t.Errorf("%+v: %d bytes came back", test, w.Body.Len())
		}
	}
}

func TestWhatCannotBeSentWholeIsNotSent(t *testing.T) {
	unreached := func(req *http.Request) (*http.Response, error) {
		t.Errorf("%s was sent", req.Method)
		return nil, errors.ErrUnsupported
	}
	odd := httptest.NewRequest("GET", pods, nil)
	odd.Method = "GET IT"
	for _, req := range []*http.Request{odd, httptest.NewRequest("CONNECT", "cluster:443", nil)} {
		if w := forward(req, unreached); w.Code < http.StatusBadRequest {
			t.Errorf("%s: got %d", req.Method, w.Code)
		}
	}
	defer func() {
		if p := recover(); p != http.ErrAbortHandler { //nolint:errorlint // net/http compares it so.
			t.Errorf("a body that broke off ended with %v", p)
		}
	}()
	cut := httptest.NewRequest("POST", pods, strings.NewReader("{"))
	cut.ContentLength = 2
	forward(cut, unreached)
}

func TestCompressionIsAskedForOnlyIfTheCallerDid(t *testing.T) {
	// The transport asks for gzip when the header is empty.
	for _, test := range [][3]string{{pods, "gzip, br", ""}, {pods, "", "identity"}, {pods, "br", "identity"}, {podProxy, "gzip", "gzip"}, {podProxy, "", "identity"}} {
		req := httptest.NewRequest("GET", test[0], nil)
		req.Header.Set("Accept-Encoding", test[1])
		w := forward(req, func(req *http.Request) (*http.Response, error) {
			return answer(strings.NewReader(req.Header.Get("Accept-Encoding")))
		})
		if w.Body.String() != test[2] {
			t.Errorf("%q: it asked for %q", test, w.Body)
		}
	}
}

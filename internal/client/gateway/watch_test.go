package gateway

import (
	"bufio"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
)

func TestAWatchGetsItsHeadersAndEachEventAtOnceAndEndsAsItsSourceDoes(t *testing.T) {
	for _, ending := range []error{nil, io.ErrUnexpectedEOF} {
		events, source := io.Pipe()
		upstream := roundTripFunc(func(*http.Request) (*http.Response, error) { return answer(events) })
		server := httptest.NewServer(NewForwarder(&url.URL{Scheme: "https", Host: "cluster"}, upstream, nil, nil))
		resp, err := server.Client().Get(server.URL + pods + "?watch=true")
		if err != nil {
			t.Fatal(err)
		}
		lines := bufio.NewReader(resp.Body)
		for _, event := range []string{"first\n", "second\n"} {
			_, _ = io.WriteString(source, event)
			if got, err := lines.ReadString('\n'); got != event {
				t.Errorf("got %q, %v, want %q", got, err, event)
			}
		}
		source.CloseWithError(ending)
		if _, err := io.ReadAll(lines); (err == nil) != (ending == nil) {
			t.Errorf("its source ended with %v, and it with %v", ending, err)
		}
		resp.Body.Close()
		server.Close()
	}
}

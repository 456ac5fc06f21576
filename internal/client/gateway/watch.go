package gateway

import (
	"io"
	"net/http"
)

// watch has the ReverseProxy send only the headers. It would keep a buffer for as long as
// the watch waits, which is nearly always, and would cut each event into pieces of that size.
func (f *forwarder) watch(w http.ResponseWriter, r *http.Request) {
	events := f.openWatch(w, r)
	if events == nil {
		return
	}
	defer events.Close()
	out := flushing{w, http.NewResponseController(w)}
	err := out.controller.Flush()
	if err == nil {
		_, err = io.Copy(out, events)
	}
	if err != nil {
		panic(http.ErrAbortHandler)
	}
}

// openWatch returns nil if the caller has had its whole answer.
func (f *forwarder) openWatch(w http.ResponseWriter, r *http.Request) (events io.ReadCloser) {
	proxy := f.proxy
	proxy.ModifyResponse = func(resp *http.Response) error {
		if resp.StatusCode == http.StatusOK {
			events, resp.Body = resp.Body, http.NoBody
		}
		return nil
	}
	proxy.ServeHTTP(w, r)
	return events
}

// flushing sends each write at once.
type flushing struct {
	io.Writer
	controller *http.ResponseController
}

func (f flushing) Write(p []byte) (int, error) {
	n, err := f.Writer.Write(p)
	if err == nil {
		err = f.controller.Flush()
	}
	return n, err
}

// roundTripAside uses a goroutine of its own. The caller's would else keep the stack that opening a watch grows, for as long as that lasts.
func roundTripAside(next http.RoundTripper, req *http.Request) (resp *http.Response, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		resp, err = next.RoundTrip(req) //nolint:bodyclose // It is returned.
	}()
	<-done
	return resp, err
}

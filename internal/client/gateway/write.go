package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/apilb/apilb/internal/client/wire"
)

const (
	// maxHeld is the largest body that is held in memory. It is the apiserver's limit on a write.
	maxHeld = 3 << 20
	// maxSmall is the largest body that is always held, so that no caller's uploads can take that from a kubelet's
	// leases and status. A request's headers may take more memory than this.
	maxSmall = 128 << 10
	// maxHeldInAll bounds the larger bodies, since a caller needs no credentials to send one.
	maxHeldInAll = 32 << 20
	// uploadTimeout is how long a body that could be held has to arrive. It is the apiserver's limit on the whole request.
	uploadTimeout = time.Minute
)

var held = semaphore.NewWeighted(maxHeldInAll)

// limitUpload keeps a stalled body from taking memory for good. The deadline has no effect once the body has been read.
func limitUpload(w http.ResponseWriter, r *http.Request) {
	if r.ContentLength != 0 && r.ContentLength <= maxHeld && classOf(r).NeedsBody() {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(uploadTimeout)) // net/http's servers all support it.
	}
}

// write holds a request's body, so that the balancer can offer it to a second server, and an
// object in answer, so that one which breaks off is still reported as a Status. Past the limits, both are streamed.
func write(next http.RoundTripper, req *http.Request) (*http.Response, error) {
	// ReverseProxy would pass on the 100 Continue that the balancer asks for.
	httptrace.ContextClientTrace(req.Context()).Got1xxResponse = nil
	req = req.WithContext(req.Context())
	if req.ContentLength != 0 && req.ContentLength <= maxHeld && classOf(req).NeedsBody() {
		release, err := hold(req)
		defer release()
		if err != nil {
			return nil, fmt.Errorf("apilb: the request's body broke off, and nothing was sent: %w", err)
		}
	}
	resp, err := next.RoundTrip(req)
	if err != nil || wire.For(resp.Header.Get("Content-Type")) == nil {
		return resp, err
	}
	head, err := io.ReadAll(io.LimitReader(resp.Body, maxHeld))
	if err != nil {
		resp.Body.Close()
		return nil, err
	}
	resp.Body = prepend(head, resp.Body)
	return resp, nil
}

// hold puts the request's body in memory if there is room, and else leaves it to be streamed. Its length may be unknown.
func hold(req *http.Request) (release func(), err error) {
	release = func() {}
	var body bytes.Buffer
	_, err = io.CopyN(&body, req.Body, maxSmall+1)
	size := req.ContentLength
	if size < 0 {
		size = maxHeld
	}
	if err == nil && held.TryAcquire(size) {
		release = func() { held.Release(size) }
		_, err = io.CopyN(&body, req.Body, maxHeld-maxSmall)
	}
	if !errors.Is(err, io.EOF) {
		req.Body = prepend(body.Bytes(), req.Body)
		return release, err
	}
	if int64(body.Len()) < req.ContentLength {
		return release, io.ErrUnexpectedEOF
	}
	req.ContentLength, req.TransferEncoding = int64(body.Len()), nil
	req.GetBody = func() (io.ReadCloser, error) {
		if body.Len() == 0 {
			return http.NoBody, nil
		}
		return io.NopCloser(bytes.NewReader(body.Bytes())), nil
	}
	req.Body, err = req.GetBody()
	return release, err
}

func prepend(head []byte, rest io.ReadCloser) io.ReadCloser {
	return struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(head), rest), rest}
}

package gateway

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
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
	if r.ContentLength > 0 && r.ContentLength <= maxHeld && !classify(r, "").Proxied() {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(uploadTimeout)) // net/http's servers all support it.
	}
}

// write holds a request's body, so that the balancer can offer it to a second server, and an
// object in answer, so that one which breaks off is still reported as a Status. Past the limits, both are streamed.
func write(next http.RoundTripper, req *http.Request) (*http.Response, error) {
	size := req.ContentLength
	hold := size > 0 && size <= maxSmall
	if size > maxSmall && size <= maxHeld && held.TryAcquire(size) {
		defer held.Release(size)
		hold = true
	}
	if hold {
		body := make([]byte, size)
		if _, err := io.ReadFull(req.Body, body); err != nil {
			return nil, fmt.Errorf("apilb: the request's body broke off, and nothing was sent: %w", err)
		}
		req = req.WithContext(req.Context())
		req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
		req.Body, _ = req.GetBody()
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
	resp.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(head), resp.Body), resp.Body}
	return resp, nil
}

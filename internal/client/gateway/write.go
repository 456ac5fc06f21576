package gateway

import (
	"bytes"
	"fmt"
	"io"
	"net/http"

	"golang.org/x/sync/semaphore"

	"github.com/apilb/apilb/internal/client/wire"
)

const (
	// maxHeld is the largest body that is held in memory. It is the apiserver's limit on a write.
	maxHeld = 3 << 20
	// maxHeldInAll bounds the requests' bodies, since a caller needs no credentials to send one.
	maxHeldInAll = 32 << 20
)

var held = semaphore.NewWeighted(maxHeldInAll)

// write holds a request's body, so that the balancer can offer it to a second server, and an
// object in answer, so that one which breaks off is still reported as a Status. Past the limits, both are streamed.
func write(next http.RoundTripper, req *http.Request) (*http.Response, error) {
	if size := req.ContentLength; size > 0 && size <= maxHeld && held.TryAcquire(size) {
		defer held.Release(size)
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

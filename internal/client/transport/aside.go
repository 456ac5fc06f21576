package transport

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/pool"
)

// metadataOnly keeps the objects of a list small, and their contents unread.
const metadataOnly = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"

var (
	errStarting = errors.New("the server's cache is starting")
	// errRefused is an answer that another try would not change.
	errRefused = errors.New("the server does not say")
)

// aside sends a GET for the balancer's own sake, to one server and with the call's credentials.
func (c *call) aside(ctx context.Context, s *pool.Server, path string, query url.Values, accept string) (*http.Response, []byte, error) {
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	get := &call{roundTripper: c.roundTripper, request: request{class: classGet}, path: path, req: &http.Request{
		Method: http.MethodGet, Host: c.req.Host, Header: credentials(c.req.Header),
		URL: &url.URL{Scheme: c.req.URL.Scheme, Host: c.req.URL.Host, Path: c.balancer.origin.Prefix + path, RawQuery: query.Encode()},
	}}
	get.req.Header.Set("Accept", accept)
	resp, err := get.newAttempt(ctx, s).send(nil, nil)
	if err != nil {
		return nil, nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxObject))
	switch {
	case resp.StatusCode == http.StatusTooManyRequests && get.sourceOf(resp, body) != ownLoad:
		err = errStarting
	case resp.StatusCode >= http.StatusInternalServerError, resp.StatusCode == http.StatusTooManyRequests, resp.StatusCode == http.StatusNotFound:
		err = errors.New(resp.Status)
	case resp.StatusCode != http.StatusOK || formatOf(resp) == nil:
		err = errRefused
	}
	return resp, body, err
}

// notCredentials are the starts of a call's own headers. Any other may be a credential for the server, or for a gateway before it.
var notCredentials = []string{"Accept", "Content-", "If-", "Upgrade", "Connection", "Sec-", "Audit-", "Range"}

func credentials(header http.Header, without ...string) http.Header {
	kept := http.Header{}
	for key, values := range header {
		own := func(start string) bool { return strings.HasPrefix(key, start) }
		if !slices.ContainsFunc(notCredentials, own) && !slices.ContainsFunc(without, own) {
			kept[key] = values
		}
	}
	return kept
}

// listVersion returns the version of a list of the call's collection.
func (c *call) listVersion(ctx context.Context, s *pool.Server, query url.Values) (uint64, error) {
	resp, body, err := c.aside(ctx, s, c.path, query, metadataOnly)
	if err != nil {
		return 0, err
	}
	var list metav1.List
	if formatOf(resp).Decode(body, &list) != nil || number(list.ResourceVersion) == 0 {
		return 0, errRefused
	}
	return number(list.ResourceVersion), nil
}

// revision returns etcd's present revision, from a consistent list of one item.
// That also makes the server's cache of a quiet resource learn it.
func (c *call) revision(ctx context.Context, s *pool.Server) (uint64, error) {
	query := url.Values{"limit": {"1"}}
	if selector := c.query.Get("fieldSelector"); selector != "" {
		// The caller's permission may depend on it.
		query.Set("fieldSelector", selector)
	}
	return c.listVersion(ctx, s, query)
}

// number returns zero for a version that is none. An aggregated API's may not be.
func number(version string) uint64 {
	n, err := strconv.ParseUint(version, 10, 64)
	if err != nil {
		return 0
	}
	return n
}

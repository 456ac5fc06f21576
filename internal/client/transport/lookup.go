package transport

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
)

const (
	// metadataOnly keeps the objects of a list small, and their contents unread.
	metadataOnly = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
	// lookupTimeout bounds a request that the balancer makes for its own sake.
	lookupTimeout = 3 * time.Second
)

var (
	errStarting = errors.New("the server's cache is starting")
	// errFinal is an answer that another try would not change.
	errFinal = errors.New("the server does not say")
)

// internalGet sends a GET for the balancer's own sake, to one server and with the call's credentials.
func (c *call) internalGet(ctx context.Context, p *path, urlPath string, query url.Values, accept string) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	get := &call{roundTripper: c.roundTripper, Request: apirequest.Request{Class: apirequest.Get, Path: urlPath}, req: &http.Request{
		Method: http.MethodGet, Host: c.req.Host, Header: credentials(c.req.Header),
		URL: &url.URL{Scheme: c.req.URL.Scheme, Host: c.req.URL.Host, Path: c.balancer.origin.Prefix + urlPath},
	}}
	get.req.Header.Set("Accept", accept)
	get.body.req = get.req
	resp, err := get.newAttempt(ctx, p, nil).roundTrip(query)
	if err != nil {
		return reply{}, err
	}
	defer resp.Body.Close()
	r := reply{Ending: retry.Ending{Outcome: retry.Succeeded}, resp: resp, whole: true}
	r.head, err = io.ReadAll(io.LimitReader(resp.Body, maxObject))
	resp.Body = io.NopCloser(bytes.NewReader(r.head))
	switch code := resp.StatusCode; {
	case code == http.StatusTooManyRequests && get.SourceOf(resp, r.head) != apirequest.OwnLoad:
		err = errStarting
	case code >= http.StatusInternalServerError, code == http.StatusTooManyRequests, code == http.StatusNotFound:
		err = errors.New(resp.Status)
	case code != http.StatusOK:
		err = errFinal
	}
	return r, err
}

// notCredentials are the starts of a call's own headers. Any other may be a credential for the server, or for a gateway before it.
var notCredentials = []string{"Accept", "Content-", "Expect", "If-", "Upgrade", "Connection", "Sec-", "Audit-", "Range"}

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

// backend asks the server's discovery, which every user may read.
func (c *call) backend(ctx context.Context, p *path) (backend apirequest.Backend, err error) {
	b := c.balancer
	var known bool
	b.locked(func(now time.Time) { backend, known = b.session.Backend(now, &c.Request) })
	if known {
		return backend, nil
	}
	group, name, _ := strings.Cut(c.Resource, "/")
	r, err := c.internalGet(ctx, p, "/apis/"+group+"/"+c.Version, url.Values{}, "application/json")
	var list metav1.APIResourceList
	if r.code() != http.StatusNotFound && (err != nil || !r.content().Decode(&list)) {
		return apirequest.Unknown, cmp.Or(err, errFinal)
	}
	backend = apirequest.BackendOf(list, name)
	b.locked(func(now time.Time) { b.session.LearnBackend(now, &c.Request, backend) })
	return backend, nil
}

// listVersion returns the version of a list of the call's collection.
func (c *call) listVersion(ctx context.Context, p *path, query url.Values) (uint64, error) {
	r, err := c.internalGet(ctx, p, c.Path, query, metadataOnly)
	if err != nil {
		return 0, err
	}
	var list metav1.List
	if !r.content().Decode(&list) || apirequest.Revision(list.ResourceVersion) == 0 {
		return 0, errFinal
	}
	return apirequest.Revision(list.ResourceVersion), nil
}

// revision returns etcd's present revision, from a consistent list of one item.
// That also makes the server's cache of a quiet resource learn it.
func (c *call) revision(ctx context.Context, p *path) (uint64, error) {
	query := url.Values{"limit": {"1"}}
	if selector := c.Query.Get("fieldSelector"); selector != "" {
		// The caller's permission may depend on it.
		query.Set("fieldSelector", selector)
	}
	return c.listVersion(ctx, p, query)
}

// warm starts the servers' caches of the resource, with a list that only a cache answers and that finds next to nothing.
func (c *call) warm(ctx context.Context, cold []session.Server) {
	selector := c.Query.Get("fieldSelector")
	if !strings.Contains(selector, "metadata.name") {
		selector = strings.TrimPrefix(selector+",metadata.name=apilb-none", ",")
	}
	var asking sync.WaitGroup
	for _, s := range cold {
		asking.Go(func() {
			for pause := 10 * time.Millisecond; ; pause *= 2 {
				version, err := c.listVersion(ctx, c.pathTo(pooled(s)), url.Values{"resourceVersion": {"0"}, "fieldSelector": {selector}})
				if err == nil || errors.Is(err, errFinal) {
					c.balancer.locked(func(time.Time) { c.balancer.session.LearnCache(s, &c.Request, version) })
				}
				if !errors.Is(err, errStarting) || pause > time.Second || !sleep(ctx, pause) {
					return
				}
			}
		})
	}
	asking.Wait()
}

// warmFirst holds an informer's first list for a moment, so that its version is past the start of every cache.
func (c *call) warmFirst() {
	if !apirequest.IsTrue(c.Query, "sendInitialEvents") && (c.Class != apirequest.List || !c.Cached()) {
		return
	}
	var cold []session.Server
	c.balancer.locked(func(now time.Time) { cold = c.balancer.session.ColdServers(now, &c.Request, c) })
	if len(cold) == 0 {
		return
	}
	warming, done := context.WithCancel(c.req.Context())
	go func() {
		defer done()
		c.warm(c.req.Context(), cold)
	}()
	sleep(warming, detector.Quiet)
}

// sleep reports whether the time passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

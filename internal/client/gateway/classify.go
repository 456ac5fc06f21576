package gateway

import (
	"context"
	"net/http"

	"github.com/apilb/apilb/internal/client/apirequest"
)

type classKey struct{}

// classified returns the request with its class, which goes by the method and the URL alone.
// The class is in the context, since a ReverseProxy hands nothing else on to its hooks and its transport.
func classified(r *http.Request) *http.Request {
	if classOf(r) != nil {
		return r
	}
	class := apirequest.Classify(&http.Request{Method: r.Method, URL: r.URL}, r.URL.Path)
	return r.WithContext(context.WithValue(r.Context(), classKey{}, &class))
}

// classOf returns what classified found for the request, or for the one that it was made from.
func classOf(r *http.Request) *apirequest.Request {
	class, _ := r.Context().Value(classKey{}).(*apirequest.Request)
	return class
}

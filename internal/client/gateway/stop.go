package gateway

import (
	"context"
	"net/http"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/watch"
)

// EndWatches ends each watch cleanly once stopping has ended. A reflector resumes after that, where a reset would make it list.
func EndWatches(stopping context.Context, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r = classified(r)
		if classOf(r).Class != apirequest.Watch {
			next.ServeHTTP(w, r)
			return
		}
		old := time.Now().Add(watch.Short)
		ctx, end := context.WithCancel(r.Context())
		defer end()
		defer context.AfterFunc(stopping, func() { time.AfterFunc(time.Until(old), end) })()
		defer func() {
			// This is how the forwarder asks for the reset.
			if p := recover(); p != nil && (p != http.ErrAbortHandler || stopping.Err() == nil) { //nolint:errorlint // net/http compares it so.
				panic(p)
			}
		}()
		next.ServeHTTP(w, r.WithContext(ctx))
	})
}

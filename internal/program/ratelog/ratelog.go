// Package ratelog keeps a lasting error from filling the log.
package ratelog

import (
	"context"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"
)

// New returns a function that logs an error that keeps happening once a minute.
func New(ctx context.Context, message string) func(error) {
	limit := &rate.Sometimes{Interval: time.Minute}
	return func(err error) {
		if ctx.Err() == nil {
			limit.Do(func() { klog.FromContext(ctx).Error(err, message) })
		}
	}
}

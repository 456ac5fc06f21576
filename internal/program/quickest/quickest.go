// Package quickest asks several servers at once, so that it does not matter which are dead.
package quickest

import (
	"context"
	"errors"
	"sync"
	"time"
)

// Answer returns the first good answer, or else all the errors. The other calls
// of ask are cancelled and waited for. With no servers, both results are zero.
func Answer[S, T any](ctx context.Context, limit time.Duration, servers []S, ask func(context.Context, S) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	answers, problems := make(chan T, len(servers)), make([]error, len(servers))
	var asking sync.WaitGroup
	for i, server := range servers {
		asking.Go(func() {
			var answer T
			answer, problems[i] = ask(ctx, server)
			if problems[i] == nil {
				answers <- answer
				cancel()
			}
		})
	}
	asking.Wait()
	if len(answers) == 0 {
		return *new(T), errors.Join(problems...)
	}
	return <-answers, nil
}

package etcdmember

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestARefreshWaitsItsTurnOnlyUntilItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hung := make(chan struct{})
		defer close(hung)
		surveys := 0
		c, err := NewCluster(Config{Hints: func() []string {
			surveys++
			<-hung
			return nil
		}})
		if err != nil {
			t.Fatal(err)
		}
		go func() { _, _ = c.Refresh(t.Context()) }()
		synctest.Wait()

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := c.Refresh(ctx); !errors.Is(err, context.DeadlineExceeded) || surveys != 1 {
			t.Errorf("got %v after %d surveys", err, surveys)
		}
	})
}

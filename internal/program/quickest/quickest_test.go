package quickest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestAnswer(t *testing.T) {
	ask := func(ctx context.Context, server string) (string, error) {
		delay, err := time.ParseDuration(server)
		if err != nil {
			return "ignored", errors.New(server)
		}
		select {
		case <-time.After(delay):
			return server, nil
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}
	for servers, want := range map[string]string{
		"1h refused 2s 1s": `"1s", <nil>, after 1s`,
		"1h refused":       `"", context deadline exceeded` + "\nrefused, after 1m0s",
		"":                 `"", <nil>, after 0s`,
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			answer, err := Answer(t.Context(), time.Minute, strings.Fields(servers), ask)
			if got := fmt.Sprintf("%q, %v, after %v", answer, err, time.Since(start)); got != want {
				t.Errorf("%s: got %s, want %s", servers, got, want)
			}
		})
	}
}

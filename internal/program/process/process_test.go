//go:build unix

package process

import (
	"context"
	"os"
	"runtime/debug"
	"strings"
	"syscall"
	"testing"
)

func TestASignalEndsTheContextAndNotTheProcess(t *testing.T) {
	ctx := UntilSignal(t.Context())
	if err := syscall.Kill(os.Getpid(), syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	<-ctx.Done()
	if !strings.Contains(context.Cause(ctx).Error(), syscall.SIGTERM.String()) {
		t.Errorf("it ended with %v", context.Cause(ctx))
	}
}

func TestCollectEarlyYieldsToGOGC(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(100))
	for gogc, want := range map[string]int{"": 20, "100": 100} {
		t.Setenv("GOGC", gogc)
		CollectEarly()
		if got := debug.SetGCPercent(100); got != want {
			t.Errorf("GOGC=%s: got %d", gogc, got)
		}
	}
}

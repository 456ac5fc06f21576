//go:build unix

package process

import (
	"context"
	"os"
	"runtime"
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

func TestUseOneCoreYieldsToGOMAXPROCS(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3))
	for variable, want := range map[string]int{"": 1, "3": 3} {
		t.Setenv("GOMAXPROCS", variable)
		UseOneCore()
		if got := runtime.GOMAXPROCS(3); got != want {
			t.Errorf("GOMAXPROCS=%s: got %d", variable, got)
		}
	}
}

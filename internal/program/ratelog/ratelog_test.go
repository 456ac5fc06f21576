package ratelog

import (
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr/funcr"
	"k8s.io/klog/v2"
)

func TestALastingErrorIsLoggedOnceAMinuteUntilShutdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lines := 0
		ctx, stop := context.WithCancel(klog.NewContext(t.Context(), funcr.New(func(_, _ string) { lines++ }, funcr.Options{})))
		defer stop()
		logError := New(ctx, "Cannot")
		for _, phase := range []string{"running", "stopped"} {
			for range 150 {
				logError(io.EOF)
				time.Sleep(time.Second)
			}
			stop()
			if lines != 3 {
				t.Errorf("%s: %d lines", phase, lines)
			}
		}
	})
}

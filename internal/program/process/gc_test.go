package process

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"
)

func TestTheCollectorFollowsTheHeapUnlessGOGCIsSet(t *testing.T) {
	percent := func() uint64 {
		runtime.GC()
		sample := []metrics.Sample{{Name: "/gc/gogc:percent"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	await := func(want uint64) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); percent() != want; time.Sleep(time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("GOGC is %d, want %d", percent(), want)
			}
		}
	}
	large, before := make([]byte, 64<<20), percent()
	t.Setenv("GOGC", "100")
	CollectEarly()
	if got := percent(); got != before {
		t.Errorf("with GOGC set, it went from %d to %d", before, got)
	}
	t.Setenv("GOGC", "")
	CollectEarly()
	await(leastPercent)
	runtime.KeepAlive(large)
	await(defaultPercent)
}

package process

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

const (
	// The collector runs when garbage is leastPercent of what is live, or leastGarbage if that is more, but no later than Go would run it.
	leastPercent, defaultPercent = 20, 100
	leastGarbage                 = 4 << 20
)

var collecting sync.Once

// CollectEarly tunes the garbage collector for a server, unless GOGC does. Nearly all of a large
// server's memory is idle connections, so Go's default would leave as much again unused. A small
// one keeps that default, or it would collect every few requests.
func CollectEarly() {
	if os.Getenv("GOGC") == "" {
		collecting.Do(retune)
	}
}

// retune runs again after each collection.
func retune() {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}}
	metrics.Read(samples)
	debug.SetGCPercent(gcPercent(samples[0].Value.Uint64() + samples[1].Value.Uint64()))
	// An object with no pointer could share its block with others that live on.
	runtime.AddCleanup(new(*byte), func(struct{}) { retune() }, struct{}{})
}

func gcPercent(live uint64) int {
	return int(min(max(100*leastGarbage/max(live, 1), leastPercent), defaultPercent))
}

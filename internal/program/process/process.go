// Package process holds the settings that belong to a whole program, and so to no library.
package process

import (
	"context"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
)

// UntilSignal returns a context that ends at the first SIGINT or SIGTERM. A second one ends the process.
func UntilSignal(ctx context.Context) context.Context {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx
}

// CollectEarly tunes the garbage collector for a server, unless GOGC does.
// Nearly all of its memory is idle connections and it makes little garbage, so
// Go's default would leave as much again unused.
func CollectEarly() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(20)
	}
}

// Package process holds the settings that belong to a whole program, and so to no library.
package process

import (
	"context"
	"os"
	"os/signal"
	"runtime"
	"syscall"
)

// UntilSignal returns a context that ends at the first SIGINT or SIGTERM. A second one ends the process.
func UntilSignal(ctx context.Context) context.Context {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx
}

// UseOneCore runs Go code on one thread at a time, unless GOMAXPROCS says otherwise. It suits a program that
// passes each request through several goroutines and does little with it: waking another thread would cost more than the work.
func UseOneCore() {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(1)
	}
}

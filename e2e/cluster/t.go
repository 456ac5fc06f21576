package cluster

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
)

// T is the part of testing.TB that the harness uses, so that the demo and the benchmarks can share it.
type T interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
	Failed() bool
	Cleanup(func())
	Context() context.Context
}

// Must fails on an error.
func Must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Patience is how long Eventually waits. It is long, because it bounds a failure and not a success.
const Patience = 90 * time.Second

// Eventually waits until check returns nil.
func Eventually(t T, what string, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(Patience); ; Sleep(t, 50*time.Millisecond) {
		if err := check(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("waiting until %s: %v", what, err)
		}
	}
}

// Sleep lets a fault last. It fails if the run is interrupted.
func Sleep(t T, d time.Duration) {
	t.Helper()
	select {
	case <-time.After(d):
	case <-t.Context().Done():
		t.Fatalf("interrupted")
	}
}

// Main runs body as a test would be run, and exits. Ctrl-C ends it cleanly.
func Main(body func(T)) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	passed := Run(ctx, body)
	stop()
	if !passed {
		os.Exit(1)
	}
}

// Run runs body and then its cleanups, and reports whether it passed.
func Run(ctx context.Context, body func(T)) bool {
	p := &program{ctx: ctx}
	p.call(func() { body(p) })
	for _, cleanup := range slices.Backward(p.cleanups) {
		p.call(cleanup)
	}
	return !p.Failed()
}

type program struct {
	ctx      context.Context
	mu       sync.Mutex
	failed   bool
	cleanups []func()
}

// call runs f on a goroutine of its own, which Fatalf may end.
func (*program) call(f func()) {
	var running sync.WaitGroup
	running.Go(f)
	running.Wait()
}

func (*program) Helper()                            {}
func (p *program) Context() context.Context         { return p.ctx }
func (*program) Logf(format string, args ...any)    { fmt.Fprintf(os.Stderr, format+"\n", args...) }
func (p *program) Skipf(format string, args ...any) { p.Fatalf(format, args...) }

func (p *program) Errorf(format string, args ...any) {
	p.Logf("error: "+format, args...)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failed = true
}

func (p *program) Fatalf(format string, args ...any) {
	p.Errorf(format, args...)
	runtime.Goexit()
}

func (p *program) Failed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failed
}

func (p *program) Cleanup(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, f)
}

// OwnedBy returns a T for starting something that outlives t. It is cleaned up
// with the owner, and reports to t for as long as t lasts.
func OwnedBy(owner, t T) T {
	b := &borrowed{owner: owner, T: t}
	t.Cleanup(func() { b.T = owner })
	return b
}

type borrowed struct {
	T
	owner T
}

func (b *borrowed) Cleanup(f func()) { b.owner.Cleanup(f) }

// Lacks skips a test that this machine cannot run, except in CI, where it fails.
func Lacks(t T, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

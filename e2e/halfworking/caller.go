package halfworking

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

const (
	// strandedAfter is how many failures in a row, at the end, make a client stranded.
	strandedAfter = 10
	// maxRun stops a caller by itself if nothing else does.
	maxRun = 10 * time.Minute
)

// Call is one use of the workload.
type Call struct {
	Start, End time.Time
	Err        error
	// Moved means that afterwards the client's balancer preferred another server than its first. Only ClientLB tells.
	Moved bool
}

// Caller is a client that repeats the workload's call. Each waits for the last, so a slow machine does not fall behind.
type Caller struct {
	Contender Contender
	// Home is the server that it was made to prefer.
	Home *cluster.APIServer

	n      int
	config *rest.Config
	core   coreclient.CoreV1Interface
	lb     *clientlb.Balancer
	stop   func()

	mu    sync.Mutex
	calls []Call
}

// Start adds as many callers for each contender, and waits until each has made a few calls.
func (f *Field) Start(clients int, every time.Duration, contenders ...Contender) {
	f.t.Helper()
	f.add(clients, every, contenders)
	f.AwaitCalls(time.Now(), 3)
}

// StartLate adds callers that have no connection yet, and whose reading proxy has none either.
func (f *Field) StartLate(clients int, every time.Duration, contenders ...Contender) {
	f.t.Helper()
	f.forget(Reading)
	f.add(clients, every, contenders)
}

func (f *Field) add(clients int, every time.Duration, contenders []Contender) {
	for _, contender := range contenders {
		for n := range clients {
			c := &Caller{Contender: contender, Home: f.place(n)[0], n: n}
			c.config, c.lb = f.connect(contender, n)
			c.config.UserAgent = fmt.Sprint(f.name, "/", len(f.callers))
			c.core = coreclient.NewForConfigOrDie(c.config)
			ctx, cancel := context.WithTimeout(f.t.Context(), maxRun)
			var running sync.WaitGroup
			running.Go(func() { c.repeat(ctx, every, f.workload.call) })
			c.stop = func() {
				cancel()
				running.Wait()
			}
			f.t.Cleanup(c.stop)
			f.callers = append(f.callers, c)
		}
	}
}

func (c *Caller) repeat(ctx context.Context, every time.Duration, do func(context.Context, *Caller) error) {
	ticker := time.NewTicker(every)
	defer ticker.Stop()
	for ctx.Err() == nil {
		// A call finishes even if the run stops, so that none is left unjudged.
		bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), traffic.Timeout)
		call := Call{Start: time.Now()}
		call.Err = do(bounded, c)
		cancel()
		call.End, call.Moved = time.Now(), c.lb != nil && c.lb.Status().Preferred != "https://"+c.Home.Address
		c.mu.Lock()
		c.calls = append(c.calls, call)
		c.mu.Unlock()
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
}

// Calls returns those that started after a moment, and have ended.
func (c *Caller) Calls(since time.Time) []Call {
	c.mu.Lock()
	defer c.mu.Unlock()
	first, _ := slices.BinarySearchFunc(c.calls, since, func(call Call, at time.Time) int { return call.Start.Compare(at) })
	return slices.Clip(c.calls[first:])
}

// Callers returns those of the contenders.
func (f *Field) Callers(contenders ...Contender) []*Caller {
	return slices.DeleteFunc(slices.Clone(f.callers), func(c *Caller) bool { return !slices.Contains(contenders, c.Contender) })
}

// AwaitCalls waits until every caller has made so many calls since a moment, whatever came of them.
func (f *Field) AwaitCalls(since time.Time, calls int) {
	f.t.Helper()
	for _, c := range f.callers {
		cluster.Eventually(f.t, fmt.Sprintf("a client of %s has made %d calls", c.Contender, calls), func() error {
			made := len(c.Calls(since))
			return cluster.Expect(made >= calls, "it has made %d", made)
		})
	}
}

// Stop ends the callers, and waits for the calls under way.
func (f *Field) Stop() {
	var stopping sync.WaitGroup
	for _, c := range f.callers {
		stopping.Go(c.stop)
	}
	stopping.Wait()
}

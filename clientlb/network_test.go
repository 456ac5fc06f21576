package clientlb_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/testutil/simnet"
)

// The fakes are on a network in memory, so that tests can run on synctest's clock. On a
// real one, a busy machine makes a good server late, and the balancer rightly leaves it.
// Slow and lossy networks are in internal/simulation.
var (
	machine = simnet.New(1).Host("127.0.0.1", nil)
	listen  = machine.Listen
	dial    = machine.Dial
)

// simulate runs a test on a clock that moves only while all of it waits.
func simulate(t *testing.T, test func(*testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		// The clock stops with the last cleanup. Bytes may still be on their way, and a handler may be asleep.
		t.Cleanup(func() { time.Sleep(time.Minute) })
		test(t)
	})
}

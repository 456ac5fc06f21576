package health

import (
	"context"
	"time"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// Check is one question to put to every server. A server that fails a basic check cannot serve at
// all. One that fails a functional check half works, which is a Problem.
type Check struct {
	// Name is how reasons speak of the check. No two checks have the same.
	Name string
	// Timed marks the basic check whose time is the server's latency.
	Timed bool
	// Run asks the server at an address. It must return when ctx ends.
	Run func(ctx context.Context, address string) Result

	// The rest is for functional checks.

	Kind apilbv1.ProblemKind
	// Late is the failure of a run that takes longer than Timeout, which defaults to two seconds.
	// If Late is empty, such a run is inconclusive.
	Late    string
	Timeout time.Duration
	// Every is the time between runs while nothing is in doubt. It defaults to FunctionalInterval.
	Every time.Duration
	// Lag is how much later one server may show a fault than another, though it befell both at once.
	Lag time.Duration
}

// Result is one answer to a check.
type Result struct {
	// Failure is empty if the check passed. It should not vary from one failure
	// to the next, since each change is sent to every client.
	Failure string
	// Certain failures count at once. Others must last.
	Certain bool
	// Untrusted means that the failure is of the server's certificate.
	Untrusted bool
	// Untimed means that the time taken says nothing of the server's latency, and that the answer may be an old one.
	Untimed bool
	// Leader, if not nil, says whether the server leads its cluster.
	Leader *bool

	// The rest is for functional checks.

	// Inconclusive is neither a pass nor a failure, as when the request was shed.
	Inconclusive bool
	// Advisory failures are reported, and never take a server out.
	Advisory bool
	// Certificate, if not zero, is that which the server showed.
	Certificate Validity
}

// Validity is the time for which a certificate is good.
type Validity struct{ NotBefore, NotAfter time.Time }

// Problem is a functional check that a server keeps failing.
type Problem struct {
	Kind apilbv1.ProblemKind
	// Detail is the first failure of the present run of them.
	Detail string
	// Shared means that no server passes the check.
	Shared bool
}

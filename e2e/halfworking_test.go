package e2e

import (
	"slices"
	"strings"
	"testing"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/halfworking"
	"github.com/apilb/apilb/e2e/webhook"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

var (
	// seeing contenders read the answers, and blind ones have only xds-server's word.
	seeing         = []halfworking.Contender{halfworking.Reading, halfworking.ClientLB}
	blind          = []halfworking.Contender{halfworking.Envoy, halfworking.PassedThrough}
	plainAndSeeing = append([]halfworking.Contender{halfworking.Plain}, seeing...)
	sideBySide     = slices.Concat([]halfworking.Contender{halfworking.Plain}, blind, seeing)
)

// halfFault is a case, and what is expected in it.
type halfFault struct {
	halfworking.Case
	// answer is in the error that plain client-go gets.
	answer string
	// cause is what an xds-server with no check of the operator's must say.
	cause cause
	// Each client makes at least so many calls in the fault, one in each period.
	calls int
	every time.Duration
}

func TestServersThatHalfWork(t *testing.T) {
	// It has a cluster of its own, and runs beside the test that waits for a quiet watch.
	t.Parallel()
	c := cluster.StartWithDependencies(t, 3)
	const reported, brisk = apilbv1.ProblemKind_PROBLEM_KIND_REPORTED, 60 * time.Millisecond
	for _, fault := range []halfFault{
		{halfworking.Webhook, "failed calling webhook", cause{reported, "create configmaps"}, 100, brisk},
		{halfworking.Logs, "/containerLogs/", cause{reported, "get pods/log"}, 100, brisk},
		// Each exec costs several TLS handshakes.
		{halfworking.Exec, "while dialing", cause{reported, "pods/exec"}, 20, 300 * time.Millisecond},
		{halfworking.AggregatedAPI, "unable to handle the request", cause{apilbv1.ProblemKind_PROBLEM_KIND_AGGREGATED_API, ".example.com"}, 100, brisk},
		{halfworking.Key, "no matching key was found", cause{reported, "get secrets"}, 100, brisk},
		{halfworking.Certificate, "certificate has expired", cause{apilbv1.ProblemKind_PROBLEM_KIND_HANDSHAKE, "expired"}, 100, brisk},
		{halfworking.Credentials, "Unauthorized", cause{apilbv1.ProblemKind_PROBLEM_KIND_CREDENTIALS, "credentials"}, 100, brisk},
	} {
		t.Run(fault.Name, func(t *testing.T) {
			t.Run("one", func(t *testing.T) { clientsLeaveOneServer(t, c, fault) })
			undisturbed(t, "all", func(t trial) { nothingMovesIfAllFail(t, c, fault) })
		})
	}
	t.Run("cost", func(t *testing.T) { aWebhookThatIsDownCostsLittle(t, c) })
	t.Run("denial", func(t *testing.T) { aDenialIsFinal(t, c) })
	t.Run("kms", func(t *testing.T) {
		t.Run("one", func(t *testing.T) { oneFailingKMSIsNamed(t, c) })
		undisturbed(t, "all", func(t trial) { nothingMovesIfKMSFailsForAll(t, c) })
	})
}

// patientField has an Envoy that only xds-server's word can move, as patientEnvoy does.
func patientField(t cluster.T, c *cluster.Cluster, place halfworking.Placement, w halfworking.Workload) *halfworking.Field {
	t.Helper()
	f := halfworking.NewField(t, c, place, w)
	f.EnvoyFlags = []string{"--probe-timeout", "1m"}
	return f
}

// settle waits until each caller's calls go to its home and succeed, so that the fault meets it.
func settle(t cluster.T, f *halfworking.Field) {
	t.Helper()
	cluster.Eventually(t, "each client works on the server that it prefers", func() error {
		since := time.Now()
		f.AwaitCalls(since, 2)
		requests := f.Requests(since)
		for _, caller := range f.Callers(sideBySide...) {
			away := requests.Count(caller, func(r halfworking.Request) bool { return r.Server != caller.Home })
			if err := caller.Calls(since)[0].Err; err != nil || away > 0 || len(requests[caller]) == 0 {
				return cluster.Expect(false, "one of %s sent %d of %d requests elsewhere, and got %v", caller.Contender, away, len(requests[caller]), err)
			}
		}
		return nil
	})
}

// requireBite stops a test whose fault did not strand plain client-go, since it would prove nothing.
func requireBite(t cluster.T, f *halfworking.Field, since time.Time, clients int, answer string) {
	t.Helper()
	plain := f.Outcome(halfworking.Plain, since)
	if plain.Stranded != clients {
		t.Fatalf("the fault should strand %d plain clients: %v", clients, plain)
	}
	for _, caller := range f.Callers(halfworking.Plain) {
		if calls := caller.Calls(since); calls[len(calls)-1].Err != nil {
			contains(t, calls[len(calls)-1].Err.Error(), answer)
		}
	}
}

func clientsLeaveOneServer(t *testing.T, c *cluster.Cluster, fault halfFault) {
	const clients = 2
	victim := c.Servers[0]
	f := patientField(t, c, halfworking.On(victim), fault.Prepare(t, c))
	operator := newOperator(t, f.XDS)
	f.Start(clients, fault.every, sideBySide...)
	settle(t, f)

	heal, since := fault.Fault.Inject(t, victim), time.Now()
	defer heal()
	if fault.NewConnectionsOnly {
		f.StartLate(clients, fault.every, sideBySide...)
	}
	f.AwaitCalls(since, fault.calls)
	requireBite(t, f, since, clients, fault.answer)
	if !fault.NewConnectionsOnly {
		cluster.Must(t, victim.Ready(t.Context()))
	}
	for _, contender := range slices.Concat(blind, seeing) {
		reacts(t, string(contender)+" leaves", func() error {
			outcome := f.Outcome(contender, since)
			return cluster.Expect(outcome.Failing == 0, "%v", outcome)
		})
	}
	operator.isTold(t, victim, fault.cause)
	if f.Checked != f.XDS {
		statusNames(t, f.Checked, victim, cause{kind: apilbv1.ProblemKind_PROBLEM_KIND_CHECK})
	}

	f.Stop()
	for _, contender := range sideBySide {
		outcome := f.Outcome(contender, since)
		t.Logf("%s: %v", contender, outcome)
		if slices.Contains(seeing, contender) && !fault.Revokes && (outcome.Stranded > 0 || outcome.Failed*100 > outcome.Calls) {
			t.Errorf("%s may strand no client, and fail at most 1 call in 100", contender)
		}
	}
	if twice := f.Twice(); twice != 0 {
		t.Errorf("calls took effect %d more times than they should", twice)
	}
}

func nothingMovesIfAllFail(t trial, c *cluster.Cluster, fault halfFault) {
	// This is longer than xds-server may take to find the fault on one server.
	const lasts = 7 * time.Second
	clients, every := len(c.Servers), 2*fault.every
	f := patientField(t, c, halfworking.Spread(c), fault.Prepare(t, c))
	f.Start(clients, every, sideBySide...)
	settle(t, f)
	still := watchForMoves(t, c, f)

	heal, since := fault.Fault.InjectAll(t, c.Servers...), time.Now()
	defer heal()
	if fault.NewConnectionsOnly {
		f.StartLate(clients, every, halfworking.Plain)
	}
	cluster.Sleep(t, lasts)
	f.AwaitCalls(since, 10)
	f.Stop()
	requireBite(t, f, since, clients, fault.answer)
	still.check(t)
	if fault.NewConnectionsOnly {
		noneFailed(t, f, since, slices.Concat(blind, seeing)...)
	}
}

func noneFailed(t cluster.T, f *halfworking.Field, since time.Time, contenders ...halfworking.Contender) {
	t.Helper()
	for _, contender := range contenders {
		if outcome := f.Outcome(contender, since); outcome.Failed > 0 {
			t.Errorf("%s: %v", contender, outcome)
		}
	}
}

func aWebhookThatIsDownCostsLittle(t *testing.T, c *cluster.Cluster) {
	f := halfworking.NewField(t, c, halfworking.Spread(c), halfworking.Webhook.Prepare(t, c))
	f.Start(2, 20*time.Millisecond, plainAndSeeing...)
	heal, since := cluster.LoseWebhooks.InjectAll(t, c.Servers...), time.Now()
	defer heal()
	f.AwaitCalls(since, 300)
	f.Stop()
	requireBite(t, f, since, 2, "failed calling webhook")
	for _, contender := range plainAndSeeing {
		cost := f.RequestsPerCall(contender, since)
		t.Logf("%s: %.3f requests a call", contender, cost)
		// The lower bound shows that the audit logs have them all.
		if cost < 0.99 || cost > 1.1 {
			t.Errorf("%s should send from 1 to 1.1 requests a call", contender)
		}
	}
}

// The lax server cannot ask a fail-open webhook, so it admits what the others deny. It is every client's second choice.
func aDenialIsFinal(t *testing.T, c *cluster.Cluster) {
	const writeHedgeDelay = 250 * time.Millisecond
	lax, w := c.Servers[0], halfworking.Creates(t, c, webhook.Denying(t, c, registrationv1.Ignore))
	defer cluster.LoseWebhooks.Inject(t, lax)()
	onLax := halfworking.NewField(t, c, halfworking.On(lax), w)
	onLax.Start(1, time.Second/10, halfworking.Plain)
	onLax.Stop()
	if outcome := onLax.Outcome(halfworking.Plain, time.Time{}); outcome.Failed > 0 {
		t.Fatalf("the lax server should admit every create: %v", outcome)
	}

	f := halfworking.NewField(t, c, func(n int) []*cluster.APIServer { return []*cluster.APIServer{c.Servers[1+n%2], lax} }, w)
	f.Start(2, 40*time.Millisecond, seeing...)
	f.AwaitCalls(time.Time{}, 100)
	f.Stop()
	requests := f.Requests(time.Time{})
	for _, caller := range f.Callers(seeing...) {
		calls, late := caller.Calls(time.Time{}), 0
		for _, call := range calls {
			// On a busy machine, a write whose server has not asked for its body is hedged, before any denial.
			if call.End.Sub(call.Start) > writeHedgeDelay {
				late++
			} else if call.Err == nil || !strings.Contains(call.Err.Error(), "denied the request") || call.Moved {
				t.Fatalf("a client of %s should be denied, and stay: %+v", caller.Contender, call)
			}
		}
		atLax := requests.Count(caller, func(r halfworking.Request) bool { return r.Server == lax })
		if atLax > late || !stayed(requests, caller, len(calls)) || late*2 > len(calls) {
			t.Errorf("a client of %s sent %d requests to the lax server in %d calls, of which %d were late", caller.Contender, atLax, len(calls), late)
		}
	}
}

// awaitUnready waits for a failure of KMS to show, which takes each server up to 20 s.
func awaitUnready(t cluster.T, servers ...*cluster.APIServer) {
	t.Helper()
	for _, s := range servers {
		s.Await(t, "fails its check of KMS", func() error {
			err := s.Ready(t.Context())
			return cluster.Expect(err != nil && strings.Contains(err.Error(), "[-]kms-provider"), "got %v", err)
		})
	}
}

func oneFailingKMSIsNamed(t *testing.T, c *cluster.Cluster) {
	victim := c.Servers[0]
	f := halfworking.NewField(t, c, halfworking.On(victim), halfworking.KMS.Prepare(t, c))
	operator := newOperator(t, f.XDS)
	f.Start(1, time.Second/5, seeing...)
	settle(t, f)
	heal, since := cluster.FailKMSStatus.Inject(t, victim), time.Now()
	defer heal()
	awaitUnready(t, victim)
	operator.isTold(t, victim, cause{apilbv1.ProblemKind_PROBLEM_KIND_CHECK, "KMS"})
	f.Stop()
	noneFailed(t, f, since, seeing...)
}

// Each server remembers a pass from another moment, so for a while the fault looks like that of one, and then of two.
func nothingMovesIfKMSFailsForAll(t trial, c *cluster.Cluster) {
	f := patientField(t, c, halfworking.Spread(c), halfworking.KMS.Prepare(t, c))
	f.Start(len(c.Servers), time.Second/5, sideBySide...)
	settle(t, f)
	still := watchForMoves(t, c, f)
	heal, since := cluster.FailKMSStatus.InjectAll(t, c.Servers...), time.Now()
	defer heal()
	awaitUnready(t, c.Servers...)
	cluster.Sleep(t, 5*time.Second)
	f.Stop()
	still.check(t)
	noneFailed(t, f, since, sideBySide...)
}

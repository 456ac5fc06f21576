package detector

import "time"

// State is how far a client keeps away from a server.
type State uint8

const (
	// Up servers have nothing against them.
	Up State = iota
	// Avoided servers work, but are slow, or have only just returned.
	Avoided
	// Suspect servers are silent while another answers.
	Suspect
	// Down servers cannot serve.
	Down
)

// Fault is the cause of a state, or the result of a ping. Later ones are graver.
type Fault uint8

const (
	// None means nothing.
	None Fault = iota
	// Inconclusive is a ping that was turned away, as for an expired token. It shows life, and never readiness.
	Inconclusive
	// Slow servers keep losing to hedges.
	Slow
	// Late servers have left a ping unanswered.
	Late
	// Unready servers say so themselves.
	Unready
	// Unreachable servers refuse connections. Old ones may still work.
	Unreachable
	// Untrusted servers show a certificate that is not an apiserver's.
	Untrusted
	// NoStorage servers have lost etcd.
	NoStorage
	// Silent servers gave no answer: the time ran out, or the connection broke.
	Silent
)

// String returns the word used in logs and metrics.
func (f Fault) String() string {
	return [...]string{"none", "inconclusive", "slow", "suspect", "unready", "unreachable", "untrusted", "no_storage", "silent"}[f]
}

// Answered reports whether a ping with this result heard from the server.
func (f Fault) Answered() bool { return !f.Failed() || f == Unready || f == NoStorage }

// Failed reports whether a ping with this result is anything against the server.
func (f Fault) Failed() bool { return f > Inconclusive }

// Verdict is what the detector holds against a server.
type Verdict struct {
	State  State
	Fault  Fault
	Detail string
}

// Is reports whether the verdict is that state, for that cause.
func (v Verdict) Is(state State, fault Fault) bool { return v.State == state && v.Fault == fault }

// Question is what a ping asks.
type Question uint8

const (
	// Live asks whether the server answers at all. The answer must not wait for etcd.
	Live Question = iota
	// Ready asks whether it can serve, with its storage.
	Ready
	// Redial asks Live on a new connection, and closes the old one if only the new one works.
	Redial
)

// Ping is a question to put to a server.
type Ping struct {
	Server   *Server
	Question Question
	// Routine means that nothing is in doubt, so a ping that is costly may be skipped.
	Routine bool
}

// Kind is what happened.
type Kind uint8

const (
	// Pinged is the result of a ping.
	Pinged Kind = iota
	// Skipped stands for a ping that was not sent.
	Skipped
	// Checked is the result of a ping that a request sent for its own sake.
	Checked
	// Failed means that a request failed. Its Fault is None for an error that any
	// server might answer, and Silent for a timeout or a broken stream. Those two only prompt a ping.
	Failed
	// HedgeLost means that another server answered a read far sooner.
	HedgeLost
)

// Event is something that happened to one server.
type Event struct {
	Server *Server
	Kind   Kind
	// Question is that of a ping.
	Question Question
	Fault    Fault
	Detail   string
	// Stored says that a hedged read needed the server's storage.
	Stored bool
}

// Traffic is what the request path has noted of a server.
type Traffic struct {
	// OpenSince is when the oldest open work began, and Overdue when the first of it is late.
	OpenSince, Overdue Time
	// Heard is when the server last sent anything, and Messages how often it has.
	Heard    Time
	Messages int64
	// Served is when it last gave a good answer in the usual time, and Stored the same for one from its storage.
	Served, Stored Time
}

// Server is the detector's record of one server. The zero value is Up. The
// caller sets the exported fields before each step.
type Server struct {
	Traffic Traffic
	// Listed servers may take the work of another. Of those, the control plane finds no fault
	// with the Sound ones. Spare ones are not drained either, and are kept connected.
	Listed, Sound, Spare bool

	verdict Verdict
	// until is when an Avoided server is Up again.
	until Time
	// excused means that it need not sit out that time for now.
	excused bool
	flaps   Flaps
	rtt     Median

	probes [Redial + 1]probe
	// heard is Traffic.Heard, with the answers to pings.
	heard Time
	// missed means that a request has gone unanswered since.
	missed bool
	// messages is Traffic.Messages as of the last step. It takes owed more
	// to pay for the Live pings so far, and unchecked came since the last Ready one.
	messages, owed, unchecked int64
	// spoke is Traffic.Heard as of the last step.
	spoke Time
	// gaps are those between messages, as far as the steps can tell.
	gaps Median
	// warm is when the next routine Live ping is due, and timed whether there has been one.
	timed bool
	warm  Time
	lost  run
}

// Verdict returns the result of the last step.
func (s *Server) Verdict() Verdict {
	if s.excused {
		return Verdict{}
	}
	return s.verdict
}

// RTT returns the usual time of a Live ping, or zero before the first.
func (s *Server) RTT() time.Duration { return s.rtt.Value() }

// timeout is how long a ping may take: its round trip, and one retransmission.
// Until a server has been heard, it may be two handshakes away, at any distance.
func (s *Server) timeout() time.Duration {
	if s.heard == 0 {
		return Stalled
	}
	return min(Quiet+2*s.RTT(), Stalled)
}

// probe is the state of one question to one server.
type probe struct {
	// sent is when the last ping was, and open whether it still runs.
	sent          Time
	open, routine bool
	// gap is the least time until the next.
	gap time.Duration
	// from and to are when the present run of passes began, and when its last ping was sent.
	from, to Time
	// doubt is the zero value if the last ping passed.
	doubt
}

type doubt struct {
	// since is when the first ping was sent that has not passed, and waited how long this process has run since.
	since  Time
	waited time.Duration
	// failing is when the wait became too long, or the answer was no.
	failing Time
	// fault and detail are the last answer, and answered when it came.
	fault    Fault
	detail   string
	answered Time
}

// run counts bad answers in a row.
type run struct {
	count       int
	first, last Time
}

// add counts one more, or starts again if there was a good answer since the last.
func (r *run) add(now, good Time) (enough bool) {
	if r.count == 0 || good > r.last {
		*r = run{first: now}
	}
	r.count, r.last = r.count+1, now
	return r.count >= strikes
}

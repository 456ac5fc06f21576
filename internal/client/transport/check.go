package transport

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/detector"
)

const (
	// catchUpTime is how far a server's caches can be behind before it is found to be slow.
	catchUpTime = 2 * time.Second
	// servedFor outlasts a reflector's longest watch, so it covers every resource that is in use.
	servedFor = 15 * time.Minute
)

// answer sends the call, and sees to it that a refusal takes back nothing that the caller was told before.
// A request that was refused had no effect, so a write may be sent again too.
func (c *call) answer() outcome {
	opinions, subject := c.balancer.opinions, c.subject()
	opinions.budget.Earn()
	c.prefer = opinions.preferred(subject)
	out, contested := c.dispatch(), hurdles
	var patience time.Time
	for out.source == ownCaches && !c.upgrader && c.body.replayable() && !c.givenUp() {
		h := stoppedAt(out)
		better, absent := c.overrule(subject, out)
		if better.attempt != nil {
			if h == authentication && better.decided() && !opinions.accepted(subject, out.attempt.server) {
				out.attempt.rejected()
			}
			out, contested = better, h
			continue
		}
		patience = cmp.Or(patience, time.Now().Add(catchUpTime))
		if time.Now().After(patience) || !slices.ContainsFunc(absent, func(s *pool.Server) bool { return time.Since(opinions.answeredAt(s)) < catchUpTime }) {
			if last := opinions.last(subject, h); h == routing && !last.refused && slices.Contains(absent, last.server) && time.Since(last.at) < servedFor {
				// A controller would clean up after NotFound.
				return c.ownAnswer(http.StatusServiceUnavailable, metav1.StatusReasonServiceUnavailable,
					fmt.Sprintf("apiserver %s served this resource and does not answer now, and the others do not serve it; try again later", last.server.Target().HostPort))
			}
			break
		}
		// A server that knew more has just been lost. Give the others time to learn it.
		sleep(c.req.Context(), detector.Quiet)
		out = c.dispatch()
	}
	// A pod's refusal cannot be told from the apiserver's.
	if out.decided() && (!c.proxied() || out.succeeded()) {
		opinions.record(c, subject, out, contested)
	}
	return out
}

// overrule puts a refused request to the servers that may know better, until it gets further on one.
// If it does not, the outcome is the zero value, and absent lists those that did not answer.
func (c *call) overrule(subject subject, refusal outcome) (better outcome, absent []*pool.Server) {
	opinions, h := c.balancer.opinions, stoppedAt(refusal)
	last, asked := opinions.last(subject, h), []*pool.Server{refusal.attempt.server}
	witnesses, paid := opinions.witnesses(subject, h, refusal.attempt.server, c.balancer.pool.Servers())
	for _, s := range witnesses {
		if slices.Contains(asked, s) || s.Forgotten() || !c.route.Reaches(s.Target()) {
			continue
		}
		if paid && !opinions.budget.Spend() || len(asked) == 1 && c.class == classOnce && h == routing && !c.unrouted(asked[0]) {
			break
		}
		asked = append(asked, s)
		again := *c
		again.only = s
		out := again.dispatch()
		if out.attempt != nil {
			c.balancer.Counters.Retries.Add(1)
		}
		switch {
		case !out.decided() && (out.mayHaveApplied || c.givenUp() || out.resp != nil && s == last.server):
			// The 429 or 5xx of the server that allowed it is what the caller would have had without a move.
			return out, nil
		case out.resp == nil:
			absent = append(absent, s)
		case !out.decided():
		case stoppedAt(out) > h:
			if paid {
				opinions.budget.Refund(1)
			}
			return out, nil
		case stoppedAt(out) == h && c.balancer.opinions.withdrawn(last, s):
			// Any server that still allows it is behind.
			return outcome{}, nil
		}
	}
	return outcome{}, absent
}

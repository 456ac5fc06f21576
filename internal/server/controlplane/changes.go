package controlplane

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/health"
	"github.com/apilb/apilb/internal/server/history"
	"github.com/apilb/apilb/internal/server/roster"
	"github.com/apilb/apilb/internal/server/xdsserver"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/balancer"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// The kinds of change.
const (
	started   = apilbv1.ChangeKind_CHANGE_KIND_STARTED
	joined    = apilbv1.ChangeKind_CHANGE_KIND_JOINED
	lost      = apilbv1.ChangeKind_CHANGE_KIND_LOST
	stopped   = apilbv1.ChangeKind_CHANGE_KIND_STOPPED
	removed   = apilbv1.ChangeKind_CHANGE_KIND_REMOVED
	drained   = apilbv1.ChangeKind_CHANGE_KIND_DRAINED
	undrained = apilbv1.ChangeKind_CHANGE_KIND_UNDRAINED
	ruled     = apilbv1.ChangeKind_CHANGE_KIND_POLICY
	failover  = apilbv1.ChangeKind_CHANGE_KIND_FAILOVER
	problem   = apilbv1.ChangeKind_CHANGE_KIND_PROBLEM
	differs   = apilbv1.ChangeKind_CHANGE_KIND_DIFFERS
	resolved  = apilbv1.ChangeKind_CHANGE_KIND_RESOLVED
	serving   = apilbv1.ChangeKind_CHANGE_KIND_SERVING
)

var healthKinds = map[balancer.Health]apilbv1.ChangeKind{
	balancer.Healthy:   apilbv1.ChangeKind_CHANGE_KIND_HEALTHY,
	balancer.Degraded:  apilbv1.ChangeKind_CHANGE_KIND_DEGRADED,
	balancer.Unhealthy: apilbv1.ChangeKind_CHANGE_KIND_UNHEALTHY,
}

// failoverCauses puts the words that clients report into sentences. It also bounds a metric's label.
var failoverCauses = map[string]string{
	"rejecting":   "it rejected their credentials",
	"shedding":    "it shed their requests",
	"failing":     "it failed what another server served",
	"webhook":     "it could not call an admission webhook",
	"stale":       "its watch missed events that another server had",
	"slow":        "it was slow",
	"suspect":     "it did not answer",
	"silent":      "it did not answer",
	"unready":     "it was not ready",
	"unreachable": "it could not be reached",
	"untrusted":   "its certificate was not trusted",
	"no_storage":  "it had lost etcd",
	"withdrawn":   "it was no longer a member",
	"draining":    "it was drained",
	"degraded":    "xds-server found it degraded",
	"unhealthy":   "xds-server found it unhealthy",
	otherCause:    "for a cause that this release does not know",
}

const otherCause = "other"

func newChange(at time.Time, kind apilbv1.ChangeKind, cluster, server, cause string) *apilbv1.Change {
	return &apilbv1.Change{Time: timestamppb.New(at), Kind: kind, Cluster: cluster, Server: server, Cause: xdsproto.Text(cause)}
}

// record keeps a server's change in the history and as an Event.
func (c *ControlPlane) record(change *apilbv1.Change) {
	c.history.Add(change)
	c.events.Add(change)
}

// noteChanges tells of how the servers differ from those of the last step.
func (p *pipeline) noteChanges(now time.Time, before, after []server) {
	note := func(kind apilbv1.ChangeKind, s server, cause string) {
		p.plane.record(newChange(now, kind, p.name, s.Name, cause))
	}
	for i, s := range after {
		was, known := find(before, s.Name)
		if !known && before != nil {
			note(joined, s, p.absence(now, s.Name))
		}
		if known && s.draining != was.draining {
			p.log.Info("Drain changed", "server", s.Name, "draining", s.draining)
			note(map[bool]apilbv1.ChangeKind{true: drained, false: undrained}[s.draining], s, strings.TrimSuffix("by "+cmp.Or(s.drainOwner, "the policy")+": "+s.drainReason, ": "))
		}
		if known && s.operator != was.operator {
			p.log.Info("Weight changed", "server", s.Name, "weight", s.operator, "was", was.operator)
			p.plane.history.Add(newChange(now, ruled, p.name, s.Name, fmt.Sprintf("weight %d, was %d", s.operator, was.operator)))
		}
		after[i].told = p.noteHealth(now, was.told, s)
	}
	for _, s := range before {
		if _, stays := find(after, s.Name); !stays && p.roster == nil {
			note(removed, s, "no longer listed")
		}
	}
}

// absence says how long a server that joins was away, or returns "" for a new one.
func (p *pipeline) absence(now time.Time, name string) string {
	if p.roster != nil {
		if e := p.roster.Roster()[name]; e.Stage != roster.Member {
			return "back after " + span(now.Sub(cmp.Or(e.Failed, e.Left)))
		}
	}
	return ""
}

// noteServing tells when fewer are serving, and when an outage of all has ended.
func (p *pipeline) noteServing(now time.Time, servers []server) {
	count, was := 0, p.serving
	var failed time.Time
	for _, s := range servers {
		if !s.told.since.IsZero() && s.told.left.IsZero() && !s.draining {
			count++
		}
		if !s.told.since.Before(now) && s.told.left.After(failed) {
			failed = s.told.left
		}
	}
	p.serving = count
	ended := count > 0 && !p.outage.IsZero()
	if count >= was && !ended {
		return
	}
	expected := len(servers)
	if p.roster != nil {
		expected += len(slices.DeleteFunc(p.roster.Lost(), func(e roster.Entry) bool {
			_, member := find(servers, e.Name)
			return member
		}))
	}
	cause := fmt.Sprintf("%d of %d serving", count, expected)
	if ended {
		cause, p.outage = cause+", after "+span(now.Sub(p.outage))+" with none", time.Time{}
	} else if count == 0 {
		p.outage = cmp.Or(failed, now)
	}
	p.log.Info("The number of serving apiservers changed", "serving", count, "expected", expected)
	// The verdicts of this step are a little later than now, and should be read first.
	p.plane.history.Add(newChange(time.Now(), serving, p.name, "", cause))
}

// told is what the history has of a server's present health.
type told struct {
	since  time.Time
	causes []string
	// left is when it stopped being healthy, or zero while it is.
	left time.Time
}

// fleeting is how long a server that hangs may seem merely slow, since its checks take turns.
const fleeting = 2 * health.Interval

// noteHealth tells of a new health, and of each cause once while it lasts.
func (p *pipeline) noteHealth(now time.Time, was told, s server) told {
	v := s.verdict
	same := v.Since.Equal(was.since)
	if v.Since.IsZero() || same && (v.Recovering || slices.Contains(was.causes, v.Reason)) || v.Health == balancer.Degraded && now.Sub(v.Since) < fleeting {
		return was
	}
	change := newChange(now, healthKinds[v.Health], p.name, s.Name, v.Reason)
	if v.Health == balancer.Degraded && v.Slow {
		change.Cause += fmt.Sprintf(", which takes %v", v.Latency.Round(time.Millisecond))
	}
	var left time.Time
	if v.Health != balancer.Healthy {
		// A stall that all share is judged only after several seconds.
		left = cmp.Or(was.left, slices.MinFunc([]time.Time{s.since, cmp.Or(v.Failing, s.since)}, time.Time.Compare))
	} else if !was.left.IsZero() {
		change.Cause = "back after " + span(v.Since.Sub(was.left))
	}
	values := []any{"server", s.Name, "health", v.Health.String(), "reason", change.GetCause(), "draining", s.draining}
	if history.Bad(change.GetKind()) && !s.draining {
		p.log.Error(nil, "Health changed", values...)
	} else {
		p.log.Info("Health changed", values...)
	}
	switch {
	case same:
		// Replicas need not see the same causes, so only the first is an Event.
		p.plane.history.Add(change)
		return told{v.Since, append(slices.Clip(was.causes), v.Reason), left}
	case !was.since.IsZero() || v.Health != balancer.Healthy:
		change.Time = timestamppb.New(v.Since)
		p.plane.record(change)
	}
	return told{v.Since, []string{v.Reason}, left}
}

func find(servers []server, name string) (server, bool) {
	if i := slices.IndexFunc(servers, func(s server) bool { return s.Name == name }); i >= 0 {
		return servers[i], true
	}
	return server{}, false
}

// noteDeparture tells of an apiserver that has become lost, or is no longer expected.
func (c *ControlPlane) noteDeparture(e roster.Entry) {
	rules, _ := c.currentPolicy()
	switch _, onPurpose := rules.For(e.Name, e.Node); {
	case e.Stage == roster.Removed:
		c.config.Log.Info("An apiserver is no longer expected", "server", e.Name, "reason", e.Cause)
		c.record(newChange(time.Now(), removed, snapshot.APIServers, e.Name, e.Cause))
	case onPurpose && e.Orderly: // A drain that came after a crash does not excuse it.
		c.config.Log.Info("A drained apiserver is down", "server", e.Name, "reason", e.Cause)
		c.record(newChange(e.Left, stopped, snapshot.APIServers, e.Name, "down on purpose, while drained"))
	default:
		c.config.Log.Error(nil, "An apiserver is lost; start it, or run apilb forget", "server", e.Name, "reason", e.Cause)
		c.record(newChange(e.Left, lost, snapshot.APIServers, e.Name, "no longer a member; last seen: "+e.Cause))
	}
}

// notePolicyLocked tells of what is about no one server. The first policy is no change, unless it is bad.
func (c *ControlPlane) notePolicyLocked(next policy.Policy, err error) {
	note := func(cause string) { c.history.Add(newChange(time.Now(), ruled, "", "", cause)) }
	switch {
	case err != nil && c.policyErr == nil:
		note("the last good one stays in force: " + err.Error())
	case err == nil && c.policyErr != nil:
		note("in force again")
	}
	affinity := func(p policy.Policy) balancer.Affinity {
		return cmp.Or(p.Affinity, c.config.Affinity, balancer.AffinityClient)
	}
	if err == nil && c.policyKnown && affinity(next) != affinity(c.policy) {
		note(fmt.Sprintf("default affinity %s, was %s", affinity(next), affinity(c.policy)))
	}
}

// noteFailover takes a client's word, if it is about a server that this replica knows.
func (c *ControlPlane) noteFailover(f xdsserver.Failover) {
	from := c.nameOf(f.Cluster, f.From)
	if from == "" {
		return
	}
	if failoverCauses[f.Cause] == "" {
		f.Cause = otherCause
	}
	c.failovers.WithLabelValues(f.Cause).Inc()
	change := newChange(f.Time, failover, f.Cluster, from, failoverCauses[f.Cause])
	if reportedCauses[f.Cause] != "" && f.Cluster == snapshot.APIServers {
		change.Cause += ": " + quoteRequest(f.Request)
		c.reports.add(time.Now(), c.apiservers.view(), from, f.Cause, f.Request, f.Time)
	}
	change.Moves, change.MoveCount = []*apilbv1.Move{{Client: f.Client, To: c.destination(f)}}, 1
	c.history.Add(change)
}

// destination returns the name of the member that a client went to, or "" if that did not work either.
func (c *ControlPlane) destination(f xdsserver.Failover) string {
	p := c.apiservers
	if f.Cluster != snapshot.APIServers {
		p = c.etcd
	}
	s, member := find(p.view(), c.nameOf(f.Cluster, f.To))
	// A failure shows only with the next probe.
	if !member || s.failedFrom.Before(f.Time.Add(health.Interval)) && s.failedTo.After(f.Time.Add(-health.Interval)) {
		return ""
	}
	return s.Name
}

package controlplane

import (
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/apilb/apilb/internal/program/version"
	"github.com/apilb/apilb/internal/server/history"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// maxBlind is the longest that a replica may have been down, and still take a server's same health for unchanged.
const maxBlind = 10 * time.Minute

func (c *ControlPlane) name() string {
	return strings.TrimSpace("xds-server " + version.String() + " " + c.config.Advertise)
}

// noteStart loads the history, and tells of the time of which it has nothing.
func (c *ControlPlane) noteStart(ctx context.Context, now time.Time) {
	past, cause := c.historyFile.Load(ctx, &c.history), c.name()
	if !past.Ran.IsZero() {
		if !past.Stopped {
			c.history.Add(newChange(past.Ran, stopped, "", "", strings.TrimSpace("xds-server "+c.config.Advertise)+" was killed or crashed, at about this time"))
		}
		cause += "; it saw nothing for " + span(now.Sub(past.Ran))
	}
	if now.Sub(past.Ran) <= maxBlind {
		c.past = past
	}
	c.history.Add(newChange(now, started, "", "", cause))
}

// keepHistory saves the history until ctx ends, and then once more, with this replica's stop.
func (c *ControlPlane) keepHistory(ctx context.Context) {
	saving, finish := context.WithCancel(context.WithoutCancel(ctx))
	context.AfterFunc(ctx, func() {
		c.history.Add(newChange(time.Now(), stopped, "", "", c.name()))
		finish()
	})
	c.historyFile.Keep(saving, &c.history)
}

// firstSince returns since when a server has had the health of its first verdict.
func (p *pipeline) firstSince(s server) time.Time {
	i := slices.IndexFunc(p.plane.past.Servers, func(saved *apilbv1.SavedHealth) bool {
		return saved.GetCluster() == p.name && saved.GetServer() == s.Name && saved.GetHealth() == healthKinds[s.verdict.Health]
	})
	if i < 0 || s.verdict.Since.IsZero() {
		return s.verdict.Since
	}
	return p.plane.past.Servers[i].GetSince().AsTime()
}

// notBeforeStart mends a time from before this replica's restart, if the apiserver has restarted too.
func notBeforeStart(s *apilbv1.ServerStatus, past history.Past) {
	if started := s.GetStarted().AsTime(); s.GetSince() != nil && s.GetSince().AsTime().Before(past.Ran) && started.After(past.Ran) {
		s.Since = s.GetStarted()
	}
}

func (p *pipeline) saveHealth(servers []server) {
	var all []*apilbv1.SavedHealth
	for _, s := range servers {
		if !s.since.IsZero() {
			all = append(all, &apilbv1.SavedHealth{Cluster: p.name, Server: s.Name, Health: healthKinds[s.verdict.Health], Since: timestamppb.New(s.since)})
		}
	}
	p.plane.history.SetHealth(p.name, all)
}

// span returns a length of time as people read it.
func span(d time.Duration) string { return max(d.Round(time.Second), time.Second).String() }

package transport

import (
	"net/http"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
	"github.com/apilb/apilb/internal/client/session"
)

// read answers a GET that is not a watch.
func (c *call) read(plan session.Read) reply {
	policy := retry.Policy{Kind: session.KindOf(&c.Request, plan.Query(true)), Rewritten: plan.Rewritten}
	x, r := c.run(c.req.Context(), policy, func(a *attempt) reply { return a.fetch(plan) })
	if r.Outcome == retry.Succeeded && r.head != nil && !r.whole {
		r.resp.Body = newResumingBody(x, r, plan.Query(r.attempt.ID == 0))
		return r
	}
	x.close(true)
	next, again := plan.Consistent(r.code(), r.source)
	switch {
	case x.lostEtcd(r):
		next = plan.AsAsked()
	case r.code() == http.StatusGatewayTimeout && c.listsAhead(r.attempt.path):
		r.discard()
		return c.gone()
	case !again:
		return r
	}
	r.discard()
	return c.read(next)
}

// lostEtcd reports whether a rewritten read failed, or was given up, because no server has etcd.
func (x *exchange) lostEtcd(r reply) bool {
	return x.machine.Rewritten && (r.resp == nil && x.etcdDown || r.code() >= http.StatusInternalServerError && x.call.etcdIsDown())
}

// fetch raises the resource's floor before the caller can see the data.
func (a *attempt) fetch(plan session.Read) reply {
	c, query := a.call, plan.Query(a.ID == 0)
	r := a.send(query)
	if r.source == 0 || c.Class == apirequest.Stream || c.Resource == "" {
		return r
	}
	var version string
	if format := apirequest.FormatOf(r.resp.Header); format != nil && r.Outcome == retry.Succeeded {
		version = format.Version(r.head)
	}
	c.balancer.locked(func(time.Time) {
		c.balancer.session.LearnRead(plan, query, r.code(), version)
		if c.Class == apirequest.List {
			c.balancer.session.LearnReached(a.server, &c.Request, apirequest.Revision(version))
		}
	})
	return r
}

// listsAhead reports whether a list asks for a version that etcd has not reached.
func (c *call) listsAhead(p *path) bool {
	version := apirequest.Revision(c.Query.Get("resourceVersion"))
	if c.Class != apirequest.List || !c.Listable() || version == 0 {
		return false
	}
	revision, err := c.revision(c.req.Context(), p)
	return err == nil && revision < version
}

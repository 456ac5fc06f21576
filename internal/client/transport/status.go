package transport

import (
	"cmp"
	"slices"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
	"github.com/apilb/apilb/pkg/balancer"
)

// Status is the pool's, with what this caller alone holds against the servers.
func (b *Balancer) Status() []pool.Status {
	all := b.pool.Status()
	b.locked(func(now time.Time) {
		for i, s := range all {
			if rank := b.session.Rank(now, s.Server); rank > s.Health {
				held, _ := b.session.Avoided(now, s.Server)
				all[i].Health, all[i].Reason = min(rank, balancer.Dead), held.Cause+": "+held.Detail
			}
		}
	})
	return all
}

// Home returns this caller's preferred server, or nil if the pool is empty.
func (b *Balancer) Home() (home *pool.Server) {
	b.locked(func(now time.Time) {
		if servers := b.pool.Listed(); len(servers) > 0 {
			home = slices.MinFunc(servers, func(x, y *pool.Server) int { return cmp.Compare(b.session.Rank(now, x), b.session.Rank(now, y)) })
		}
	})
	return home
}

// leave tells the caller's open work, and the log, of a server that it has begun to avoid.
func (b *Balancer) leave(avoided session.Avoidance) {
	from, users := pooled(avoided.Server), 0
	for _, u := range from.Users() {
		if a, is := u.(*attempt); is && a.call.balancer == b {
			a.Reconsider(from.Action())
			users++
		}
	}
	if to := b.Home(); to != from && to != nil && from.Action() == detector.Keep {
		b.pool.CallerLeft(from, to, avoided.Cause, avoided.Detail, avoided.Request, users)
	}
}

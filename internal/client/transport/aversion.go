package transport

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apilb/apilb/internal/client/pool"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	// As in the detector, this many 429s in a row, or a 401 that another server overrules, keep a client away for this long.
	shedStrikes, avoidFor = 3, 30 * time.Second
	// ruledOut ranks below every server that may be used.
	ruledOut = balancer.Dead + 1
)

// aversions are what one client holds against servers that may be good for the pool's other clients.
type aversions struct {
	// some spares most clients the lock.
	some atomic.Bool

	mu   sync.Mutex
	held map[*pool.Server]aversion
}

type aversion struct {
	rank  balancer.Health
	until time.Time
	sheds int
}

func (v *aversions) change(s *pool.Server, change func(*aversion)) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.held == nil {
		v.held = map[*pool.Server]aversion{}
	}
	held := v.held[s]
	change(&held)
	v.held[s] = held
	maps.DeleteFunc(v.held, func(s *pool.Server, a aversion) bool {
		return s.Forgotten() || a.sheds == 0 && time.Now().After(a.until)
	})
	v.some.Store(len(v.held) > 0)
}

func (v *aversions) hold(s *pool.Server, rank balancer.Health, lasts time.Duration) {
	v.change(s, func(a *aversion) { *a = aversion{rank: rank, until: time.Now().Add(lasts)} })
}

// shed counts a 429.
func (v *aversions) shed(s *pool.Server) {
	v.change(s, func(a *aversion) {
		if a.sheds++; a.sheds >= shedStrikes {
			*a = aversion{rank: balancer.Degraded, until: time.Now().Add(avoidFor)}
		}
	})
}

// answered ends a run of 429s, unless the answer is one.
func (v *aversions) answered(s *pool.Server, from source) {
	if v.some.Load() && from != ownLoad {
		v.change(s, func(a *aversion) { a.sheds = 0 })
	}
}

func (v *aversions) rank(s *pool.Server) balancer.Health {
	if !v.some.Load() {
		return balancer.Healthy
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if held := v.held[s]; time.Now().Before(held.until) {
		return held.rank
	}
	return balancer.Healthy
}

// pick is the pool's, except that a server gives way to any that ranks better than this client holds it to be.
func (v *aversions) pick(p *pool.Pool, choice pool.Choice) *pool.Server {
	s := p.Pick(choice)
	for s != nil && v.rank(s) > s.Health() {
		rank, others := v.rank(s), choice
		others.Skip = func(o *pool.Server) bool { return choice.Skip(o) || max(o.Health(), v.rank(o)) >= rank }
		better := p.Pick(others)
		if better == nil {
			break
		}
		s = better
	}
	return s
}

// shed takes a 429. Priority and fairness gives those to one user at a time, so on a shared pool it moves nobody else.
func (a *attempt) shed() {
	if a.balancer.options.SharedPool {
		a.balancer.aversions.shed(a.server)
	} else {
		a.server.Shed()
	}
}

// rejected takes a 401 that another server has overruled. That too is about one user.
func (a *attempt) rejected() {
	if a.balancer.options.SharedPool {
		a.balancer.aversions.hold(a.server, balancer.Degraded, avoidFor)
	} else {
		a.server.Rejected()
	}
}

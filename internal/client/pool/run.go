package pool

import (
	"context"
	"time"

	"github.com/apilb/apilb/internal/detector"
)

// linger is how long a withdrawn server is remembered, in case it returns.
const linger = time.Minute

// order is a change for the pool's goroutine to make.
type order struct {
	change func()
	done   chan struct{}
}

// do has the pool's goroutine make a change, and waits until the result is published. After Close it does nothing.
func (p *Pool) do(change func()) {
	o := order{change, make(chan struct{})}
	select {
	case p.orders <- o:
		<-o.done
	case <-p.ctx.Done():
	}
}

// waiting returns the order and all that wait behind it. When a server dies, each of its users has a report, and one step takes them all.
func (p *Pool) waiting(first order) []order {
	orders := []order{first}
	for {
		select {
		case next := <-p.orders:
			orders = append(orders, next)
		default:
			return orders
		}
	}
}

// Context ends with Close.
func (p *Pool) Context() context.Context { return p.ctx }

// Go runs f in the background. Close ends its context, and waits for it.
func (p *Pool) Go(f func(context.Context)) { p.do(func() { p.running.Go(func() { f(p.ctx) }) }) }

// stir tells the pool's goroutine of traffic, if it has stopped looking for some.
func (p *Pool) stir() {
	if p.parked.Load() && p.parked.CompareAndSwap(true, false) {
		select {
		case p.wake <- struct{}{}:
		default:
		}
	}
}

// run owns the detector and the membership. It does no I/O, so nothing can hold up a failover.
func (p *Pool) run() {
	defer close(p.failovers)
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	for {
		select {
		case first := <-p.orders:
			orders := p.waiting(first)
			for _, o := range orders {
				o.change()
			}
			timer.Reset(p.step())
			for _, o := range orders {
				close(o.done)
			}
		case <-timer.C:
			timer.Reset(p.step())
		case <-p.wake:
			timer.Reset(p.step())
		case <-p.ctx.Done():
			for _, s := range p.servers {
				s.record = detector.Server{}
			}
			p.publish()
			return
		}
	}
}

// step runs the detector, acts on what it says, and returns how long to wait.
func (p *Pool) step() time.Duration {
	p.parked.Store(true)
	now, next := p.now(), detector.Never
	if p.changed {
		p.publish()
	}
	servers := p.view.Load().ranked
	records := make([]*detector.Server, len(servers))
	for i, s := range servers {
		before := s.record.Traffic
		s.record.Traffic = s.traffic()
		if s.record.Traffic != before || detector.Time(s.used.Load()) > p.stepped {
			// While there is traffic, looking is cheaper than being woken for each message.
			p.parked.Store(false)
			next = now + detector.Quiet
		}
		records[i] = &s.record
	}
	pings, due := p.detector.Step(now, records, p.events)
	p.events, p.stepped, next = nil, now, min(next, due)
	for _, s := range servers {
		s.rtt.Store(int64(s.record.RTT()))
		p.changed = p.changed || s.record.Verdict() != s.standing.Load().verdict
		for _, ping := range pings {
			if ping.Server == &s.record {
				p.send(s, ping)
			}
		}
		switch {
		case s.withdrawn == 0 || s.record.Traffic.OpenSince != 0:
		case now < s.withdrawn+linger:
			next = min(next, s.withdrawn+linger)
		default:
			s.endPings()
			s.forgotten.Store(true)
			delete(p.servers, s.listing.target.HostPort)
			p.changed = true
		}
	}
	if p.changed {
		p.publish()
	}
	if len(p.events) > 0 {
		return 0
	}
	return min(next-now, linger)
}

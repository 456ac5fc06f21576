package pool

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

// A server that is silent or has lost its storage is left only if another, the
// witness, shows that it is not. When all are in the same trouble, the cause is
// this machine, etcd or a busy cluster, and a fleet that moves would add to it.

const (
	// ThirdOpinion is how long a second server must be late too before a third is asked. Two
	// that are late together are nearly always a stall of all, which a fleet's handshakes would prolong.
	ThirdOpinion = 1500 * time.Millisecond
	// witnessGap is the wait before each server after the third.
	witnessGap = 500 * time.Millisecond
	// witnessTimeout outlasts the two seconds that /readyz waits for etcd.
	witnessTimeout = 2500 * time.Millisecond
	// searchTimeout lets the third server's ping run out too.
	searchTimeout = ThirdOpinion + witnessTimeout
	// promptWitness is how long a witness may take, with its handshake, and not count as slow.
	promptWitness = 50 * time.Millisecond
	maxFollow     = 2 * time.Second
)

// testimony is another server's answer to a ping.
type testimony struct {
	fault Fault
	took  time.Duration
}

// needsWitnessLocked is false if there is other evidence against the server already.
func (s *Server) needsWitnessLocked() bool {
	return s.fault <= Suspect && s.listing.Load().member.Health != balancer.Unhealthy
}

// findWitness asks the other servers, in the order in which the client would
// move to them, until ctx ends. It reports whether one passed, or all are down
// in other ways, and how long the one that passed took.
func (s *Server) findWitness(ctx context.Context, pinger Pinger) (took time.Duration, found bool) {
	s.pool.countInquiries(1)
	defer s.pool.countInquiries(-1)
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()

	testimonies := make(chan testimony)
	asked, open, shared := []*Server{s}, 0, false
	for wait := ThirdOpinion; ; {
		if next := s.pool.Pick(Choice{Skip: func(other *Server) bool { return slices.Contains(asked, other) }}); next != nil {
			asked, open = append(asked, next), open+1
			running.Go(func() {
				select {
				case testimonies <- next.testify(ctx, pinger):
				case <-ctx.Done():
				}
			})
		} else if open == 0 {
			if shared {
				s.rest()
			}
			return 0, !shared
		}
		select {
		case <-ctx.Done():
			return 0, false
		case <-time.After(wait):
			wait = witnessGap
		case t := <-testimonies:
			if t.fault == None {
				return t.took, true
			}
			open, shared = open-1, shared || t.fault == NoStorage || t.fault == Silent
		}
	}
}

func (p *Pool) countInquiries(change int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inquiries += change
}

func (s *Server) testify(ctx context.Context, pinger Pinger) testimony {
	start := s.pool.now()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(witnessTimeout, func() {
		if !s.heardSince(start) {
			cancel(ErrHangUp)
		}
	}).Stop()
	result := s.ask(ctx, pinger)
	if result.fault == None {
		// Only a pass stands in for the server's own next ping, since nothing else is held against a witness.
		s.pool.mu.Lock()
		s.lastPing = max(s.lastPing, start)
		s.pool.mu.Unlock()
	}
	if result.fault == None && s.Health() >= balancer.Unhealthy {
		s.judge(result, start, false)
	}
	return testimony{result.fault, s.pool.now() - start}
}

// witnessSilence sends the time from which the silence after a ping counts, if
// it ever does. It starts half way through the patience, so as to add nothing to it.
func (s *Server) witnessSilence(ctx context.Context, pinger Pinger, sent, patience time.Duration, counts chan<- time.Time) {
	if _, ended := await(ctx.Done(), patience/2); ended || s.heardSince(sent) {
		return
	}
	if took, found := s.findWitness(ctx, pinger); found {
		// A witness that was slow shows a busy cluster, or is the first out of a stall. The server gets time to follow.
		counts <- time.Now().Add(min(3*(took-promptWitness), maxFollow))
	}
}

// aloneWithoutStorage reports whether the others still have the storage that the server has lost.
func (s *Server) aloneWithoutStorage(pinger Pinger) bool {
	ctx, cancel := context.WithTimeout(s.pool.ctx, searchTimeout)
	defer cancel()
	_, found := s.findWitness(ctx, pinger)
	return found
}

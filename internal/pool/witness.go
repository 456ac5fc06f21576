package pool

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

// witnessBackoff multiplies the wait before each further server is asked. The
// first nearly always answers, and a stall of all should not bring on many handshakes.
const witnessBackoff = 4

// seekWitness finds out whether a server is alone in being late with a ping. If
// all are, the cause is this machine or a busy cluster, and moving would add to it.
//
// Half way through the ping's patience it asks the server that the client would
// move to, and later the next. Once one passes, or none is left that might, it
// sends the time from which the silence counts.
func (s *Server) seekWitness(ctx context.Context, pinger Pinger, sent, patience time.Duration, witnessed chan<- time.Time) {
	type testimony struct {
		passed bool
		took   time.Duration
	}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()

	testimonies := make(chan testimony)
	asked, open, wait := []*Server{s}, 0, patience/2
	for next := time.After(wait); ; {
		select {
		case <-ctx.Done():
			return
		case <-next:
			wait *= witnessBackoff
			next = time.After(wait)
		case t := <-testimonies:
			if open--; t.passed {
				// A witness that was slow may be the first out of a stall. The server gets time to follow.
				witnessed <- time.Now().Add(t.took / 2)
				return
			}
		}
		if s.heardSince(sent) {
			return
		}
		witness := s.pool.Pick(Choice{Skip: func(other *Server) bool {
			return other.Health() == balancer.Dead || slices.Contains(asked, other)
		}})
		if witness == nil {
			if open == 0 {
				witnessed <- time.Now()
				return
			}
			continue
		}
		asked, open = append(asked, witness), open+1
		running.Go(func() {
			start := time.Now()
			passed := witness.ask(ctx, pinger).fault == None
			if !passed {
				// The ping may have opened a connection to a server that has restarted.
				witness.Unvet()
			}
			select {
			case testimonies <- testimony{passed, time.Since(start)}:
			case <-ctx.Done():
			}
		})
	}
}

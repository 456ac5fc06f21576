package retry_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
)

func oneOf[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

// playOut ends the present call's attempts in random order and ways, between random waits and changes of state.
func (w *world) playOut(random *rand.Rand, ways, states []string) {
	for events := 0; w.last.Result == nil; events++ {
		if events > 1000 {
			w.t.Fatalf("the call does not end: %q", w.actions)
		}
		running, draw := w.running(), random.IntN(10)
		switch {
		case len(running) == 0 || draw < 3:
			w.wait(time.Duration(random.IntN(700)) * time.Millisecond)
		case draw < 5 && len(states) > 0:
			s, state := oneOf(random, w.servers), oneOf(random, states)
			w.note("(%v is %s)", s, state)
			w.happenTo(s, []string{"is", state})
		case draw < 7:
			w.commit(oneOf(random, running))
		default:
			a, way := oneOf(random, running), oneOf(random, ways)
			w.note("(%v %s)", a.Server, way)
			w.machine.End(w.now, a, endings[way])
			w.step()
		}
	}
	if w.session.Budget.Pending() {
		w.t.Fatalf("the budget is not settled: %q", w.actions)
	}
}

// commit fails if a write is let go after one that may have been applied, unless it is a conditional one's copy.
func (w *world) commit(a *retry.Attempt) {
	if w.machine.Request.Class != apirequest.Write || a.Committed {
		return
	}
	harmless := []retry.Outcome{retry.Unsent, retry.Refused, retry.Declined, retry.Shed, retry.Denied}
	mayBeApplied := slices.ContainsFunc(w.attempts, func(other *retry.Attempt) bool { return other.Committed && !slices.Contains(harmless, other.Outcome) })
	w.note("(%v is ready)", a.Server)
	if w.machine.Commit(w.now, a) && mayBeApplied && (!w.machine.Conditional || a.Purpose != retry.Copy) {
		w.t.Fatalf("a write is sent again: %q", w.actions)
	}
	w.step()
}

// The world itself checks each step's WakeAt.
func TestRandomCalls(t *testing.T) {
	names, ways := slices.Sorted(maps.Keys(calls)), slices.Sorted(maps.Keys(endings))
	states := []string{"healthy", "healthy", "healthy", "draining", "slow", "standby", "suspect", "etcdless", "dead", "unhealthy-but-kept"}
	for seed := range uint64(500) {
		random, w := rand.New(rand.NewPCG(seed, 0)), newWorld(t)
		w.servers = w.servers[:1+random.IntN(3)]
		for range 30 {
			name := oneOf(random, names)
			w.began, w.actions = w.now, nil
			w.note("(seed %d, %s)", seed, name)
			if random.IntN(10) == 0 {
				w.happenTo(oneOf(random, w.servers), []string{"has", oneOf(random, []string{"unanswered", "lost"})})
			}
			w.start(name)
			w.playOut(random, ways, states)
		}
	}
}

func TestTroubleEverywhereAddsLittleLoad(t *testing.T) {
	const n, burst = 500, 4
	for seed := range uint64(10) {
		random, w, attempts := rand.New(rand.NewPCG(seed, 0)), newWorld(t), 0
		for range n {
			w.began, w.actions = w.now, nil
			w.start(oneOf(random, []string{"get", "cached", "list", "log", "watch", "create", "update"}))
			// A write that has its connection is never moved for free.
			w.commit(w.attempts[0])
			w.playOut(random, []string{"lost", "reset", "429", "500", "webhook"}, nil)
			attempts += len(w.attempts)
		}
		if attempts <= n || attempts > n+n*4/100+burst {
			t.Errorf("seed %d: %d calls made %d attempts", seed, n, attempts)
		}
	}
}

package watch

import (
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/client/wire"
	"github.com/apilb/apilb/internal/testutil/testservers"
)

func oneOf[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

// history is a resource that changes at every tenth version. Those between are for bookmarks.
type history struct {
	*world
	random *rand.Rand
	// got is the version of the caller's last change.
	got uint64
}

func event(kind string, version uint64) wire.Event {
	return wire.Event{Type: kind, Version: strconv.FormatUint(version, 10)}
}

// change has the present leg send the next one.
func (h *history) change() {
	l := h.present()
	l.at = l.at/10*10 + 10
	if !h.pass(h.Receive, event("MODIFIED", l.at)) {
		return
	}
	if l.at != h.got+10 {
		h.t.Fatalf("the caller gets %d after %d: %q", l.at, h.got, h.actions)
	}
	h.got = l.at
}

// act answers what the machine has asked, or else makes something happen.
func (h *history) act() {
	say := func(words ...string) { h.happen(words) }
	l, draw := h.present(), h.random.IntN(20)
	switch {
	case h.last.Verb == Open && (draw < 2 || len(h.allowed(h.last)) == 0):
		say(oneOf(h.random, "failed", "failed", "unauthorized"))
	case h.last.Verb == Open:
		say("opened", oneOf(h.random, h.allowed(h.last)...).(*testservers.Server).Name)
	case h.last.Verb == CheckStopping:
		say(oneOf(h.random, "stopping", "stopping", "ready"))
	case draw < 5:
		h.change()
	case draw < 6 && l.at%10 < 9:
		l.at++
		h.pass(h.Receive, event("BOOKMARK", l.at))
	case draw < 8 && h.fetching:
		// It is from before any change that followed the start of the fetch.
		from, _ := strconv.ParseUint(h.from.version, 10, 64)
		h.pass(h.Fetched, oneOf(h.random, event("BOOKMARK", from/10*10+9), event("MODIFIED", from/10*10+10)))
	case draw < 10 && !h.leg.started:
		say("ERROR", "410")
	case draw < 11:
		say(oneOf(h.random, "lost", "reset", "eof"))
	case draw < 14:
		say(oneOf(h.random, h.servers...).Name, oneOf(h.random, "healthy", "healthy", "healthy", "draining", "slow", "suspect", "dead", "sheds", "restarts"))
	case draw < 15:
		say(oneOf(h.random, "heard", "pinged", "warmed"), strconv.FormatUint(h.got+9, 10))
	default:
		h.wait(oneOf(h.random, 100*time.Millisecond, time.Second, 11*time.Second))
	}
	h.settle()
}

// The world itself checks that steps come to rest, and never ask for one in the past.
func TestRandomWatchesMissAndRepeatNothing(t *testing.T) {
	var changes uint64
	var moves int
	for seed := range uint64(1000) {
		h := &history{world: newWorld(t), random: rand.New(rand.NewPCG(seed, 0))}
		h.began, h.compares = h.clock, true
		h.note("(seed %d)", seed)
		h.happen([]string{"watch", oneOf(h.random, "plain", "table", "reflector", "listable", "custom")})
		opens := 0
		for i := 0; i < 200 && h.last.Verb != End; i++ {
			before := h.present()
			h.act()
			if h.present() != before {
				moves++
			}
			opens++
			if h.last.Verb != Open {
				opens = 0
			}
			if opens > 1 {
				t.Fatalf("it opens again with no wait between: %q", h.actions)
			}
		}
		changes += h.got / 10
	}
	if changes < 1000 || moves < 1000 {
		t.Errorf("%d changes and %d moves are too few to show anything", changes, moves)
	}
}

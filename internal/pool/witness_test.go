package pool

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/pkg/balancer"
)

func TestSilenceCountsOnlyWhileAnotherServerAnswers(t *testing.T) {
	const ms, never = time.Millisecond, time.Hour
	for name, test := range map[string]struct {
		// own, b and c are how long each takes over a ping. The client would move to b.
		own, b, c time.Duration
		lasts     time.Duration
		want      Standing
		// witnesses counts the pings to b and c.
		witnesses int64
	}{
		"a timely answer":            {own: 80 * ms, lasts: time.Second, want: Keep},
		"one hangs":                  {own: never, b: 20 * ms, lasts: 420 * ms, want: Flee, witnesses: 1},
		"one stays hung":             {own: never, b: 20 * ms, lasts: 2 * time.Second, want: Gone, witnesses: 1},
		"two hang":                   {own: never, b: never, c: 20 * ms, lasts: 720 * ms, want: Flee, witnesses: 2},
		"the next is dead":           {own: never, b: refuses, c: 20 * ms, lasts: 420 * ms, want: Flee, witnesses: 2},
		"all the others are dead":    {own: never, b: refuses, c: refuses, lasts: 2 * time.Second, want: Gone, witnesses: 2},
		"all pause":                  {own: 400 * ms, b: 320 * ms, c: 320 * ms, lasts: time.Second, want: Keep, witnesses: 1},
		"it is last out of a stall":  {own: 2500 * ms, b: 2000 * ms, c: 2000 * ms, lasts: 4 * time.Second, want: Keep, witnesses: 2},
		"it stays behind in a stall": {own: never, b: time.Second, c: time.Second, lasts: 2 * time.Second, want: Flee, witnesses: 2},
		"all stall for long":         {own: never, b: never, c: never, lasts: 5 * time.Second, want: Keep, witnesses: 2},
		"all connections are dead":   {own: never, b: never, c: never, lasts: 9 * time.Second, want: Gone, witnesses: 4},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := New(Config{})
				defer p.Close()
				p.Update(members(balancer.Healthy))
				w := &watcher{Server: p.servers["a:1"], others: map[string]time.Duration{"b:1": test.b, "c:1": test.c}}
				w.Begin(w, true)
				got := w.fallSilent(test.own, test.lasts)
				if witnesses := p.servers["b:1"].pings.Load() + p.servers["c:1"].pings.Load(); got != test.want || witnesses != test.witnesses {
					t.Errorf("standing %d after %d pings to the others, want %d after %d", got, witnesses, test.want, test.witnesses)
				}
			})
		})
	}
}

package maintain

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/internal/kube/policy"
)

func TestLock(t *testing.T) {
	// blocks is a command that ends only if it is told to.
	blocks := func(ctx context.Context, _ *server) error { <-ctx.Done(); return errors.New("terminated") }
	scenarios(t, map[string]func(*world){
		"a second roll is refused": func(w *world) {
			w.command = func(ctx context.Context, s *server) error {
				time.Sleep(2 * lockDuration)
				if got := w.run("the second"); !strings.Contains(got, "another roll is running: the roll at 01:00:00") {
					w.t.Errorf("the second ended with %q", got)
				}
				return w.restart(ctx, s)
			}
			w.expect("abc", "")
		},
		"a killed roll's lock lapses, whatever its clock said": func(w *world) {
			w.change(func(p *policy.Policy) {
				p.Records.Lock = &policy.Lock{ID: "dead", Holder: "ann", Renewed: time.Now().Add(24 * time.Hour)}
				p.Drain("b", policy.Drain{Owner: "ann", Roll: true})
			})
			began := time.Now()
			w.on(b, func() {
				if waited := time.Since(began); waited != lockDuration {
					w.t.Errorf("it waited %v", waited)
				}
			})
			w.expect("bac", "")
		},
		"it is taken": func(w *world) {
			w.command = blocks
			w.on(a+": running", func() { w.change(func(p *policy.Policy) { p.Records.Lock = &policy.Lock{ID: "next", Holder: "bo"} }) })
			w.expect("a", "a", "lost its lock to bo")
			if held := w.policy().Records.Lock; held == nil || held.Holder != "bo" {
				w.t.Errorf("the lock is now %+v", held)
			}
		},
		"it is removed just before the undrain": func(w *world) {
			w.Verify = func(context.Context, *server) error {
				w.change(func(p *policy.Policy) { p.Records.Lock = nil })
				return nil
			}
			w.expect("a", "a", "lost its lock")
		},
		"renewals fail for a while": func(w *world) {
			w.command = func(ctx context.Context, s *server) error {
				w.locked(func() { w.writeErr = errors.New("no leader") })
				time.Sleep(2 * lockDuration)
				w.locked(func() { w.writeErr = nil })
				return errors.Join(ctx.Err(), w.restart(ctx, s))
			}
			w.expect("abc", "")
			w.expectSaid("cannot renew the lock: no leader")
		},
	})
}

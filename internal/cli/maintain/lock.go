package maintain

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/apilb/apilb/internal/kube/policy"
)

const (
	renewEvery = 2 * time.Second
	// lockDuration is how long a lock must go unrenewed before another roll takes it.
	lockDuration = 30 * time.Second
)

var (
	errLockLost = errors.New("this roll has lost its lock")
	errMayBeRun = errors.New("the lock's holder may be running")
)

// Edit is policy.Edit for one cluster and namespace.
type Edit func(context.Context, func(*policy.Policy) error) error

// lock is a roll's leave to edit the policy. It lives in the policy's own object, and every edit
// checks it. So a roll that has lost it changes nothing, even if it was suspended and has not noticed.
type lock struct {
	edit Edit
	id   string

	mu sync.Mutex
	// drain is the one that the roll has in force, if any. It belongs to the functions that update calls.
	drain ownDrain
}

// acquire takes the lock. As in client-go's leader election, it trusts no other machine's clock:
// it watches a lock that is held, and gives up if that is renewed.
func acquire(ctx context.Context, edit Edit, holder string, notify func(string)) (*lock, error) {
	l := &lock{edit: edit, id: rand.Text()}
	var seen *policy.Lock
	var seenAt time.Time
	for {
		err := edit(context.WithoutCancel(ctx), func(p *policy.Policy) error {
			switch held := p.Records.Lock; {
			case held == nil || held.ID == l.id:
			case seen == nil:
				seen, seenAt = held, time.Now()
				notify(fmt.Sprintf("%s holds the lock; waiting up to %v to see whether that roll still runs", describe(held), lockDuration))
				return errMayBeRun
			case held.ID != seen.ID || !held.Renewed.Equal(seen.Renewed):
				return fmt.Errorf("another roll is running: %s holds the lock; wait for it to end, or stop it", describe(held))
			case time.Since(seenAt) < lockDuration:
				return errMayBeRun
			}
			now := time.Now().UTC()
			p.Records.Lock = &policy.Lock{ID: l.id, Holder: holder, Acquired: now, Renewed: now}
			return nil
		})
		if !errors.Is(err, errMayBeRun) {
			return l, err
		}
		if err := sleep(ctx, pollEvery); err != nil {
			return nil, err
		}
	}
}

func describe(l *policy.Lock) string {
	return fmt.Sprintf("%s (since %s)", l.Holder, l.Acquired.Format(time.RFC3339))
}

// update renews the lock and makes a change, in one write.
func (l *lock) update(ctx context.Context, change func(*policy.Policy) error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.edit(ctx, func(p *policy.Policy) error {
		switch held := p.Records.Lock; {
		case held == nil:
			return fmt.Errorf("%w: someone has removed it from the policy's ConfigMap", errLockLost)
		case held.ID != l.id:
			return fmt.Errorf("%w to %s", errLockLost, describe(held))
		}
		p.Records.Lock.Renewed = time.Now().UTC()
		l.drain.follow(p)
		return change(p)
	})
}

// keep renews the lock until ctx ends, or it is lost. A renewal that fails is no loss: a
// restart may well cut the roll off for a while, and that must not end the operator's command.
func (l *lock) keep(ctx context.Context, notify func(string)) error {
	for failing := false; ; {
		if err := sleep(ctx, renewEvery); err != nil {
			return err
		}
		err := l.update(ctx, func(*policy.Policy) error { return nil })
		if errors.Is(err, errLockLost) {
			return err
		}
		if err != nil && !failing && ctx.Err() == nil {
			notify("cannot renew the lock: " + err.Error())
		}
		failing = err != nil
	}
}

// release gives up the lock, if it is still held. It returns the policy that it found, or nil if it could not read it.
func (l *lock) release(ctx context.Context) (found *policy.Policy, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err = l.edit(ctx, func(p *policy.Policy) error {
		if found = p; p.Records.Lock != nil && p.Records.Lock.ID == l.id {
			l.drain.follow(p)
			p.Records.Lock = nil
		}
		return nil
	})
	return found, err
}

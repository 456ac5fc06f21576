package node

import (
	"cmp"
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// maintainEvery is the time between passes. One that has nothing to do reads a few files, and asks the proxy whether it is ready.
const maintainEvery = 5 * time.Second

// recheckEvery is about how often a pass applies xds-server's roles again, and asks whether the kubernetes Service still has the address that is redirected.
const recheckEvery = 5 * time.Minute

// Maintain follows kubeadm's files and renews the certificates, until ctx ends. It reports each new problem, and nil when the last has gone.
func (n Node) Maintain(ctx context.Context, report func(error)) {
	var last string
	var nextRecheck time.Time
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		recheck := time.Now().After(nextRecheck)
		if recheck {
			nextRecheck = time.Now().Add(wait.Jitter(recheckEvery, 0.2))
		}
		err := n.maintainOnce(ctx, recheck)
		var text string
		if err != nil {
			text = err.Error()
		}
		if text != last && ctx.Err() == nil {
			report(err)
		}
		last = text
	}, maintainEvery)
}

func (n Node) maintainOnce(ctx context.Context, recheck bool) error {
	err := n.change(ctx, func(p *pass) error {
		if _, meant := p.record.Started[maintainUnit]; !meant {
			return errNotInstalled
		}
		p.Patience, p.rechecking = cmp.Or(p.record.Patience.Duration, p.Patience), recheck
		return p.follow(ctx)
	})
	// Without the lock, since dead servers take long, and the remedy needs it.
	if p, lookErr := n.look(); lookErr == nil && p.record.Started[proxyUnit] != "" {
		if _, unready := p.askProxy(ctx, "/readyz"); unready != nil {
			_, lost := p.checkAPIServers(ctx)
			return errors.Join(err, lost)
		}
	}
	return err
}

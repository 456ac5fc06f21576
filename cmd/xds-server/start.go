package main

import (
	"cmp"
	"context"
	"os"
	"sync"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/cli/reach"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/xds/bootstrap"
)

// recallEvery is how long a source has to name the members, before they are sought elsewhere.
const recallEvery = 500 * time.Millisecond

// withRecall is for a first start. Until the source has spoken, it takes the members as apilb's commands
// would, from another replica or the user's cache, so that the source can be read through one of them.
func withRecall(newSource func(kubernetes.Interface) discovery.Source, origin trust.Origin, bootstrapPath string) func(kubernetes.Interface) discovery.Source {
	return func(client kubernetes.Interface) discovery.Source {
		source := newSource(client)
		return func(ctx context.Context, update func([]discovery.Member)) {
			silent, spoke := context.WithCancel(ctx)
			var mu sync.Mutex
			var recalling sync.WaitGroup
			defer recalling.Wait()
			defer spoke()
			recalling.Go(func() {
				members := recall(silent, origin, bootstrapPath)
				mu.Lock()
				defer mu.Unlock()
				if silent.Err() == nil {
					klog.FromContext(ctx).Info("Starting from members that were learned elsewhere", "addresses", discovery.Addresses(members))
					update(members)
				}
			})
			source(ctx, func(members []discovery.Member) {
				mu.Lock()
				defer mu.Unlock()
				spoke()
				update(members)
			})
		}
	}
}

// recall tries until it has members, or ctx ends.
func recall(ctx context.Context, origin trust.Origin, bootstrapPath string) (members []discovery.Member) {
	var xds bootstrap.Config
	if path := cmp.Or(bootstrapPath, os.Getenv(bootstrap.Env)); path != "" {
		var err error
		if xds, err = bootstrap.Load(path); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot ask another replica for the members")
		}
	}
	for len(members) == 0 {
		select {
		case <-time.After(recallEvery):
		case <-ctx.Done():
			return nil
		}
		for _, m := range reach.Recall(ctx, origin, xds) {
			if hostPort, err := address.HostPort(m.Name); err == nil {
				members = append(members, discovery.Member{Address: hostPort, Node: m.Node, Zone: m.Zone})
			}
		}
	}
	return members
}

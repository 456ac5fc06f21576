package main

import (
	"cmp"
	"context"
	"os"
	"time"

	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/trust"
	"github.com/apilb/apilb/internal/reach"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/xds/bootstrap"
)

// recallEvery is how long a source has to name the members, before they are sought elsewhere.
const recallEvery = 500 * time.Millisecond

// recall is for a first start. It takes the members as apilb's commands would, from another
// replica or the user's cache, and tries until it has some or ctx ends.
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
	klog.FromContext(ctx).Info("Starting from members that were learned elsewhere", "addresses", discovery.Addresses(members))
	return members
}

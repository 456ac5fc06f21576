package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/endpoint/front"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/reach"
	"github.com/apilb/apilb/internal/server/discovery"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/snapshot"
)

// recallEvery is how long a source has to name the members, before they are sought elsewhere.
const recallEvery = 500 * time.Millisecond

// recall is for a first start. It takes the members as apilb's commands would, from another
// replica or the user's cache, and tries until it has some or ctx ends.
func recall(ctx context.Context, cluster kubeconfig.Resolved, server front.Server) (members []discovery.Member) {
	if path := cmp.Or(cluster.XDSBootstrap, os.Getenv(bootstrap.Env)); path != "" {
		var err error
		if server.XDS, err = bootstrap.Load(path); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot ask another replica for the members")
		}
	}
	for len(members) == 0 {
		select {
		case <-time.After(recallEvery):
		case <-ctx.Done():
			return nil
		}
		for _, m := range reach.Recall(ctx, cluster, server) {
			if hostPort, err := address.HostPort(m.Name); err == nil {
				members = append(members, discovery.Member{Address: hostPort, Node: m.Node, Zone: m.Zone})
			}
		}
	}
	klog.FromContext(ctx).Info("Starting from members that were learned elsewhere", "addresses", discovery.Addresses(members))
	return members
}

// reexamineEvery is how long the kubeconfig's server is taken for a gateway.
const reexamineEvery = 10 * time.Second

var errGateway = errors.New("the kubeconfig's server is a gateway, and its credentials would go past it: " +
	"give xds-server a kubeconfig that names an apiserver, or list the apiservers with apilb kubeconfig or --discovery=static")

// unlessGateway holds back the members that are read through a gateway, since each is then probed with the kubeconfig's
// credentials. A replica has no other purpose than to probe, so it needs no evidence beyond the server's not being a gateway.
func unlessGateway(source discovery.Source, server front.Server) discovery.Source {
	return func(ctx context.Context, update func([]discovery.Member)) {
		for admitted := false; !admitted && ctx.Err() == nil; {
			attempt, stop := context.WithCancel(ctx)
			source(attempt, func(members []discovery.Member) {
				if !admitted && len(members) > 0 && attempt.Err() == nil {
					var candidates []snapshot.Member
					for _, m := range members {
						candidates = append(candidates, snapshot.Member{Address: m.Address})
					}
					kind, _ := server.Examine(attempt, candidates)
					if admitted = kind != front.Gateway; !admitted {
						klog.FromContext(ctx).Error(errGateway, "Not probing the apiservers", "server", server.Origin.String())
						time.AfterFunc(reexamineEvery, stop)
					}
				}
				if admitted {
					update(members)
				}
			})
			stop()
		}
	}
}

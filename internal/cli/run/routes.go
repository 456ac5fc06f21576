package run

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/internal/cli/run/incluster"
	"github.com/apilb/apilb/internal/cli/run/lend"
	"github.com/apilb/apilb/internal/cli/run/standin"
	"github.com/apilb/apilb/internal/reach"
)

// routes opens a balancer for each cluster and user that the command turns out to use.
type routes struct {
	clusters Clusters
	// original is the user's kubeconfig. In config, the context that the flags chose is the current one.
	original, config clientcmdapi.Config
	chosen           lend.Route
	// chosenIsPods means that the flags chose the pod's own cluster and ServiceAccount.
	chosenIsPods bool
	opened       map[lend.Route]*reach.Cluster
}

func newRoutes(o Options) (*routes, error) {
	loaded := o.Clusters.Load(o.Kubeconfig)
	raw, err := loaded.RawConfig()
	if err != nil {
		return nil, fmt.Errorf("kubeconfig: %w", err)
	}
	r := &routes{clusters: o.Clusters, original: raw, config: *raw.DeepCopy(), opened: map[lend.Route]*reach.Cluster{}}
	r.config.CurrentContext = cmp.Or(o.Context, raw.CurrentContext)
	entry := r.config.Contexts[r.config.CurrentContext]
	resolved, err := o.Clusters.Resolve()
	if err == nil && (entry == nil || r.config.Clusters[entry.Cluster] == nil) {
		// A pod's service account, or --server, needs no kubeconfig.
		const name = "apilb-run"
		namespace, _, _ := loaded.Namespace()
		entry = &clientcmdapi.Context{Cluster: name, AuthInfo: name, Namespace: namespace}
		r.config.CurrentContext, r.config.Contexts[name], r.config.Clusters[name] = name, entry, &clientcmdapi.Cluster{}
	}
	if entry != nil {
		r.chosen = lend.Route{Cluster: entry.Cluster, User: entry.AuthInfo}
	}
	if err == nil {
		r.config.Clusters[entry.Cluster].Server = resolved.Config.Host
		r.chosenIsPods = resolved.Cluster == nil && !resolved.Overridden && resolved.Config.BearerTokenFile == incluster.TokenFile
	}
	return r, nil
}

func (r *routes) open(ctx context.Context, route lend.Route) (*rest.Config, error) {
	if route.InCluster && r.chosenIsPods {
		route = r.chosen
	}
	if r.opened[route] == nil {
		cluster, err := r.balance(ctx, route)
		if err != nil {
			return nil, err
		}
		r.opened[route] = cluster
		if !route.InCluster {
			standin.KeepCache(r.config.Clusters[route.Cluster].Server)
		}
	}
	return r.opened[route].Config(), nil
}

func (r *routes) balance(ctx context.Context, route lend.Route) (*reach.Cluster, error) {
	if route == r.chosen {
		return r.clusters.OpenChosen(ctx)
	}
	if route.InCluster {
		return r.clusters.OpenInCluster(ctx)
	}
	// The current context will not do: it may have been deleted, and an empty override would leave its user in place.
	names := slices.Sorted(maps.Keys(r.original.Contexts))
	var contextName string
	if at := slices.IndexFunc(names, func(name string) bool { return r.original.Contexts[name].AuthInfo == route.User }); at >= 0 {
		contextName = names[at]
	} else if route.User == "" {
		return nil, fmt.Errorf("no context for the cluster %q is without a user", route.Cluster)
	}
	return r.clusters.OpenOther(ctx, contextName, route, route.Cluster == r.chosen.Cluster)
}

func (r *routes) close() {
	for _, cluster := range r.opened {
		cluster.Close()
	}
}

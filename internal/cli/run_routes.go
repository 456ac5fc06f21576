package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/cli/gateway"
	"github.com/apilb/apilb/internal/cli/reach"
	"github.com/apilb/apilb/internal/cli/standin"
	"github.com/apilb/apilb/internal/xds/bootstrap"
)

// routes opens a balancer for each cluster and user that the command turns out to use.
type routes struct {
	flags   *clusterFlags
	options clientlb.Options
	// original is the user's kubeconfig. In config, the context that the flags chose is the current one.
	original, config clientcmdapi.Config
	chosen           gateway.Route
	opened           []*reach.Cluster
}

func newRoutes(flags *clusterFlags, options clientlb.Options) (*routes, error) {
	raw, err := flags.clientConfig().RawConfig()
	if err != nil {
		return nil, fmt.Errorf("kubeconfig: %w", err)
	}
	r := &routes{flags: flags, options: options, original: raw, config: *raw.DeepCopy()}
	r.config.CurrentContext = cmp.Or(flags.overrides.CurrentContext, raw.CurrentContext)
	entry := r.config.Contexts[r.config.CurrentContext]
	resolved, err := flags.resolve()
	if err == nil && (entry == nil || r.config.Clusters[entry.Cluster] == nil) {
		// A pod's service account, or --server, needs no kubeconfig.
		const name = "apilb-run"
		namespace, _, _ := flags.clientConfig().Namespace()
		entry = &clientcmdapi.Context{Cluster: name, AuthInfo: name, Namespace: namespace}
		r.config.CurrentContext, r.config.Contexts[name], r.config.Clusters[name] = name, entry, &clientcmdapi.Cluster{}
	}
	if entry != nil {
		r.chosen = gateway.Route{Cluster: entry.Cluster, User: entry.AuthInfo}
	}
	if err == nil {
		r.config.Clusters[entry.Cluster].Server = resolved.Config.Host
	}
	return r, nil
}

func (r *routes) open(ctx context.Context, route gateway.Route) (*rest.Config, error) {
	cluster, err := r.balance(ctx, route)
	if err != nil {
		return nil, err
	}
	r.opened = append(r.opened, cluster)
	standin.KeepCache(r.config.Clusters[route.Cluster].Server)
	return cluster.Config(), nil
}

func (r *routes) balance(ctx context.Context, route gateway.Route) (*reach.Cluster, error) {
	if route == r.chosen {
		return r.flags.balance(ctx, r.options)
	}
	flags := &clusterFlags{path: r.flags.path, overrides: r.flags.overrides, addressMap: r.flags.addressMap, xds: r.flags.xds, purpose: r.flags.purpose}
	flags.overrides.Context = clientcmdapi.Context{Cluster: route.Cluster, AuthInfo: route.User}
	// The current context will not do: it may have been deleted, and an empty override would leave its user in place.
	names := slices.Sorted(maps.Keys(r.original.Contexts))
	if at := slices.IndexFunc(names, func(name string) bool { return r.original.Contexts[name].AuthInfo == route.User }); at >= 0 {
		flags.overrides.CurrentContext = names[at]
	} else if route.User == "" {
		return nil, fmt.Errorf("no context for the cluster %q is without a user", route.Cluster)
	}
	if route.Cluster == r.chosen.Cluster {
		return flags.balance(ctx, r.options)
	}

	// The servers that the flags and the environment name are the chosen cluster's.
	flags.overrides.ClusterInfo.Server = ""
	config := reach.Config{AddressMap: flags.addressMap, Affinity: r.options.Affinity, Purpose: flags.purpose, Log: r.options.Logger}
	var err error
	if config.Cluster, err = flags.resolve(); err == nil && config.Cluster.XDSBootstrap != "" {
		config.XDS, err = bootstrap.Load(config.Cluster.XDSBootstrap)
	}
	if err != nil {
		return nil, err
	}
	return reach.Open(ctx, config)
}

func (r *routes) close() {
	for _, cluster := range r.opened {
		cluster.Close()
	}
}

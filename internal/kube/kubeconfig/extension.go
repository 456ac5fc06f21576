// Package kubeconfig loads kubeconfigs, and reads and writes their apilb extension.
package kubeconfig

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
)

// ExtensionName names our entry in a cluster's extensions.
const ExtensionName = "apilb"

// Extension is what a kubeconfig's cluster says beyond its server.
type Extension struct {
	// Version is 1 if left out. A later version may only add fields, so that
	// programs of different releases can share a kubeconfig.
	Version int `json:"version,omitempty"`
	// AlternateServers rank equally with the cluster's server.
	AlternateServers []string `json:"alternateServers,omitempty"`
	// XDSBootstrap is a path, relative to the kubeconfig file.
	XDSBootstrap string `json:"xdsBootstrap,omitempty"`
	// Disabled keeps every request on the cluster's own server, whatever else is configured.
	Disabled bool `json:"disabled,omitempty"`
}

// Resolved is a kubeconfig with a cluster chosen.
type Resolved struct {
	Config *rest.Config
	Extension
	// ClusterName and Cluster are the entry that Config came from. Cluster is
	// nil in a pod with no kubeconfig, and if Overridden.
	ClusterName string
	Cluster     *clientcmdapi.Cluster
	// Overridden means that --server named the server. Of a client config that Load did not
	// make, that is known only if no cluster has that server.
	Overridden bool

	userName string
	user     clientcmdapi.AuthInfo
}

// Alone reports whether the user wants the config's own server, and no others that are found.
func (r Resolved) Alone() bool { return r.Overridden || r.Disabled }

// Servers returns the cluster's server and its alternates, or nil if it has no alternates.
func (r Resolved) Servers() []string {
	if len(r.AlternateServers) == 0 {
		return nil
	}
	return append([]string{r.Config.Host}, r.AlternateServers...)
}

// Load returns the kubeconfig that kubectl would use. The path may be empty.
func Load(path string, overrides *clientcmd.ConfigOverrides) clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = path
	return loaded{clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides), overrides}
}

type deferred = clientcmd.ClientConfig

// loaded shows the overrides that client-go's loader hides. Without them, entries that share a server cannot be told apart.
type loaded struct {
	deferred
	overrides *clientcmd.ConfigOverrides
}

// MergedRawConfig applies only the overrides that choose among the entries.
func (l loaded) MergedRawConfig() (clientcmdapi.Config, error) {
	raw, err := l.RawConfig()
	merged := raw.DeepCopy()
	merged.CurrentContext = cmp.Or(l.overrides.CurrentContext, raw.CurrentContext)
	if context := merged.Contexts[merged.CurrentContext]; context != nil {
		context.Cluster, context.AuthInfo = cmp.Or(l.overrides.Context.Cluster, context.Cluster), cmp.Or(l.overrides.Context.AuthInfo, context.AuthInfo)
	}
	return *merged, err
}

// Resolve returns the client config's choice of cluster, with its extension.
func Resolve(clientConfig clientcmd.ClientConfig) (Resolved, error) {
	config, err := clientConfig.ClientConfig()
	if err != nil {
		return Resolved{}, explain(err, clientConfig)
	}
	if l, is := clientConfig.(loaded); is && l.overrides.ClusterInfo.Server != "" {
		return Resolved{Config: config, Overridden: true}, nil
	}
	r := Resolved{Config: config}
	if r.ClusterName, r.Cluster, err = chosenCluster(clientConfig, config); err != nil || r.Cluster == nil {
		return r, err
	}
	if !sameServer(r.Cluster, config) {
		return Resolved{Config: config, Overridden: true}, nil
	}
	config.Host = strings.TrimSpace(config.Host)
	r.userName, r.user = chosenUser(clientConfig)
	where := fmt.Sprintf("kubeconfig %s: cluster %q", r.Cluster.LocationOfOrigin, r.ClusterName)
	if _, err := address.ParseServer(config.Host); err != nil {
		return Resolved{}, fmt.Errorf("%s: server: %w", where, err)
	}
	if r.Extension, err = extensionOf(r.Cluster); err != nil {
		return Resolved{}, fmt.Errorf("%s: extension %q: %w", where, ExtensionName, err)
	}
	if r.Disabled {
		r.AlternateServers, r.XDSBootstrap = nil, ""
	}
	return r, nil
}

// chosenCluster finds the entry that the flags and the context selected.
func chosenCluster(clientConfig clientcmd.ClientConfig, config *rest.Config) (string, *clientcmdapi.Cluster, error) {
	raw, err := clientConfig.RawConfig()
	if err != nil {
		return "", nil, err
	}
	var name string
	if context := raw.Contexts[raw.CurrentContext]; context != nil {
		name = context.Cluster
	}
	if overriding, is := clientConfig.(clientcmd.OverridingClientConfig); is {
		if merged, err := overriding.MergedRawConfig(); err == nil && merged.Contexts[merged.CurrentContext] != nil {
			name = merged.Contexts[merged.CurrentContext].Cluster
		}
	} else {
		// Wrappers hide their overrides, so only the config tells which entry it was.
		current := name
		for _, other := range slices.Sorted(maps.Keys(raw.Clusters)) {
			if fit(raw.Clusters[other], config, other == current) > fit(raw.Clusters[name], config, name == current) {
				name = other
			}
		}
	}
	return name, raw.Clusters[name], nil
}

// fit ranks the entries that a config may have come from. Of two that it fits equally, a disabled one is the safe guess.
func fit(cluster *clientcmdapi.Cluster, config *rest.Config, current bool) (rank int) {
	if !sameServer(cluster, config) {
		return 0
	}
	extension, _ := extensionOf(cluster)
	sameCA := cluster.CertificateAuthority == config.CAFile && bytes.Equal(cluster.CertificateAuthorityData, config.CAData)
	for _, has := range []bool{true, cluster.TLSServerName == config.ServerName, sameCA, extension.Disabled, current} {
		if rank *= 2; has {
			rank++
		}
	}
	return rank
}

func sameServer(cluster *clientcmdapi.Cluster, config *rest.Config) bool {
	return cluster != nil && cluster.Server == config.Host
}

func isOurs(name string) bool { return strings.EqualFold(strings.TrimSpace(name), ExtensionName) }

func extensionOf(cluster *clientcmdapi.Cluster) (Extension, error) {
	var e Extension
	for name, object := range cluster.Extensions {
		if !isOurs(name) {
			continue
		}
		text, err := json.Marshal(object)
		if err == nil {
			err = textfile.Decode(text, &e, false)
		}
		if err == nil && e.Version <= 1 {
			// This release knows all of its fields, so any other is a slip.
			err = textfile.Decode(text, &e, true)
		}
		if err != nil {
			return e, fmt.Errorf("%w; the fields are alternateServers, xdsBootstrap and disabled", err)
		}
	}
	for i, server := range e.AlternateServers {
		if _, err := address.ParseServer(server); err != nil {
			return e, fmt.Errorf("alternateServers[%d]: %w", i, err)
		}
	}
	e.XDSBootstrap = textfile.Beside(cluster.LocationOfOrigin, strings.TrimSpace(e.XDSBootstrap))
	return e, nil
}

func explain(err error, clientConfig clientcmd.ClientConfig) error {
	var files string
	if access := clientConfig.ConfigAccess(); access != nil {
		files = cmp.Or(access.GetExplicitFile(), strings.Join(access.GetLoadingPrecedence(), ", "))
	}
	if clientcmd.IsEmptyConfig(err) {
		return fmt.Errorf("no cluster is configured in %s: name a kubeconfig that has a current-context, with --kubeconfig or KUBECONFIG",
			cmp.Or(files, "the kubeconfig"))
	}
	return fmt.Errorf("kubeconfig %s: %w", files, err)
}

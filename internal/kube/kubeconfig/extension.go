// Package kubeconfig loads kubeconfigs, and reads and writes their apilb extension.
package kubeconfig

import (
	"cmp"
	"encoding/json"
	"fmt"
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
}

// Resolved is a kubeconfig with a cluster chosen.
type Resolved struct {
	Config *rest.Config
	Extension
	// ClusterName and Cluster are the entry that Config came from. Cluster is
	// nil in a pod with no kubeconfig, and if Overridden.
	ClusterName string
	Cluster     *clientcmdapi.Cluster
	// Overridden means that --server named another server than the cluster's.
	Overridden bool

	userName string
	user     clientcmdapi.AuthInfo
}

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
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
}

// Resolve returns the client config's choice of cluster, with its extension.
func Resolve(clientConfig clientcmd.ClientConfig) (Resolved, error) {
	config, err := clientConfig.ClientConfig()
	if err != nil {
		return Resolved{}, explain(err, clientConfig)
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
	} else if !sameServer(raw.Clusters[name], config) {
		// Wrappers hide their overrides, so only the server tells which entry it was.
		for other, cluster := range raw.Clusters {
			if sameServer(cluster, config) && (!sameServer(raw.Clusters[name], config) || other < name) {
				name = other
			}
		}
	}
	return name, raw.Clusters[name], nil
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
			return e, fmt.Errorf("%w; the fields are alternateServers and xdsBootstrap", err)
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

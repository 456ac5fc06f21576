package cmdline

import (
	"context"
	"errors"
	"io"

	"github.com/spf13/pflag"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/nodeproxy"
	"github.com/apilb/apilb/internal/nodeproxy/reader"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	"github.com/apilb/apilb/internal/program/logging"
	"github.com/apilb/apilb/internal/program/process"
)

// The proxy's help. The example is of its flags.
const (
	ProxyHelp = "Pass TLS connections through to healthy apiservers.\n\n" +
		"With --serving-dir, also read the requests of callers that come to --reading-listen, or ask for the TLS name " + servingca.Name + ", and give them the promises of clientlb. " +
		"apilb kubeconfig --sidecar-ca writes their kubeconfigs.\n\n" +
		"A socket from systemd takes the place of --listen, and keeps callers waiting while the proxy restarts. A second takes the place of --reading-listen.\n\n" +
		"apilb-proxy and apilb proxy take the same flags and do the same work. apilb-proxy needs less memory."
	ProxyExample = "--xds-server 127.0.0.1:18000 --listen 127.0.0.1:7445 --id node-7 --state-file /var/lib/apilb/proxy.json"
)

// Proxy is the command line of apilb-proxy, and of apilb proxy.
type Proxy struct {
	flags   *pflag.FlagSet
	sidecar Sidecar
	logging logging.Options
	config  nodeproxy.Config
}

// AddFlags adds all of the proxy's flags.
func (o *Proxy) AddFlags(flags *pflag.FlagSet) {
	o.flags = flags
	o.sidecar.AddFlags(flags)
	AddAddressMap(flags, &o.config.AddressMap)
	flags.StringVar(&o.config.StateFile, "state-file", "", "File in which to keep the endpoints, to start from after a reboot. Defaults to one in the user's cache folder.")
	address.ListenVar(flags, &o.config.MetricsAddress, "metrics-bind-address", "", "Address for /metrics, /livez and /readyz, in plaintext and with no credentials. Off by default.")
	flags.DurationVar(&o.config.Rebalance, "rebalance-period", 0,
		"Time over which passed connections are closed, to return to the preferred server. That ends their exec sessions, and may cut a write. 0 leaves them where they are.")
	address.ListenVar(flags, &o.config.PodListen, "pod-listen", "", "A second address, for the node's pods. Its connections are only passed through, and have limits of their own. Off by default.")
	flags.IntVar(&o.config.PodLimits.Total, "pod-max-connections", 2048, "Most connections on --pod-listen. Further ones are reset. They never take more than half of the proxy's files.")
	flags.IntVar(&o.config.PodLimits.PerSource, "pod-max-connections-per-address", 256, "Most connections on --pod-listen from one IP address. Pods on the host's network share one.")
	flags.StringVar(&o.config.ServingDir, "serving-dir", "", "Folder in which the proxy keeps its own CA, as ca.crt. Turns on reading requests, and needs --certificate-authority.")
	address.ListenVar(flags, &o.config.ReadingListen, "reading-listen", "",
		"Loopback address on which every caller is read, with no TLS name. Defaults to one that is chosen once and kept in --serving-dir: 127.0.0.1:17445 for the default --listen.")
	flags.StringVar(&o.config.TrustBundle, "trust-bundle", "", "File to keep filled with the proxy's CA and the cluster's, for in-cluster config to read as its ca.crt. Every user can read it.")
	flags.StringVar(&o.config.ServiceAccountDir, "service-account-dir", "",
		"For a sidecar: the pod's ServiceAccount folder. Its token and other files are kept copied beside --trust-bundle, where every user can read them, for the pod's containers to mount.")
	flags.StringArrayVar(&o.config.Identities, "identity", nil, "Kubeconfig of a caller that has a client certificate, which is then used for that caller alone. May be repeated.")
	flags.IntVar(&o.config.MaxCallers, "max-callers", reader.DefaultMaxCallers,
		"Most tokens whose requests are read. One keeps its place for a minute after its last request, and further ones get 429. An --identity needs no place.")
	o.config.NeverOlderFor = []string{"kube-controller-manager", "kube-scheduler"}
	address.ListVar(flags, &o.config.NeverOlderFor, "never-older-for",
		"Programs whose requests, when read, never go to an apiserver of an older minor version than their User-Agent gives. "+
			"A kubelet, named or not, prefers those that are as new as itself, and uses an older one while none of them is healthy.")
	o.logging.AddFlags(flags)
}

// Run serves until ctx ends or a signal comes. The flags must have been parsed.
func (o *Proxy) Run(ctx context.Context, logTo io.Writer) error {
	config := o.config
	if config.ServingDir == "" && (len(config.Identities) > 0 || config.ReadingListen != "" || config.TrustBundle != "" || o.flags.Changed("never-older-for")) {
		return errors.New("--reading-listen, --trust-bundle, --identity and --never-older-for apply only to requests that the proxy reads: add --serving-dir")
	}
	if config.ServiceAccountDir != "" && config.TrustBundle == "" {
		return errors.New("--service-account-dir is copied to the folder of --trust-bundle: add that")
	}
	if min(config.PodLimits.Total, config.PodLimits.PerSource, config.MaxCallers) < 1 {
		return errors.New("--max-callers, --pod-max-connections and --pod-max-connections-per-address must each be at least 1")
	}
	var logErr, xdsErr, seedsErr error
	config.Log, logErr = o.logging.New(logTo)
	config.XDS, xdsErr = o.sidecar.XDS.Describe()
	config.Seeds, seedsErr = o.sidecar.Seeds()
	if err := errors.Join(logErr, xdsErr, seedsErr); err != nil {
		return err
	}
	config.Listen, config.CAFile = o.sidecar.Listen, o.sidecar.CAFile
	config.Client, config.Affinity = o.sidecar.Identity.Client, o.sidecar.Identity.Affinity
	process.CollectEarly()
	process.UseOneCore()
	return nodeproxy.Run(process.UntilSignal(ctx), config)
}

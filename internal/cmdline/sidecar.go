package cmdline

import (
	"fmt"

	"github.com/spf13/pflag"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/balancer"
)

// Sidecar is the flags that Envoy and the proxy share.
type Sidecar struct {
	XDS      XDS
	Listen   string
	Identity xdsnode.Identity
	CAFile   string
	seeds    []string
}

// AddFlags adds them.
func (f *Sidecar) AddFlags(flags *pflag.FlagSet) {
	f.XDS.AddFlags(flags)
	address.ListenVar(flags, &f.Listen, "listen", "127.0.0.1:7445", "Address on which to accept clients.")
	flags.StringVar(&f.Identity.ID, "id", "", "Affinity key, different for each sidecar. Defaults to the host name and the program's name.")
	flags.StringVar(&f.Identity.Client.Node, "node", "", "This machine's Kubernetes node, for local affinity. Defaults to $APILB_NODE, then $NODE_NAME.")
	flags.StringVar(&f.Identity.Zone, "zone", "", "This machine's zone, for local affinity. Defaults to $APILB_ZONE.")
	flags.Var(&f.Identity.Affinity, "apiserver-affinity", "One of "+balancer.AffinityChoices()+", where resource acts as client. Defaults to what the control plane says.")
	address.ListVar(flags, &f.seeds, "apiserver-endpoints", "Apiservers to use when no control plane has named any.")
	flags.StringVar(&f.CAFile, "certificate-authority", "", "The cluster's CA. With it, the sidecar's own checks ask /readyz, and see a server that has lost etcd.")
}

// Seeds parses --apiserver-endpoints.
func (f *Sidecar) Seeds() ([]address.Server, error) {
	servers, err := address.ParseAlternates(address.Server{}, f.seeds)
	for _, s := range servers {
		if s.Scheme != "https" || s.Prefix != "" {
			err = fmt.Errorf("%s: a sidecar passes TLS through, so a server must be https, with no path", s)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("--apiserver-endpoints: %w", err)
	}
	return servers, nil
}

package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/xds/xdsnode"
	"github.com/apilb/apilb/pkg/balancer"
)

// sidecarFlags are those that Envoy and the proxy share.
type sidecarFlags struct {
	xds      xdsFlags
	listen   string
	identity xdsnode.Identity
	seeds    []string
	caFile   string
}

func (f *sidecarFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	f.xds.add(flags)
	address.ListenVar(flags, &f.listen, "listen", "127.0.0.1:7445", "Address on which to accept clients.")
	flags.StringVar(&f.identity.ID, "id", "", "Affinity key, different for each sidecar. Defaults to the host name and the program's name.")
	flags.StringVar(&f.identity.Client.Node, "node", "", "This machine's Kubernetes node, for local affinity. Defaults to $APILB_NODE, then $NODE_NAME.")
	flags.StringVar(&f.identity.Zone, "zone", "", "This machine's zone, for local affinity. Defaults to $APILB_ZONE.")
	flags.Var(&f.identity.Affinity, "apiserver-affinity", "One of "+balancer.AffinityChoices()+", where resource acts as client. Defaults to what the control plane says.")
	address.ListVar(flags, &f.seeds, "apiserver-endpoints", "Apiservers to use when no control plane has named any.")
	flags.StringVar(&f.caFile, "certificate-authority", "", "The cluster's CA. With it, the sidecar's own checks ask /readyz, and see a server that has lost etcd.")
	complete(cmd, "apiserver-affinity", balancer.AffinityChoices())
}

func (f *sidecarFlags) parseSeeds() ([]address.Server, error) {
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

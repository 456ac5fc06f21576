package cli

import (
	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/cmdline"
	"github.com/apilb/apilb/pkg/balancer"
)

func proxyCommand() *cobra.Command {
	var proxy cmdline.Proxy
	cmd := &cobra.Command{
		Use:     "proxy",
		Short:   "Lead a node's programs to healthy apiservers",
		Long:    cmdline.ProxyHelp,
		Example: "  apilb proxy " + cmdline.ProxyExample,
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return proxy.Run(cmd.Context(), cmd.ErrOrStderr()) },
	}
	proxy.AddFlags(cmd.Flags())
	complete(cmd, "apiserver-affinity", balancer.AffinityChoices())
	return cmd
}

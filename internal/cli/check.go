package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/cli/check"
)

type checkOptions struct {
	cluster clusterFlags
	checker check.Checker
	output  string
}

func checkCommand() *cobra.Command {
	var o checkOptions
	cannotRun := func(err error) error { return exitError{2, err} }
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Find what will go wrong before it does",
		Long: "Check the apiservers' addresses and certificates from this machine, whether they are alike, the permissions that xds-server needs, the policy, and xds-server itself. " +
			"To check xds-server's own permissions, use its kubeconfig, or --as.\n\n" +
			"The exit code is 0 if nothing failed, 1 if something did, and 2 if the checks could not run.",
		Example: "  apilb check --as system:serviceaccount:apilb-system:xds-server",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			results, err := o.run(cmd)
			if err != nil {
				return cannotRun(err)
			}
			if slices.ContainsFunc(results, func(r check.Result) bool { return r.Outcome == check.Fail }) {
				return exitError{code: 1}
			}
			return nil
		},
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return cannotRun(err) })
	o.cluster.add(cmd.Flags())
	addNamespace(cmd.Flags(), &o.checker.Namespace)
	cmd.Flags().StringVarP(&o.output, "output", "o", "", "Output format: json or yaml.")
	complete(cmd, "output", "json, yaml")
	return cmd
}

func (o *checkOptions) run(cmd *cobra.Command) ([]check.Result, error) {
	c := &o.checker
	output, outputErr := parseOutput(o.output, "text", "json", "yaml")
	resolved, configErr := o.cluster.resolve()
	_ = o.cluster.followBootstrap() // Its error is configErr.
	var xdsErr error
	c.XDS, xdsErr = o.cluster.xds.Config()
	if err := errors.Join(outputErr, configErr, xdsErr); err != nil {
		return nil, err
	}
	client, lb, err := o.cluster.open(cmd)
	if err != nil {
		return nil, err
	}
	defer lb.Close()
	c.Client, c.Config, c.AddressMap, c.Permit = client, resolved.Config, o.cluster.addressMap, lb.Permit
	results := c.Run(cmd.Context())

	if output != "text" {
		text, _ := json.Marshal(map[string][]check.Result{"checks": results}) // Plain fields cannot fail.
		return results, printDocument(cmd.OutOrStdout(), text, output)
	}
	for _, r := range results {
		fmt.Fprintf(cmd.OutOrStdout(), "[%s] %s\n", r.Outcome, printable(r.Name))
		if r.Outcome != check.Pass {
			fmt.Fprintf(cmd.OutOrStdout(), "       cause:  %s\n       remedy: %s\n", printable(r.Cause), printable(r.Remedy))
		}
	}
	return results, nil
}

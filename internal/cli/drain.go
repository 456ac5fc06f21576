package cli

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/cli/maintain"
	"github.com/apilb/apilb/internal/kube/policy"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// waitFlags are those of a command that waits on xds-server's word.
type waitFlags struct {
	timeout           time.Duration
	ignoreUnreachable bool
}

func (f *waitFlags) add(cmd *cobra.Command, timeoutUsage string) {
	cmd.Flags().BoolVar(&f.ignoreUnreachable, "ignore-unreachable", false, "Let a wait end though a replica of xds-server cannot be asked.")
	cmd.Flags().DurationVar(&f.timeout, "timeout", 5*time.Minute, timeoutUsage)
}

func (f *waitFlags) waiter(cmd *cobra.Command, e *editor) maintain.Waiter {
	return maintain.Waiter{
		Ask:     func(ctx context.Context) (fleet.View, error) { return e.askFor(ctx, math.MaxUint32) },
		Timeout: f.timeout, IgnoreUnreachable: f.ignoreUnreachable,
		Report: func(server, progress string) { cmd.PrintErrf("%s: %s\n", server, printable(progress)) },
	}
}

// needXDS is for a command that will wait. What xds-server said is kept for the edit.
func (e *editor) needXDS(ctx context.Context) error {
	view, err := e.ask(ctx)
	if err != nil {
		return fmt.Errorf("--wait needs xds-server's reports, so nothing was changed: %w", err)
	}
	e.known = view.Status
	return nil
}

func drainCommand() *cobra.Command {
	var e editor
	var waiting waitFlags
	var force, wait bool
	var reason string
	cmd := &cobra.Command{
		Use:     "drain SERVER",
		Short:   "Move balanced requests and watches off an apiserver",
		Long:    "Move balanced requests and watches off an apiserver, until it is undrained.\n\n" + serverHelp,
		Example: "  apilb drain 10.0.0.1 --wait --reason 'a new disk'",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checkReason(reason); err != nil {
				return err
			}
			if wait {
				if err := e.needXDS(cmd.Context()); err != nil {
					return err
				}
			}
			var left []string
			// This runs again if another edit came first, so that two drains cannot take the last two servers.
			name, err := e.edit(cmd, args[0], func(p *policy.Policy, key string, _ *apilbv1.ServerStatus, all []*apilbv1.ServerStatus) error {
				// A drain that is repeated, as to wait for it, keeps its record.
				if record, found := p.Records.Drains[key]; !found || record.Roll || reason != "" {
					p.Drain(key, policy.Drain{Owner: operator(), Reason: reason})
				}
				if left = maintain.ServingUnder(p, all); len(left) == 0 && !force {
					return fmt.Errorf("draining %s would leave no healthy apiserver: undrain or mend another first, or add --force", key)
				}
				return nil
			})
			if err != nil {
				return err
			}
			if len(left) == 1 {
				cmd.PrintErrf("warning: only %s is left serving, with no spare\n", left[0])
			}
			if !wait {
				fmt.Fprintln(cmd.OutOrStdout(), name, "draining")
				return nil
			}
			if err := waiting.waiter(cmd, &e).Empty(cmd.Context(), name); err != nil {
				return fmt.Errorf("%s; it stays draining", printable(err.Error()))
			}
			fmt.Fprintln(cmd.OutOrStdout(), name, "drained")
			return nil
		},
	}
	e.add(cmd)
	waiting.add(cmd, "How long --wait waits.")
	cmd.Flags().StringVar(&reason, "reason", "", "Why the server is drained. It is recorded with your user and host name, for others to see.")
	cmd.Flags().BoolVar(&force, "force", false, "Drain even the last healthy server.")
	cmd.Flags().BoolVar(&wait, "wait", false, "Show progress until clients report nothing left on the server.")
	return cmd
}

// undrain also reports whether the server is healthy.
func (e *editor) undrain(cmd *cobra.Command, server string) (name string, healthy bool, err error) {
	var owner, reason string
	name, err = e.edit(cmd, server, func(p *policy.Policy, key string, server *apilbv1.ServerStatus, _ []*apilbv1.ServerStatus) error {
		owner, reason = p.DrainOf(key, server.GetNode())
		p.Undrain(policy.Keys(key, server.GetNode())...)
		healthy = server.GetHealth() == apilbv1.Health_HEALTH_HEALTHY
		return nil
	})
	if err == nil && owner != "" && owner != operator() {
		cmd.PrintErrf("%s: was %s\n", name, printable(maintain.DescribeDrain(owner, reason)))
	}
	return name, healthy, err
}

func undrainCommand() *cobra.Command {
	var e editor
	var waiting waitFlags
	var wait bool
	cmd := &cobra.Command{
		Use:     "undrain SERVER",
		Short:   "Let a drained apiserver take load again",
		Long:    "Let a drained apiserver take load again, with slow start.\n\n" + serverHelp,
		Example: "  apilb undrain 10.0.0.1 --wait",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if wait {
				if err := e.needXDS(cmd.Context()); err != nil {
					return err
				}
			}
			name, healthy, err := e.undrain(cmd, args[0])
			if err != nil {
				return err
			}
			if wait {
				if err := waiting.waiter(cmd, &e).Serving(cmd.Context(), name); err != nil {
					return fmt.Errorf("%s; it is undrained, and will take load once it is healthy", printable(err.Error()))
				}
			} else if !healthy {
				cmd.PrintErrf("warning: %s is not a healthy member yet, so it takes no load; --wait waits until it does\n", name)
			}
			fmt.Fprintln(cmd.OutOrStdout(), name, "undrained")
			return nil
		},
	}
	e.add(cmd)
	waiting.add(cmd, "How long --wait waits.")
	cmd.Flags().BoolVar(&wait, "wait", false, "Show progress until the server is healthy and serving.")
	return cmd
}

package cli

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/kube/policy"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

func drainCommand() *cobra.Command {
	var e editor
	var force, wait, ignoreUnreachable bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:     "drain SERVER",
		Short:   "Move balanced requests and watches off an apiserver",
		Long:    "Move balanced requests and watches off an apiserver, until it is undrained.\n\n" + serverHelp,
		Example: "  apilb drain 10.0.0.1 --wait",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if wait {
				if _, err := e.ask(cmd.Context()); err != nil {
					return fmt.Errorf("--wait needs xds-server's load reports, so nothing was changed: %w", err)
				}
			}
			name, err := e.edit(cmd, args[0], func(p *policy.Policy, key string, _ *apilbv1.ServerStatus, all []*apilbv1.ServerStatus) error {
				entry := p.Servers[key]
				entry.Drain = true
				p.Servers[key] = entry
				// This runs again if another edit came first, so two drains cannot take the last two servers.
				if !force && !slices.ContainsFunc(all, func(s *apilbv1.ServerStatus) bool {
					_, drained := p.For(s.GetName(), s.GetNode())
					return !drained && s.GetHealth() == apilbv1.Health_HEALTH_HEALTHY
				}) {
					return fmt.Errorf("draining %s would leave no healthy apiserver: undrain or mend another first, or add --force", key)
				}
				return nil
			})
			if err != nil {
				return err
			}
			if !wait {
				fmt.Fprintln(cmd.OutOrStdout(), name, "draining")
				return nil
			}
			return e.awaitEmpty(cmd, name, timeout, ignoreUnreachable)
		},
	}
	e.add(cmd)
	cmd.Flags().BoolVar(&force, "force", false, "Drain even the last healthy server.")
	cmd.Flags().BoolVar(&ignoreUnreachable, "ignore-unreachable", false, "Let --wait end though a replica cannot be asked about its clients.")
	cmd.Flags().BoolVar(&wait, "wait", false, "Show progress until clients report nothing left on the server.")
	cmd.Flags().DurationVar(&timeout, "timeout", 5*time.Minute, "How long --wait waits.")
	return cmd
}

func (e *editor) awaitEmpty(cmd *cobra.Command, name string, timeout time.Duration, ignoreUnreachable bool) error {
	// Load reports lag, and a client that has just come may not have sent one.
	const calmPolls = 3
	var shown string
	for calm, deadline := 0, time.Now().Add(timeout); calm < calmPolls; time.Sleep(time.Second) {
		view, err := e.ask(cmd.Context())
		progress, empty := drainProgress(view, name)
		if err != nil {
			progress, empty = err.Error(), false
		}
		// A replica that cannot be asked may have clients that are still there.
		empty = empty && (ignoreUnreachable || len(view.Unreached) == 0)
		if calm++; !empty {
			calm = 0
		}
		if progress != shown {
			shown = progress
			cmd.PrintErrf("%s: %s\n", name, printable(progress))
		}
		if !empty && time.Now().After(deadline) {
			return fmt.Errorf("%s is not empty after %v, and stays draining. Envoy sidecars keep open connections, "+
				"and a watch stays while no other server can resume it", name, timeout)
		}
	}
	fmt.Fprintln(cmd.OutOrStdout(), name, "drained")
	return nil
}

func drainProgress(view fleet.View, name string) (progress string, empty bool) {
	for _, replica := range view.Replicas {
		if s := fleet.Find(replica.GetServers(), name); s != nil && !s.GetDraining() {
			return strings.TrimSpace("waiting for every xds-server to read the policy " + replica.GetPolicyError()), false
		}
	}
	s := fleet.Find(view.Status.GetServers(), name)
	progress = fmt.Sprintf("%.1f requests/s, %d in flight, %d watches and connections", s.GetRequestRate(), s.GetRequestsInFlight(), s.GetOpenStreams())
	if len(view.Unreached) > 0 {
		progress += fmt.Sprintf("; unknown for %v (--ignore-unreachable does not wait for it)", view.Unreached[0])
	}
	return progress, s.GetRequestRate() == 0 && s.GetRequestsInFlight()+s.GetOpenStreams() == 0
}

func undrainCommand() *cobra.Command {
	var e editor
	cmd := &cobra.Command{
		Use:   "undrain SERVER",
		Short: "Let a drained apiserver take load again",
		Long:  "Let a drained apiserver take load again, with slow start.\n\n" + serverHelp,
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			name, err := e.edit(cmd, args[0], func(p *policy.Policy, key string, server *apilbv1.ServerStatus, _ []*apilbv1.ServerStatus) error {
				for _, key := range policy.Keys(key, server.GetNode()) {
					p.Servers[key] = policy.Server{Weight: p.Servers[key].Weight}
				}
				return nil
			})
			if err == nil {
				fmt.Fprintln(cmd.OutOrStdout(), name, "undrained")
			}
			return err
		},
	}
	e.add(cmd)
	return cmd
}

func drainCommands() []*cobra.Command { return []*cobra.Command{drainCommand(), undrainCommand()} }

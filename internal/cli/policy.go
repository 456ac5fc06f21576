package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/internal/discovery"
	"github.com/apilb/apilb/internal/fleet"
	"github.com/apilb/apilb/internal/policy"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const serverHelp = "SERVER is an apiserver's advertised address, its host alone, or its node's name."

// editor changes what the policy says of one server.
type editor struct {
	cluster   clusterFlags
	xds       xdsFlags
	namespace string
}

func (e *editor) add(cmd *cobra.Command) {
	e.cluster.add(cmd.Flags())
	e.xds.add(cmd.Flags())
	addNamespace(cmd.Flags(), &e.namespace)
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		var names []string
		if view, err := e.ask(cmd.Context()); err == nil && len(args) == 0 {
			for _, s := range view.Status.GetServers() {
				names = append(names, s.GetName())
			}
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

func (e *editor) ask(ctx context.Context) (fleet.View, error) {
	config, err := e.xds.config()
	if err != nil {
		return fleet.View{}, err
	}
	return fleet.Ask(ctx, config, 0)
}

// servers asks xds-server, or else takes the EndpointSlice's members for healthy.
func (e *editor) servers(cmd *cobra.Command, client kubernetes.Interface) ([]*apilbv1.ServerStatus, error) {
	view, askErr := e.ask(cmd.Context())
	if askErr == nil {
		return view.Status.GetServers(), nil
	}
	slice, err := client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).Get(cmd.Context(), discovery.SliceName, metav1.GetOptions{})
	if err != nil {
		return nil, errors.Join(askErr, err)
	}
	cmd.PrintErrln("warning: going by the EndpointSlice, which is slow to drop a dead server, because", askErr)
	var servers []*apilbv1.ServerStatus
	for _, m := range discovery.FromSlice(slice) {
		servers = append(servers, &apilbv1.ServerStatus{Name: m.Address, Node: m.Node, Health: apilbv1.Health_HEALTH_HEALTHY})
	}
	return servers, nil
}

// change is one command's edit. The server is nil if the key names only an entry in the policy.
type change func(p *policy.Policy, key string, server *apilbv1.ServerStatus, all []*apilbv1.ServerStatus) error

// edit finds the server that the user means, changes the policy, and returns the server's key.
func (e *editor) edit(cmd *cobra.Command, text string, apply change) (string, error) {
	key, err := policy.ParseServer(text)
	if err != nil {
		return "", fmt.Errorf("%w. %s", err, serverHelp)
	}
	client, disconnect, err := e.cluster.connect(cmd)
	if err != nil {
		return "", err
	}
	defer disconnect()
	all, err := e.servers(cmd, client)
	if err != nil {
		return "", err
	}
	var names []string
	var server *apilbv1.ServerStatus
	for _, s := range all {
		names = append(names, s.GetName())
		if slices.Contains(slices.Concat(policy.Keys(s.GetName(), s.GetNode()), policy.Keys(s.GetAddress(), "")), key) {
			if server != nil {
				return "", fmt.Errorf("%q names both %s and %s: give the whole address", text, server.GetName(), s.GetName())
			}
			server = s
		}
	}
	if server != nil {
		key = server.GetName()
	}
	return key, policy.Edit(cmd.Context(), client, e.namespace, func(p *policy.Policy) error {
		// A drained server may be down, and then only the policy knows of it.
		if _, listed := p.Servers[key]; server == nil && !listed {
			for entry := range p.Servers {
				if slices.Contains(policy.Keys(entry, ""), key) {
					return apply(p, entry, nil, all)
				}
			}
			return fmt.Errorf("no apiserver is known as %q; the servers are %s", text, strings.Join(names, ", "))
		}
		return apply(p, key, server, all)
	})
}

func drainCommand() *cobra.Command {
	var e editor
	var force, wait bool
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
			return e.awaitEmpty(cmd, name, timeout, force)
		},
	}
	e.add(cmd)
	cmd.Flags().BoolVar(&force, "force", false, "Drain even the last healthy server, and do not wait for replicas that cannot be asked.")
	cmd.Flags().BoolVar(&wait, "wait", false, "Show progress until clients report nothing left on the server.")
	cmd.Flags().DurationVar(&timeout, "timeout", 5*time.Minute, "How long --wait waits.")
	return cmd
}

func (e *editor) awaitEmpty(cmd *cobra.Command, name string, timeout time.Duration, force bool) error {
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
		empty = empty && (force || len(view.Unreached) == 0)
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
		progress += fmt.Sprintf("; unknown for %v (--force does not wait for it)", view.Unreached[0])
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

func weightCommand() *cobra.Command {
	var e editor
	cmd := &cobra.Command{
		Use:   "weight SERVER N",
		Short: "Set an apiserver's share of the load",
		Long: fmt.Sprintf("Set an apiserver's share of the load, relative to the others. N is from 1 to %d, and a server that was given none has %d.\n\n%s",
			policy.MaxWeight, policy.DefaultWeight, serverHelp),
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			weight, err := strconv.Atoi(strings.TrimSpace(args[1]))
			if err != nil {
				return fmt.Errorf("weight %q is not a whole number from 1 to %d", args[1], policy.MaxWeight)
			}
			if err := policy.CheckWeight(weight); err != nil {
				return err
			}
			name, err := e.edit(cmd, args[0], func(p *policy.Policy, key string, _ *apilbv1.ServerStatus, _ []*apilbv1.ServerStatus) error {
				p.Servers[key] = policy.Server{Weight: &weight, Drain: p.Servers[key].Drain}
				return nil
			})
			if err == nil {
				fmt.Fprintf(cmd.OutOrStdout(), "%s weight %d (the default is %d)\n", name, weight, policy.DefaultWeight)
			}
			return err
		},
	}
	e.add(cmd)
	return cmd
}

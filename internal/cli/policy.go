package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/discovery"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const serverHelp = "SERVER is an apiserver's advertised address, its host alone, or its node's name."

var errNoneFound = errors.New("xds-server has not found the apiservers yet; see its log")

// editor changes what the policy says of one server.
type editor struct {
	cluster   clusterFlags
	namespace string
	// known, if set, is what xds-server has just said. It saves the next edit from asking again.
	known *apilbv1.GetStatusResponse
}

func (e *editor) add(cmd *cobra.Command) {
	e.cluster.add(cmd.Flags())
	addNamespace(cmd.Flags(), &e.namespace)
	cmd.ValidArgsFunction = e.offer(allServers)
}

// offer completes a command's first argument with the names of some servers.
func (e *editor) offer(servers func(*apilbv1.GetStatusResponse) []*apilbv1.ServerStatus) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		if view, err := e.ask(cmd.Context()); err == nil && len(args) == 0 {
			return serversCalled(servers(view.Status), ""), cobra.ShellCompDirectiveNoFileComp
		}
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
}

func (e *editor) ask(ctx context.Context) (fleet.View, error) { return e.askFor(ctx, 0) }

func (e *editor) askFor(ctx context.Context, clients uint32) (fleet.View, error) {
	config, err := e.cluster.xdsServers()
	if err != nil {
		return fleet.View{}, err
	}
	return fleet.Ask(ctx, config, clients)
}

// servers asks xds-server, or else takes the EndpointSlice's members for healthy.
func (e *editor) servers(cmd *cobra.Command, client kubernetes.Interface) ([]*apilbv1.ServerStatus, error) {
	if known := e.known; len(known.GetServers()) > 0 {
		e.known = nil
		return allServers(known), nil
	}
	view, askErr := e.ask(cmd.Context())
	if askErr == nil && len(view.Status.GetServers()) > 0 {
		return allServers(view.Status), nil
	}
	askErr = cmp.Or(askErr, errNoneFound)
	members, err := discovery.Published(cmd.Context(), client)
	if err != nil {
		return nil, errors.Join(askErr, kube.Diagnose(err))
	}
	cmd.PrintErrln("warning: going by the EndpointSlice, which is slow to drop a dead server, because", askErr)
	var servers []*apilbv1.ServerStatus
	for _, m := range members {
		servers = append(servers, &apilbv1.ServerStatus{Name: m.Address, Node: m.Node, Health: apilbv1.Health_HEALTH_HEALTHY})
	}
	return servers, nil
}

// change is one command's edit. The server is nil if the key names only an entry in the policy.
type change func(p *policy.Policy, key string, server *apilbv1.ServerStatus, all []*apilbv1.ServerStatus) error

// serversCalled returns the names of the servers that a key stands for. The empty key stands for all.
func serversCalled(servers []*apilbv1.ServerStatus, key string) []string {
	var names []string
	for _, s := range servers {
		if key == "" || slices.Contains(slices.Concat(policy.Keys(s.GetName(), s.GetNode()), policy.Keys(s.GetAddress(), "")), key) {
			names = append(names, s.GetName())
		}
	}
	return names
}

// findServer returns the server that the user means, or nil, and its key in the policy.
func findServer(all []*apilbv1.ServerStatus, text string) (server *apilbv1.ServerStatus, key string, err error) {
	if key, err = policy.ParseServer(text); err != nil {
		return nil, "", fmt.Errorf("%w. %s", err, serverHelp)
	}
	switch names := serversCalled(all, key); len(names) {
	case 0:
		return nil, key, nil
	case 1:
		return fleet.Find(all, names[0]), names[0], nil
	default:
		return nil, "", fmt.Errorf("%q names both %s and %s: give the whole address", text, names[0], names[1])
	}
}

func unknownServer(all []*apilbv1.ServerStatus, text string) error {
	return fmt.Errorf("no apiserver is known as %q; the servers are %s", text, strings.Join(serversCalled(all, ""), ", "))
}

// edit finds the server that the user means, changes the policy, and returns the server's key.
func (e *editor) edit(cmd *cobra.Command, text string, apply change) (string, error) {
	if _, _, err := findServer(nil, text); err != nil {
		return "", err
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
	server, key, err := findServer(all, text)
	if err != nil {
		return "", err
	}
	err = policy.Edit(cmd.Context(), client, e.namespace, func(p *policy.Policy) error {
		// A drained server may be down, and then only the policy may know of it.
		if _, listed := p.Servers[key]; server == nil && !listed {
			for entry := range p.Servers {
				// A roll drains a server by its host.
				if slices.Contains(policy.Keys(entry, ""), key) || entry == address.HostOf(key) && p.Records.Drains[entry].Roll {
					key = entry
					return apply(p, entry, nil, all)
				}
			}
			return unknownServer(all, text)
		}
		return apply(p, key, server, all)
	})
	return key, kube.Diagnose(err)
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
			weight, err := policy.ParseWeight(args[1])
			if err != nil {
				return err
			}
			name, err := e.edit(cmd, args[0], func(p *policy.Policy, key string, _ *apilbv1.ServerStatus, _ []*apilbv1.ServerStatus) error {
				p.Servers[key] = policy.Server{Weight: new(int(weight)), Drain: p.Servers[key].Drain}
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

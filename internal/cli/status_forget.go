package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/server/roster"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// forgetWithin is several times as long as a replica takes to read the roster again.
const forgetWithin = 15 * time.Second

func forgetCommand() *cobra.Command {
	var e editor
	cmd := &cobra.Command{
		Use:   "forget SERVER",
		Short: "Stop expecting a lost apiserver to return",
		Long: "Stop expecting a lost apiserver to return. It leaves the status, the metrics and the alerts, " +
			"and the policy loses the entry for its address.\n\n" + serverHelp,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return e.forget(cmd, args[0]) },
	}
	e.add(cmd)
	cmd.ValidArgsFunction = e.offer((*apilbv1.GetStatusResponse).GetLostServers)
	return cmd
}

func (e *editor) forget(cmd *cobra.Command, text string) error {
	ctx := cmd.Context()
	key, err := policy.ParseServer(text)
	if err != nil {
		return fmt.Errorf("%w. %s", err, serverHelp)
	}
	view, err := e.ask(ctx)
	if err != nil {
		return err
	}
	name, err := lostServer(view.Status, key)
	if err != nil {
		return err
	}
	client, disconnect, err := e.cluster.connect(cmd)
	if err != nil {
		return err
	}
	defer disconnect()
	if err := roster.Forget(ctx, client, e.namespace, name); errors.Is(err, roster.ErrNotLost) {
		return fmt.Errorf("%w: check that --namespace is xds-server's, and that xds-server may write Leases there", err)
	} else if err != nil {
		return err
	}
	// A drain that stayed would meet the next machine that is given the address.
	if s := fleet.Find(view.Status.GetLostServers(), name); s.GetDraining() || s.GetOperatorWeight() != policy.DefaultWeight {
		err := policy.Edit(ctx, client, e.namespace, func(p *policy.Policy) error {
			delete(p.Servers, name)
			// A roll drains by the host.
			if host := address.HostOf(name); p.Records.Drains[host].Roll {
				p.Undrain(host)
			}
			return nil
		})
		if err != nil {
			return fmt.Errorf("%s is forgotten, but stays in the policy: %w", name, err)
		}
	}
	err = wait.PollUntilContextTimeout(ctx, 200*time.Millisecond, forgetWithin, true, func(ctx context.Context) (bool, error) {
		view, err := e.ask(ctx)
		return err == nil && fleet.Find(view.Status.GetLostServers(), name) == nil, nil
	})
	if err != nil {
		return fmt.Errorf("xds-server has yet to read in Lease %s/%s that %s is forgotten; see its log", e.namespace, roster.LeaseName, name)
	}
	fmt.Fprintln(cmd.OutOrStdout(), name, "forgotten")
	return nil
}

// lostServer returns the name of the one lost server that a key stands for.
func lostServer(status *apilbv1.GetStatusResponse, key string) (string, error) {
	lost, members := serversCalled(status.GetLostServers(), key), serversCalled(status.GetServers(), key)
	switch {
	case len(lost) == 1:
		return lost[0], nil
	case len(lost) > 1:
		return "", fmt.Errorf("%q names both %s and %s: give the whole address", key, lost[0], lost[1])
	case len(members) > 0:
		return "", fmt.Errorf("%s is still a member: stop it and wait until it is lost, or take it off the list that xds-server was given", members[0])
	case len(status.GetLostServers()) == 0:
		return "", fmt.Errorf("no apiserver is known as %q, and none is lost", key)
	default:
		return "", fmt.Errorf("no apiserver is known as %q; the lost ones are %s", key, strings.Join(serversCalled(status.GetLostServers(), ""), ", "))
	}
}

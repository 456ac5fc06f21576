package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/cli/maintain"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/program/process"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

type rollOptions struct {
	editor
	waiting waitFlags
	roll    maintain.Roll
	dryRun  bool
}

func rollCommand() *cobra.Command {
	var o rollOptions
	cmd := &cobra.Command{
		Use:   "roll [SERVER...] -- COMMAND [ARGUMENT...]",
		Short: "Restart the apiservers one at a time, with no request lost",
		Long: "For each apiserver in turn, or each one named: drain it, wait until it is empty, run the command, wait until it is healthy, and undrain it. " +
			"One that is drained or down already goes first.\n\n" +
			"The command gets $APILB_SERVER, which is the advertised host and port, $APILB_SERVER_HOST and $APILB_SERVER_NODE. " +
			"It must not return before the old apiserver has stopped.\n\n" +
			"The first failure ends the roll, and leaves that server drained. " + serverHelp,
		Example: `  apilb roll -- sh -c 'ssh "$APILB_SERVER_HOST" sudo systemctl restart kube-apiserver'`,
		RunE: func(cmd *cobra.Command, args []string) error {
			dash := cmd.ArgsLenAtDash()
			if dash < 0 || dash == len(args) {
				return errors.New("give the command that restarts an apiserver after --; see " + cmd.CommandPath() + " --help")
			}
			return o.run(cmd, args[:dash], args[dash:])
		},
	}
	o.add(cmd)
	o.waiting.add(cmd, "How long to wait for one server to empty, or to turn healthy. The command itself has no limit.")
	cmd.Flags().IntVar(&o.roll.MinServing, "min-serving", 2, "How many other servers must be serving while one is out. With two, one is a spare.")
	cmd.Flags().DurationVar(&o.roll.Settle, "settle", 10*time.Second, "How long a restarted server must stay healthy before it is undrained.")
	cmd.Flags().BoolVar(&o.dryRun, "dry-run", false, "Print the servers in the order that they would be taken, and change nothing.")
	return cmd
}

func (o *rollOptions) run(cmd *cobra.Command, named, command []string) error {
	if o.roll.MinServing < 1 || o.roll.Settle < 0 {
		return errors.New("--min-serving must be at least 1, and --settle must not be negative")
	}
	if _, err := exec.LookPath(command[0]); err != nil {
		return fmt.Errorf("nothing was changed: %w", err)
	}
	servers, err := o.choose(cmd.Context(), named)
	if err != nil {
		return err
	}
	for _, s := range servers {
		if o.dryRun {
			fmt.Fprintln(cmd.OutOrStdout(), s.GetName())
		} else if s.GetDraining() {
			cmd.PrintErrf("%s: drained already, and will be undrained after its turn\n", s.GetName())
		}
	}
	if o.dryRun {
		return nil
	}

	r := o.roll
	r.Waiter = o.waiting.waiter(cmd, &o.editor)
	r.Drain = func(name string, allow func([]string) error) error {
		_, err := o.edit(cmd, name, func(p *policy.Policy, key string, s *apilbv1.ServerStatus, all []*apilbv1.ServerStatus) error {
			// For a server that is drained already, no wait would show that xds-server reads another policy.
			if _, drained := p.For(key, s.GetNode()); s.GetDraining() && !drained {
				return fmt.Errorf("xds-server has %s drained, and the policy in %s does not: check that it serves the kubeconfig's cluster, and --namespace", key, o.namespace)
			}
			return drainIf(func(_ string, left []string) error { return allow(left) })(p, key, s, all)
		})
		return err
	}
	r.Undrain = func(name string) error {
		_, _, err := o.undrain(cmd, name)
		return err
	}
	r.Restart = func(ctx context.Context, s *apilbv1.ServerStatus) error {
		r.Report(s.GetName(), "running "+command[0])
		return restart(ctx, s, command)
	}
	r.Done = func(name string) { fmt.Fprintln(cmd.OutOrStdout(), name, "rolled") }
	// An edit that has begun is finished after a signal, so that what is said of it is true.
	err = r.Run(process.UntilSignal(cmd.Context()), servers)
	if stopped, is := errors.AsType[*maintain.Stopped](err); is {
		state := "This roll has left no server drained."
		if stopped.Drained {
			state = fmt.Sprintf("%[1]s is left drained; \"apilb undrain %[1]s\" ends that.", stopped.Left[0])
		}
		return fmt.Errorf("%s\n%s\nTo go on from there, run it again with these before the --: %s", printable(err.Error()), state, strings.Join(stopped.Left, " "))
	}
	return err
}

// choose returns the servers to take, in order.
func (o *rollOptions) choose(ctx context.Context, named []string) ([]*apilbv1.ServerStatus, error) {
	view, err := o.ask(ctx)
	if err != nil {
		return nil, fmt.Errorf("a roll needs xds-server's reports, so nothing was changed: %w", err)
	}
	all := allServers(view.Status)
	if len(all) == 0 {
		return nil, errNoneFound
	}
	if len(named) == 0 {
		// A server that is lost, and not on purpose, may be gone for good.
		return maintain.Order(slices.DeleteFunc(all, func(s *apilbv1.ServerStatus) bool { return s.GetLost() != nil && !s.GetDraining() })), nil
	}
	var chosen []*apilbv1.ServerStatus
	for _, text := range named {
		s, _, err := findServer(all, text)
		if err == nil && s == nil {
			err = unknownServer(all, text)
		}
		if err != nil {
			return nil, err
		}
		if !slices.Contains(chosen, s) {
			chosen = append(chosen, s)
		}
	}
	return maintain.Order(chosen), nil
}

// restart runs the operator's command. What xds-server says of the server reaches it only through the environment.
func restart(ctx context.Context, s *apilbv1.ServerStatus, command []string) error {
	child := exec.CommandContext(ctx, command[0], command[1:]...) //nolint:gosec // The operator's own command.
	child.Stdin, child.Stdout, child.Stderr = os.Stdin, os.Stdout, os.Stderr
	child.Env = append(os.Environ(), "APILB_SERVER="+s.GetName(), "APILB_SERVER_HOST="+address.HostOf(s.GetName()), "APILB_SERVER_NODE="+s.GetNode())
	child.Cancel = func() error { return child.Process.Signal(syscall.SIGTERM) }
	if err := child.Run(); err != nil {
		return fmt.Errorf("%s failed for %s: %w", command[0], s.GetName(), err)
	}
	return nil
}

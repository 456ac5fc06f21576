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
	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/program/process"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

type rollOptions struct {
	editor
	waiting waitFlags
	roll    maintain.Roll
	allow   []string
	verify  string
	dryRun  bool
}

func rollCommand() *cobra.Command {
	var o rollOptions
	cmd := &cobra.Command{
		Use:   "roll [SERVER...] -- COMMAND [ARGUMENT...]",
		Short: "Restart the apiservers one at a time, with no request lost",
		Long: "For each apiserver in turn, or each one named: drain it, wait until it is empty, run the command, wait for a new process that is healthy, " +
			"compare that with the cluster as it was before the roll, and undrain it. One that is drained or down already goes first.\n\n" +
			"The command gets $APILB_SERVER, which is the advertised host and port, $APILB_SERVER_HOST and $APILB_SERVER_NODE.\n\n" +
			"The first failure ends the roll, and leaves that server drained. So does a server that comes back without a ServiceAccount key or an API version, " +
			"with an older version, or with a new problem. One roll runs at a time, and it lifts no drain that someone else made. " + serverHelp,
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
	o.waiting.add(cmd, "How long to wait for one server to empty, or to come back. The command itself has no limit.")
	flags := cmd.Flags()
	flags.IntVar(&o.roll.MinServing, "min-serving", 2, "How many other servers must be serving while one is out. With two, one is a spare.")
	flags.DurationVar(&o.roll.Settle, "settle", 10*time.Second,
		"How long a restarted server must stay healthy before it is undrained. The wait is at least 5s, which xds-server needs to find a problem.")
	flags.StringSliceVar(&o.allow, "allow", nil,
		"Accept an intended loss: keys, version (an older one), api=GROUP/VERSION or problem=KIND. The last two accept any if given without a value. May be repeated.")
	flags.StringVar(&o.verify, "verify", "", "A shell command that must succeed before a restarted server is undrained. It gets the same variables as COMMAND.")
	flags.BoolVar(&o.roll.IncludeDrained, "include-drained", false, "Also restart a server that someone else has drained, and leave it drained.")
	flags.StringVar(&o.roll.Reason, "reason", "", "Why the servers are restarted. It is recorded with each drain, for others to see.")
	flags.BoolVar(&o.dryRun, "dry-run", false, "Print the servers in the order that they would be taken, and change nothing.")
	complete(cmd, "allow", strings.Join(maintain.AllowChoices(), ", "))
	return cmd
}

// check refuses bad flags before anything is changed.
func (o *rollOptions) check(cmd *cobra.Command, command []string) (err error) {
	if o.roll.MinServing < 1 || o.roll.Settle < 0 {
		return errors.New("--min-serving must be at least 1, and --settle must not be negative")
	}
	if o.roll.Allowed, err = maintain.ParseAllowed(o.allow); err != nil {
		return fmt.Errorf("--allow: %w", err)
	}
	// A variable that is not set would otherwise pass every server.
	if cmd.Flags().Changed("verify") && strings.TrimSpace(o.verify) == "" {
		return errors.New("--verify is empty: give it a command, or leave it out")
	}
	if _, err := exec.LookPath(command[0]); err != nil {
		return fmt.Errorf("nothing was changed: %w", err)
	}
	return checkReason(o.roll.Reason)
}

func (o *rollOptions) run(cmd *cobra.Command, named, command []string) error {
	if err := o.check(cmd, command); err != nil {
		return err
	}
	servers, err := o.choose(cmd.Context(), named)
	if err != nil {
		return err
	}
	if o.dryRun {
		for _, s := range servers {
			fmt.Fprintln(cmd.OutOrStdout(), s.GetName())
		}
		return nil
	}
	client, disconnect, err := o.cluster.connect(cmd)
	if err != nil {
		return err
	}
	defer disconnect()

	r := o.roll
	r.Waiter = o.waiting.waiter(cmd, &o.editor)
	r.Holder = fmt.Sprintf("apilb roll as %s, pid %d", operator(), os.Getpid())
	r.Edit = func(ctx context.Context, change func(*policy.Policy) error) error {
		return kube.Diagnose(policy.Edit(ctx, client, o.namespace, change))
	}
	r.Restart = func(ctx context.Context, s *apilbv1.ServerStatus) error {
		r.Report(s.GetName(), "running "+command[0])
		return runFor(ctx, s, command[0], command)
	}
	if o.verify != "" {
		r.Verify = func(ctx context.Context, s *apilbv1.ServerStatus) error {
			r.Report(s.GetName(), "running --verify")
			return runFor(ctx, s, "--verify", []string{"/bin/sh", "-c", o.verify})
		}
	}
	r.Notify = func(text string) { cmd.PrintErrln("warning:", printable(text)) }
	r.Done = func(name string) { fmt.Fprintln(cmd.OutOrStdout(), name, "rolled") }
	if err := r.Run(process.UntilSignal(cmd.Context()), servers); err != nil {
		return explain(err)
	}
	return nil
}

// explain says why a roll ended, how it left the servers, and how to go on.
func explain(err error) error {
	lines := []string{err.Error()}
	if worse, is := errors.AsType[*maintain.Worse](err); is {
		var values []string
		for _, r := range worse.Regressions {
			values = append(values, r.Allow)
		}
		slices.Sort(values)
		lines = append(lines, "Mend what the command does to it, or if that is intended, add --allow "+strings.Join(slices.Compact(values), ","))
	}
	if stopped, is := errors.AsType[*maintain.Stopped](err); is {
		lines = append(lines, stopped.State...)
		lines = append(lines, "To go on from there, run it again with these before the --: "+strings.Join(stopped.Left, " "))
	}
	for i, line := range lines {
		lines[i] = printable(line)
	}
	return errors.New(strings.Join(lines, "\n"))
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

// runFor runs one of the operator's commands. What xds-server says of the server reaches it only through the environment.
func runFor(ctx context.Context, s *apilbv1.ServerStatus, title string, command []string) error {
	child := exec.CommandContext(ctx, command[0], command[1:]...) //nolint:gosec // The operator's own command.
	child.Stdin, child.Stdout, child.Stderr = os.Stdin, os.Stdout, os.Stderr
	child.Env = append(os.Environ(), "APILB_SERVER="+s.GetName(), "APILB_SERVER_HOST="+address.HostOf(s.GetName()), "APILB_SERVER_NODE="+s.GetNode())
	child.Cancel = func() error { return child.Process.Signal(syscall.SIGTERM) }
	if err := child.Run(); err != nil {
		return fmt.Errorf("%s failed for %s: %w", title, s.GetName(), err)
	}
	return nil
}

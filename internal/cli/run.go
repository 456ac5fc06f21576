package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/cli/gateway"
	"github.com/apilb/apilb/internal/cli/standin"
	"github.com/apilb/apilb/internal/program/process"
)

type runOptions struct {
	cluster  clusterFlags
	balancer clientlb.Options
}

func runCommand() *cobra.Command {
	var o runOptions
	cmd := &cobra.Command{
		Use:   "run -- COMMAND [ARGUMENT...]",
		Short: "Run a command with failover between apiservers",
		Long: "Run a command with a stand-in for your kubeconfig, whose contexts all go through the balancer. The stand-in is in $KUBECONFIG, " +
			"and replaces a file that the command is given with --kubeconfig. It holds none of your credentials. " +
			"What the command changes in it is saved to your own kubeconfig when the command ends.\n\n" +
			"Signals are passed on. The exit code is the command's, 128 plus the signal that ended it, or 127 if it could not be started.",
		Example: "  apilb run -- kubectl get pods\n  alias kubectl='apilb run -- kubectl'",
		Args:    cobra.MinimumNArgs(1),
		RunE:    func(cmd *cobra.Command, args []string) error { return o.run(cmd, args) },
	}
	cmd.Flags().SetInterspersed(false)
	o.cluster.add(cmd.Flags())
	o.cluster.addBalancing(cmd, &o.balancer)
	return cmd
}

func (o *runOptions) run(cmd *cobra.Command, line commandLine) error {
	if words := line.needsOwnFiles(); words > 0 {
		// To kubectl config, --server is a value to save.
		return o.runDirectly(cmd.Flags(), line, words, "context", "as")
	}
	if flag := line.directFlag(); flag != "" {
		fmt.Fprintf(cmd.ErrOrStderr(), "apilb: %s has %s, so it runs without the balancer\n", line.program(), flag)
		return o.runDirectly(cmd.Flags(), line, 1, "context", "as", "server", "request-timeout")
	}
	o.cluster.purpose, o.balancer.Logger = line.program(), logr.New(&notices{out: cmd.ErrOrStderr()})
	replace := o.adoptKubeconfig(line, cmd.ErrOrStderr())

	routes, err := newRoutes(&o.cluster, o.balancer)
	if err != nil {
		return err
	}
	defer routes.close()
	// A command may bury the answer that says why, or ask again and again.
	var said sync.Map
	var started atomic.Bool
	g, err := gateway.New(func(route gateway.Route) (*rest.Config, error) {
		config, err := routes.open(cmd.Context(), route)
		if err != nil && started.Load() {
			if _, again := said.LoadOrStore(route, true); !again {
				fmt.Fprintln(cmd.ErrOrStderr(), "apilb:", err)
			}
		}
		return config, err
	})
	if err != nil {
		return err
	}
	defer g.Close()
	// With no flags to get wrong, a current context that is unusable is no reason to stop: the command may be about to choose another.
	if strict := choosesMoreThanAFile(cmd.Flags()); strict || !line.choosesContext() {
		if err := g.Prepare(routes.chosen); err != nil && strict {
			return err
		}
	}
	file, err := standin.Write(cmd.Context(), routes.config, g)
	if err != nil {
		return err
	}

	// A command that lasts may hold many watches. For a short one, collecting would only cost time.
	defer time.AfterFunc(time.Second, process.CollectEarly).Stop()
	started.Store(true)
	ended := runChild(replace(file.Path), file.Env())
	mended, mendErr := file.Mend(o.cluster.path, routes.original)
	for _, path := range mended {
		fmt.Fprintf(cmd.ErrOrStderr(), "apilb: %s copied its stand-in kubeconfig to %s; your own servers and credentials are back in it\n", line.program(), path)
	}
	if err := errors.Join(mendErr, file.Save(o.cluster.path)); err != nil {
		return fmt.Errorf("%s changed its kubeconfig, but the change is not saved in yours: %w; take it from %s, or make it without apilb run", line.program(), err, file.Path)
	}
	file.Remove()
	return ended
}

func choosesMoreThanAFile(flags *pflag.FlagSet) bool {
	return flags.NFlag() > 1 || flags.NFlag() == 1 && !flags.Changed("kubeconfig")
}

// adoptKubeconfig takes the command's --kubeconfig for our own. It returns what puts the stand-in in that file's place.
func (o *runOptions) adoptKubeconfig(line commandLine, warnings io.Writer) func(standIn string) commandLine {
	path, at := line.kubeconfig()
	info, err := os.Stat(path)
	switch {
	case path == "":
	case err != nil:
		fmt.Fprintf(warnings, "apilb: %s has a --kubeconfig that cannot be balanced: %v\n", line.program(), err)
	case !info.Mode().IsRegular():
		fmt.Fprintf(warnings, "apilb: %s has a --kubeconfig that is not a plain file, and uses it without the balancer\n", line.program())
	case o.cluster.path != "" && absolute(o.cluster.path) != absolute(path):
		fmt.Fprintf(warnings, "apilb: %s has another --kubeconfig than apilb run, and uses it without the balancer\n", line.program())
	default:
		o.cluster.path = path
		return func(standIn string) commandLine {
			return slices.Replace(slices.Clone(line), at, at+1, strings.TrimSuffix(line[at], path)+standIn)
		}
	}
	return func(string) commandLine { return line }
}

// runDirectly runs kubectl or Helm with the user's own files. After its first words, it passes on those of the named flags that were given.
func (o *runOptions) runDirectly(flags *pflag.FlagSet, line commandLine, words int, names ...string) error {
	var env, passed []string
	if o.cluster.path != "" {
		env = []string{clientcmd.RecommendedConfigPathEnvVar + "=" + o.cluster.path}
	}
	for _, name := range names {
		if theirs := dialects[line.program()].spelling[name]; theirs != "" && flags.Changed(name) {
			passed = append(passed, theirs+"="+flags.Lookup(name).Value.String())
		}
	}
	return runChild(slices.Concat(line[:words], passed, line[words:]), env)
}

func runChild(args, env []string) error {
	child := exec.Command(args[0], args[1:]...) //nolint:gosec,noctx // The user's own command, which only signals end.
	child.Stdin, child.Stdout, child.Stderr, child.Env = os.Stdin, os.Stdout, os.Stderr, append(os.Environ(), env...)
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, passedSignals...)
	defer signal.Stop(signals)
	if err := child.Start(); err != nil {
		return exitError{127, err}
	}
	ended := make(chan error, 1)
	go func() { ended <- child.Wait() }()
	for {
		select {
		case s := <-signals:
			// A terminal sends Ctrl-C to the child itself, and a second would cut its cleanup short.
			if s != os.Interrupt || !inForeground() {
				_ = child.Process.Signal(s)
			}
		case err := <-ended:
			exit, is := errors.AsType[*exec.ExitError](err)
			if !is {
				return err
			}
			if status, is := exit.Sys().(syscall.WaitStatus); is && status.Signaled() {
				return exitError{code: 128 + int(status.Signal())}
			}
			return exitError{code: exit.ExitCode()}
		}
	}
}

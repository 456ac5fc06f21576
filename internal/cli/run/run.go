// Package run runs a command with a stand-in for the user's kubeconfig, whose contexts all go through the balancer.
package run

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/internal/cli/run/lend"
	"github.com/apilb/apilb/internal/cli/run/standin"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/internal/program/process"
	"github.com/apilb/apilb/internal/reach"
)

// Clusters reads a kubeconfig and reaches its clusters, as the flags of apilb run say.
type Clusters interface {
	// Load is called once, before the other methods. An empty path means the default.
	Load(path string) clientcmd.ClientConfig
	// Resolve describes the cluster and user that the flags choose, and OpenChosen reaches them.
	Resolve() (kubeconfig.Resolved, error)
	OpenChosen(ctx context.Context) (*reach.Cluster, error)
	// OpenOther reaches another route, which overrides the named context, or the chosen one if the name is empty.
	OpenOther(ctx context.Context, contextName string, route lend.Route, inChosenCluster bool) (*reach.Cluster, error)
	// OpenInCluster reaches the pod's own cluster, when the flags chose a kubeconfig's.
	OpenInCluster(ctx context.Context) (*reach.Cluster, error)
}

// Options are what apilb run was given.
type Options struct {
	// Flags has been parsed. Kubeconfig and Context are the values of two of them.
	Flags               *pflag.FlagSet
	Kubeconfig, Context string
	Clusters            Clusters
	Stderr              io.Writer
}

// Run runs a command to its end. The code is 0 unless the command failed or could not be started.
func Run(ctx context.Context, line CommandLine, o Options) (code int, err error) {
	if words := line.needsOwnFiles(); words > 0 {
		// To kubectl config, --server is a value to save.
		return o.runDirectly(line, words, "context", "as")
	}
	if flag := line.directFlag(); flag != "" {
		fmt.Fprintf(o.Stderr, "apilb: %s has %s, so it runs without the balancer\n", line.Program(), flag)
		return o.runDirectly(line, 1, "context", "as", "server", "request-timeout")
	}
	replace := o.adoptKubeconfig(line)

	routes, err := newRoutes(o)
	if err != nil {
		return 0, err
	}
	defer routes.close()
	// A command may bury the answer that says why, or ask again and again.
	var said sync.Map
	var started atomic.Bool
	g, err := lend.New(func(route lend.Route) (*rest.Config, error) {
		config, err := routes.open(ctx, route)
		if err != nil && started.Load() {
			if _, again := said.LoadOrStore(route, true); !again {
				fmt.Fprintln(o.Stderr, "apilb:", err)
			}
		}
		return config, err
	})
	if err != nil {
		return 0, err
	}
	defer g.Close()
	// With no flags to get wrong, a current context that is unusable is no reason to stop: the command may be about to choose another.
	if strict := choosesMoreThanAFile(o.Flags); strict || !line.choosesContext() {
		if err := g.Prepare(routes.chosen); err != nil && strict {
			return 0, err
		}
	}
	file, err := standin.Write(ctx, routes.config, g)
	if err != nil {
		return 0, err
	}
	child := newChild(replace(file.Path), file.Env())
	done, err := o.redirectInCluster(ctx, child, line.Program(), g)
	if err != nil {
		file.Remove()
		return 0, err
	}
	defer done()

	// A command that lasts may hold many watches. For a short one, collecting would only cost time.
	defer time.AfterFunc(time.Second, process.CollectEarly).Stop()
	started.Store(true)
	code, startErr := runChild(child)
	mended, mendErr := file.Mend(o.Kubeconfig, routes.original)
	for _, path := range mended {
		fmt.Fprintf(o.Stderr, "apilb: %s copied its stand-in kubeconfig to %s; your own servers and credentials are back in it\n", line.Program(), path)
	}
	if err := errors.Join(mendErr, file.Save(o.Kubeconfig)); err != nil {
		return 0, fmt.Errorf("%s changed its kubeconfig, but the change is not saved in yours: %w; take it from %s, or make it without apilb run", line.Program(), err, file.Path)
	}
	file.Remove()
	return code, startErr
}

func choosesMoreThanAFile(flags *pflag.FlagSet) bool {
	return flags.NFlag() > 1 || flags.NFlag() == 1 && !flags.Changed("kubeconfig")
}

// adoptKubeconfig takes the command's --kubeconfig for our own. It returns what puts the stand-in in that file's place.
func (o *Options) adoptKubeconfig(line CommandLine) func(standIn string) CommandLine {
	path, at := line.kubeconfig()
	info, err := os.Stat(path)
	switch {
	case path == "":
	case err != nil:
		fmt.Fprintf(o.Stderr, "apilb: %s has a --kubeconfig that cannot be balanced: %v\n", line.Program(), err)
	case !info.Mode().IsRegular():
		fmt.Fprintf(o.Stderr, "apilb: %s has a --kubeconfig that is not a plain file, and uses it without the balancer\n", line.Program())
	case o.Kubeconfig != "" && !isFile(o.Kubeconfig, info):
		fmt.Fprintf(o.Stderr, "apilb: %s has another --kubeconfig than apilb run, and uses it without the balancer\n", line.Program())
	default:
		o.Kubeconfig = path
		return func(standIn string) CommandLine {
			return slices.Replace(slices.Clone(line), at, at+1, strings.TrimSuffix(line[at], path)+standIn)
		}
	}
	return func(string) CommandLine { return line }
}

func isFile(path string, file os.FileInfo) bool {
	info, err := os.Stat(path)
	return err == nil && os.SameFile(info, file)
}

// runDirectly runs kubectl or Helm with the user's own files. After its first words, it passes on those of the named flags that were given.
func (o *Options) runDirectly(line CommandLine, words int, names ...string) (code int, err error) {
	var env, passed []string
	if o.Kubeconfig != "" {
		env = []string{clientcmd.RecommendedConfigPathEnvVar + "=" + o.Kubeconfig}
	}
	for _, name := range names {
		if theirs := dialects[line.Program()].spelling[name]; theirs != "" && o.Flags.Changed(name) {
			passed = append(passed, theirs+"="+o.Flags.Lookup(name).Value.String())
		}
	}
	return runChild(newChild(slices.Concat(line[:words], passed, line[words:]), env))
}

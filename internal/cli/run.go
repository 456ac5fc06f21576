package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientauthv1 "k8s.io/client-go/pkg/apis/clientauthentication/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/internal/cli/gateway"
	"github.com/apilb/apilb/internal/kube/kubeconfig"
	"github.com/apilb/apilb/pkg/balancer"
)

const (
	tokenEnv       = "APILB_RUN_TOKEN" //nolint:gosec // A variable's name.
	credentialVerb = "run-credential"  //nolint:gosec // A command's name.
)

func runCommand() *cobra.Command {
	var cluster clusterFlags
	var options clientlb.Options
	cmd := &cobra.Command{
		Use:   "run -- COMMAND [ARGUMENT...]",
		Short: "Run a command with failover between apiservers",
		Long: "Run a command with a $KUBECONFIG whose current context goes through the balancer. No credential is written to disk.\n\n" +
			"Signals are passed on. The exit code is the command's, 128 plus the signal that ended it, or 127 if it could not be started.",
		Example: "  apilb run -- kubectl get pods",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			options.Logger = logr.New(&notices{out: cmd.ErrOrStderr()})
			lb, err := cluster.balance(cmd.Context(), options)
			if err != nil {
				return err
			}
			defer lb.Close()
			g, err := gateway.Start(cmd.Context(), lb.Config())
			if err != nil {
				return err
			}
			defer g.Close()
			dir, err := os.MkdirTemp("", "apilb-run-")
			if err != nil {
				return err
			}
			defer os.RemoveAll(dir)
			env, err := childEnv(cluster.clientConfig(), g, dir)
			if err != nil {
				return err
			}
			return runChild(args, env)
		},
	}
	cmd.Flags().SetInterspersed(false)
	cluster.add(cmd.Flags())
	options.AddFlags(cmd.Flags())
	complete(cmd, "apiserver-affinity", balancer.AffinityChoices())
	return cmd
}

// childEnv lays a kubeconfig over the user's. It redefines only the chosen
// context, so the others stay as they are.
func childEnv(clientConfig clientcmd.ClientConfig, g *gateway.Gateway, dir string) ([]string, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	merged, _ := kubeconfig.Merged(clientConfig) // A pod has no kubeconfig.
	namespace, _, _ := clientConfig.Namespace()
	name := filepath.Base(dir)
	overlay := clientcmdapi.NewConfig()
	overlay.CurrentContext = cmp.Or(merged.CurrentContext, name)
	overlay.Contexts[overlay.CurrentContext] = &clientcmdapi.Context{Cluster: name, AuthInfo: name, Namespace: namespace}
	overlay.Clusters[name] = &clientcmdapi.Cluster{Server: g.URL, CertificateAuthorityData: g.CA}
	overlay.AuthInfos[name] = &clientcmdapi.AuthInfo{Exec: &clientcmdapi.ExecConfig{
		APIVersion: clientauthv1.SchemeGroupVersion.String(), Command: self, Args: []string{credentialVerb},
		InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
	}}
	path := filepath.Join(dir, "kubeconfig")
	if err := clientcmd.WriteToFile(*overlay, path); err != nil {
		return nil, err
	}
	files := slices.DeleteFunc(clientConfig.ConfigAccess().GetLoadingPrecedence(), func(file string) bool {
		_, err := os.Stat(file)
		return err != nil
	})
	// Go takes the current context from the first file, and Python from the last.
	files = slices.Concat([]string{path}, files, []string{path})
	return append(os.Environ(),
		tokenEnv+"="+g.Token,
		clientcmd.RecommendedConfigPathEnvVar+"="+strings.Join(files, string(filepath.ListSeparator)),
		// kubectl keeps a cache for each host and port, and this port is used once.
		"KUBECACHEDIR="+filepath.Join(dir, "cache"),
	), nil
}

func runChild(args, env []string) error {
	child := exec.Command(args[0], args[1:]...) //nolint:gosec,noctx // The user's own command, which only signals end.
	child.Stdin, child.Stdout, child.Stderr, child.Env = os.Stdin, os.Stdout, os.Stderr, env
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

// credentialCommand is the exec plugin in the child's kubeconfig.
func credentialCommand() *cobra.Command {
	return &cobra.Command{
		Use: credentialVerb, Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			token := os.Getenv(tokenEnv)
			if token == "" {
				return fmt.Errorf("%s is not set: the command under apilb run must pass its environment on", tokenEnv)
			}
			return json.NewEncoder(cmd.OutOrStdout()).Encode(clientauthv1.ExecCredential{
				TypeMeta: metav1.TypeMeta{APIVersion: clientauthv1.SchemeGroupVersion.String(), Kind: "ExecCredential"},
				Status:   &clientauthv1.ExecCredentialStatus{Token: token},
			})
		},
	}
}

func runCommands() []*cobra.Command { return []*cobra.Command{runCommand(), credentialCommand()} }

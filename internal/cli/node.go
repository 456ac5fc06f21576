package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/apilb/apilb/internal/cli/node"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/program/logging"
	"github.com/apilb/apilb/internal/program/process"
)

func nodeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Install apilb on a kubeadm node, in place of a load balancer",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(nodeInstallCommand(), nodeUninstallCommand(), nodeStatusCommand(), nodeMaintainCommand())
	return cmd
}

// thisNode prints each change that is made to this machine.
func thisNode(cmd *cobra.Command, dryRun bool) node.Node {
	return node.Node{
		Root: "/", DryRun: dryRun, Patience: node.DefaultPatience, Dial: (&net.Dialer{Timeout: 5 * time.Second}).DialContext,
		Systemctl: func(ctx context.Context, args ...string) (string, error) {
			out, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput() //nolint:gosec // The arguments are our own.
			return string(out), err
		},
		Say: func(change string) {
			if dryRun {
				change = "would " + change
			}
			fmt.Fprintln(cmd.OutOrStdout(), change)
		},
	}
}

const dryRunUsage = "Print the changes, and make none."

func nodeInstallCommand() *cobra.Command {
	var hashes []string
	var dryRun bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "install [APISERVER...]",
		Short: "Run the proxy on this node, and xds-server if it is a control-plane node, and move the kubelet to the proxy",
		Long: "Run it as root: before kubeadm init, before kubeadm join, or on a running node. Run it again to upgrade apilb.\n\n" +
			"Only a node that has yet to join needs the apiservers' addresses, of which one must answer, and the CA's hash. " +
			"It then joins " + node.Endpoint + ".",
		Example: "  apilb node install\n  apilb node install 192.0.2.11:6443 192.0.2.12:6443 --discovery-token-ca-cert-hash sha256:...",
		RunE: func(cmd *cobra.Command, args []string) error {
			options, err := installOptions(args, hashes)
			if err != nil {
				return err
			}
			n := thisNode(cmd, dryRun)
			n.Patience = timeout
			if timeout <= 0 {
				return errors.New("--timeout must be more than 0")
			}
			next, err := n.Install(process.UntilSignal(cmd.Context()), options)
			if err == nil && !dryRun {
				cmd.PrintErrln(next)
			}
			return err
		},
	}
	address.ListVar(cmd.Flags(), &hashes, "discovery-token-ca-cert-hash", "Hash of the cluster's CA, as kubeadm join takes it. May be repeated.")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, dryRunUsage)
	cmd.Flags().DurationVar(&timeout, "timeout", node.DefaultPatience, "How long the kubelet has to renew its lease through the proxy, before it is moved back.")
	return cmd
}

func installOptions(servers, hashes []string) (o node.Options, err error) {
	for _, text := range address.Items(strings.Split(strings.Join(servers, ","), ",")) {
		server, err := address.WithPort(strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(text), "https://"), "/"), 6443)
		if err != nil {
			return o, fmt.Errorf("an apiserver's address: %w", err)
		}
		if host := address.HostOf(server); address.IsLoopback(host) || net.ParseIP(host).IsUnspecified() {
			return o, fmt.Errorf("%s is this machine: give the address of a control-plane node, such as 192.0.2.11:6443", server)
		}
		if !slices.Contains(o.APIServers, server) {
			o.APIServers = append(o.APIServers, server)
		}
	}
	for _, text := range hashes {
		pin, err := node.ParsePin(text)
		if err != nil {
			return o, fmt.Errorf("--discovery-token-ca-cert-hash: %w", err)
		}
		o.Pins = append(o.Pins, pin)
	}
	o.APILB, err = os.Executable()
	o.XDSServer = filepath.Join(filepath.Dir(o.APILB), "xds-server")
	return o, err
}

func nodeUninstallCommand() *cobra.Command {
	var dryRun, force bool
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Move the kubelet back, and restore this node's files",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return thisNode(cmd, dryRun).Uninstall(process.UntilSignal(cmd.Context()), force)
		},
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, dryRunUsage)
	cmd.Flags().BoolVar(&force, "force", false, "Go on although the node would lose the cluster.")
	return cmd
}

func nodeStatusCommand() *cobra.Command {
	var output string
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Say whether this node's installation works, and what it needs if not",
		Long:  "Exits with 0 if all is well, 1 if something is wrong, and 2 if apilb is not installed or cannot look.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			format, err := parseOutput(output, "text", "json", "yaml")
			if err != nil {
				return exitError{2, err}
			}
			findings, err := thisNode(cmd, false).Status(cmd.Context())
			if err == nil {
				err = printNodeFindings(cmd, findings, format)
			}
			if err != nil {
				return exitError{2, err}
			}
			if slices.ContainsFunc(findings, func(f node.Finding) bool { return !f.OK }) {
				return exitError{code: 1}
			}
			return nil
		},
	}
	cmd.Flags().StringVarP(&output, "output", "o", "", "One of text, json, yaml.")
	complete(cmd, "output", "text, json, yaml")
	return cmd
}

func printNodeFindings(cmd *cobra.Command, findings []node.Finding, format string) error {
	if format != "text" {
		text, _ := json.Marshal(map[string][]node.Finding{"findings": findings}) // Plain fields cannot fail.
		return printDocument(cmd.OutOrStdout(), text, format)
	}
	for _, f := range findings {
		fmt.Fprintf(cmd.OutOrStdout(), "[%s] %s: %s\n", map[bool]string{true: "pass", false: "fail"}[f.OK], f.Part, printable(f.Detail))
	}
	return nil
}

func nodeMaintainCommand() *cobra.Command {
	var options logging.Options
	cmd := &cobra.Command{
		Use:   "maintain",
		Short: "Follow what kubeadm does to this node, and renew xds-server's certificates; install runs this as a service",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			log, err := options.New(cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			n := thisNode(cmd, false)
			n.Say = func(change string) { log.Info("Changing the node", "change", change) }
			n.Maintain(process.UntilSignal(cmd.Context()), func(err error) {
				if err != nil {
					log.Error(err, "The node is not as it should be")
				} else {
					log.Info("The node is as it should be")
				}
			})
			return nil
		},
	}
	options.AddFlags(cmd.Flags())
	return cmd
}

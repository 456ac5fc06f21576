package cli

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/cli/node"
	"github.com/apilb/apilb/internal/cli/node/redirect"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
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
	cmd.AddCommand(nodeInstallCommand(), nodeSetEndpointCommand(), nodeUninstallCommand(), nodeStatusCommand(), nodeMaintainCommand(), nodeRedirectCommand())
	return cmd
}

// thisNode prints each change that is made to this machine.
func thisNode(cmd *cobra.Command, dryRun bool) node.Node {
	self, _ := os.Executable() // Without it, only the usual places are compared with what the services run.
	return node.Node{
		Root: "/", ProgramFolder: filepath.Dir(self), DryRun: dryRun, Patience: node.DefaultPatience, Dial: (&net.Dialer{Timeout: 5 * time.Second}).DialContext,
		Run: redirect.Exec,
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
	var caFile string
	var dryRun, pods bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "install [APISERVER...]",
		Short: "Run the proxy on this node, and xds-server if it is a control-plane node, and move the kubelet to the proxy",
		Long: "Run it as root: before kubeadm init, before kubeadm join, or on a running node. Run it again to upgrade apilb. " +
			"The services run copies of apilb, apilb-proxy and xds-server, which it takes from the folder that apilb is in. " +
			"So upgrading or removing a package changes nothing on a running node.\n\n" +
			"The first install restarts the kubelet. Pods keep running, but before Kubernetes 1.35 those with a readiness probe " +
			"leave their Services until it next succeeds, so drain the node first.\n\n" +
			"Only a node that has yet to join needs the apiservers' addresses, of which one must answer, and the CA's hash or file. " +
			"It then joins " + node.Endpoint + ".",
		Example: "  apilb node install\n  apilb node install 192.0.2.11:6443 192.0.2.12:6443 --discovery-token-ca-cert-hash sha256:...",
		RunE: func(cmd *cobra.Command, args []string) error {
			options, err := installOptions(args, hashes)
			if err != nil {
				return err
			}
			if options.CAs, err = readCAs(caFile); err != nil {
				return fmt.Errorf("--certificate-authority: %w", err)
			}
			if cmd.Flags().Changed("pods") {
				options.Pods = &pods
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
	cmd.Flags().StringVar(&caFile, "certificate-authority", "", "File with the cluster's CA, in place of its hash, for a cluster that does not give cluster-info to anonymous callers.")
	cmd.MarkFlagsMutuallyExclusive("discovery-token-ca-cert-hash", "certificate-authority")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, dryRunUsage)
	cmd.Flags().BoolVar(&pods, "pods", false,
		"Also lead the node's pods to the proxy, with an nftables rule for the kubernetes Service. A later install keeps this, until it is given --pods=false.")
	cmd.Flags().DurationVar(&timeout, "timeout", node.DefaultPatience, "How long the kubelet has to renew its lease through the proxy, before it is moved back.")
	return cmd
}

func installOptions(servers, hashes []string) (o node.Options, err error) {
	for _, text := range address.Items(strings.Split(strings.Join(servers, ","), ",")) {
		if text == "true" || text == "false" {
			return o, fmt.Errorf("%s is not an apiserver's address: join it to its flag, as in --pods=%[1]s", text)
		}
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
	folder := filepath.Dir(o.APILB)
	o.Proxy, o.XDSServer = filepath.Join(folder, "apilb-proxy"), filepath.Join(folder, "xds-server")
	return o, err
}

// readCAs returns none if no file is named.
func readCAs(path string) ([]*x509.Certificate, error) {
	if path == "" {
		return nil, nil
	}
	text, err := textfile.Read(path, 1<<20)
	if err != nil {
		return nil, err
	}
	cas, err := cert.ParseCertsPEM(text)
	if err != nil {
		return nil, fmt.Errorf("%s holds no PEM certificate: give a copy of a control-plane node's /etc/kubernetes/pki/ca.crt", path)
	}
	return cas, nil
}

func nodeSetEndpointCommand() *cobra.Command {
	var dryRun, force bool
	cmd := &cobra.Command{
		Use:   "set-endpoint HOST:PORT",
		Short: "Change a running cluster's controlPlaneEndpoint, from its load balancer to the nodes' proxies or back",
		Long: "Give " + node.Endpoint + " to leave a load balancer, or a balancer's address to return to one. " +
			"Run it as root on each control-plane node, and then on every node, the control-plane nodes included. It is safe to repeat.\n\n" +
			"On a control-plane node, it first names what depends on the old endpoint, and then adds the new one to that node's apiserver certificate. " +
			"Once every apiserver has it, it changes the ConfigMaps kubeadm-config, kube-proxy and cluster-info, and restarts kube-proxy. " +
			"From then on, it changes kubeadm's kubeconfigs on the node that it runs on. What it replaces is saved under /etc/kubernetes/tmp.\n\n" +
			"It looks for the old endpoint in ConfigMaps, Secrets and workloads, and prints only their names. It does not look in custom resources.",
		Example: "  apilb node set-endpoint " + node.Endpoint + " --dry-run\n  apilb node set-endpoint lb.example.com:6443",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			endpoint, err := parseEndpoint(args[0])
			if err != nil {
				return err
			}
			next, err := thisNode(cmd, dryRun).SetEndpoint(process.UntilSignal(cmd.Context()), node.EndpointOptions{
				Endpoint: endpoint, Force: force, Warn: func(text string) { fmt.Fprintln(cmd.OutOrStdout(), "[warn]", printable(text)) },
			})
			if err == nil {
				cmd.PrintErrln(next)
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, dryRunUsage)
	cmd.Flags().BoolVar(&force, "force", false, "Go on although some nodes have no proxy, or Cluster API or Pinniped reads the endpoint.")
	return cmd
}

func parseEndpoint(text string) (string, error) {
	endpoint, err := address.HostPort(strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "https://"), "/"))
	if err != nil {
		return "", fmt.Errorf("the endpoint: %w", err)
	}
	if host := address.HostOf(endpoint); endpoint != node.Endpoint && (address.IsLoopback(host) || net.ParseIP(host).IsUnspecified()) {
		return "", fmt.Errorf("%s is this machine: give %s for the nodes' proxies, or the address of a load balancer", endpoint, node.Endpoint)
	}
	return endpoint, nil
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
		Long:  "Exits with 0 if all is well or there are only warnings, 1 if something is wrong, and 2 if apilb is not installed or cannot look.",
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
		result := "pass"
		if !f.OK {
			result = "fail"
		} else if f.Warning {
			result = "warn"
		}
		fmt.Fprintf(cmd.OutOrStdout(), "[%s] %s: %s\n", result, f.Part, printable(f.Detail))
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

func nodeRedirectCommand() *cobra.Command {
	var options logging.Options
	var text string
	cmd := &cobra.Command{
		Use:   "redirect",
		Short: "Renew the rule that leads pods to the proxy, while the proxy serves; install --pods runs this as a service",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			service, _ := netip.ParseAddrPort(text)
			if !redirect.ValidService(service) {
				return fmt.Errorf("--service: want the kubernetes Service's cluster IP and port, such as 10.96.0.1:443, and got %q", text)
			}
			log, err := options.New(cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			return thisNode(cmd, false).Redirect(process.UntilSignal(cmd.Context()), service, func(err error) {
				if err != nil {
					log.Error(err, "Not renewing the rule, so kube-proxy takes over", "within", redirect.Lapse)
				} else {
					log.Info("Leading new connections to the proxy", "service", service.String())
				}
			})
		},
	}
	cmd.Flags().StringVar(&text, "service", "", "Cluster IP and port of the kubernetes Service.")
	options.AddFlags(cmd.Flags())
	return cmd
}

// Command xds-server finds a cluster's apiservers, probes them, and serves the
// weighted, ready ones over xDS.
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	_ "k8s.io/client-go/plugin/pkg/client/auth"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/process"
	"github.com/apilb/apilb/internal/program/ratelog"
	"github.com/apilb/apilb/internal/program/version"
	"github.com/apilb/apilb/internal/server/authn"
	"github.com/apilb/apilb/internal/server/authz"
	"github.com/apilb/apilb/internal/server/controlplane"
	"github.com/apilb/apilb/internal/server/serving"
	"github.com/apilb/apilb/internal/server/statuspage"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

func main() {
	process.CollectEarly()
	if err := newCommand().ExecuteContext(process.UntilSignal(context.Background())); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:           "xds-server",
		Short:         "Find a cluster's apiservers, probe them, and serve the weighted, ready ones over xDS",
		Example:       "  xds-server --kubeconfig admin.conf --listen 127.0.0.1:18000",
		Version:       version.String(),
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE:          func(cmd *cobra.Command, _ []string) error { return run(cmd.Context(), &o) },
	}
	o.addFlags(cmd.Flags())
	return cmd
}

func run(ctx context.Context, o *options) error {
	log, err := o.logging.New(os.Stderr)
	if err != nil {
		return err
	}
	ctx = klog.NewContext(ctx, log)
	ports, err := o.servingConfig(ctx)
	if err != nil {
		return err
	}
	config, err := o.controlPlaneConfig(log)
	if err != nil {
		return err
	}
	config.ServingTLS = ports.TLS
	plane, err := controlplane.New(config)
	if err != nil {
		return err
	}
	ports.OnRefusal = plane.XDS.Refused
	err = errors.Join(
		listen(ctx, "--listen", o.listen, &ports.Listener),
		listen(ctx, "--health-probe-bind-address", o.probeAddress, &ports.ProbeListener),
		listen(ctx, "--metrics-bind-address", o.metricsAddress, &ports.MetricsListener),
	)
	if err != nil {
		return err
	}

	registry := prometheus.NewRegistry()
	registry.MustRegister(append(plane.Metrics(), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))...)
	page := statuspage.New(plane)
	ports.Page, ports.Metrics, ports.Ready = page, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), plane.XDS.Ready

	// The control plane goes on probing through the shutdown delay.
	working, stop := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	var status apilbv1grpc.StatusServiceServer = plane
	if o.authenticates() {
		ports.Auth = authn.New(plane.Client.AuthenticationV1().TokenReviews(), o.tokenAudience, config.Credentials.Roots, diagnose(ctx, "Cannot review a token"))
		authorizer := authz.New(authz.Config{
			Reviews: plane.Client.AuthorizationV1().SubjectAccessReviews(), AlwaysAllow: o.alwaysAllow, Healthy: plane.Healthy,
			OnError: diagnose(ctx, "Cannot ask who may see the clients and the history"),
		})
		ports.Authorize = authorizer.Check
		status = controlplane.Restrict(plane, func(ctx context.Context) error { return authorizer.Check(ctx, authz.Status) })
		running.Go(func() { authorizer.Run(working) })
	}
	ports.Register = func(g *grpc.Server) {
		plane.XDS.Register(g)
		apilbv1grpc.RegisterStatusServiceServer(g, status)
	}
	running.Go(func() { plane.Run(working) })
	running.Go(func() { page.Record(working, plane.Servers) })
	log.Info("Serving", "address", ports.Listener.Addr().String(), "tls", ports.TLS != nil, "version", version.String())
	serving.Run(ctx, ports)
	stop()
	running.Wait()
	log.Info("Stopped")
	return nil
}

// diagnose returns what logs the errors of a request to the cluster, with their remedy.
func diagnose(ctx context.Context, message string) func(error) {
	logError := ratelog.New(ctx, message)
	return func(err error) { logError(kube.Diagnose(err)) }
}

func listen(ctx context.Context, flag, hostPort string, into *net.Listener) (err error) {
	if hostPort == "" {
		return nil
	}
	if *into, err = (&net.ListenConfig{}).Listen(ctx, "tcp", hostPort); err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	return nil
}

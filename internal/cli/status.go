package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/program/process"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	// fewClients are listed in the plain table, and manyClients otherwise.
	fewClients, manyClients = 20, 1000
	watchEvery              = 2 * time.Second
)

type statusOptions struct {
	cluster          clusterFlags
	output           string
	watch, noHeaders bool
}

func statusCommand() *cobra.Command {
	var o statusOptions
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the apiservers' health and load, and the connected clients",
		Long: "Show the apiservers' health and load, and the connected clients.\n\n" +
			"Any credential that xds-server accepts shows the apiservers. To list the clients, it needs the ClusterRole apilb-status, or apilb-node-status on kubeadm nodes.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	o.add(cmd)
	cmd.Flags().BoolVarP(&o.watch, "watch", "w", false, "Show it again every two seconds.")
	return cmd
}

func (o *statusOptions) add(cmd *cobra.Command) {
	o.cluster.addChoice(cmd.Flags())
	cmd.Flags().StringVarP(&o.output, "output", "o", "", "Output format: wide, json or yaml.")
	cmd.Flags().BoolVar(&o.noHeaders, "no-headers", false, "Leave out the tables' headers.")
	complete(cmd, "output", "wide, json, yaml")
}

// prepare checks the flags, and returns how to reach xds-server.
func (o *statusOptions) prepare() (config bootstrap.Config, err error) {
	if o.output, err = parseOutput(o.output, "table", "wide", "json", "yaml"); err != nil {
		return config, err
	}
	return o.cluster.xdsServers()
}

func (o *statusOptions) run(cmd *cobra.Command) error {
	config, err := o.prepare()
	if err != nil {
		return err
	}
	limit := uint32(manyClients)
	if o.output == "table" {
		limit = fewClients
	}
	ctx, out := process.UntilSignal(cmd.Context()), cmd.OutOrStdout()
	for first := true; ctx.Err() == nil; first = false {
		view, err := fleet.Ask(ctx, config, limit)
		if err == nil && len(view.Status.GetServers()) == 0 {
			err = errors.New("xds-server knows no apiserver yet: see its log, and check that it can reach a server in its kubeconfig")
		}
		switch {
		case ctx.Err() != nil:
		case err != nil && first:
			return err
		case err != nil:
			cmd.PrintErrln("warning:", err)
		default:
			o.separate(out, first)
			if err := o.print(out, view.Status); err != nil {
				return err
			}
			warn(cmd, view)
		}
		if !o.watch {
			break
		}
		select {
		case <-time.After(watchEvery):
		case <-ctx.Done():
		}
	}
	return nil
}

func warn(cmd *cobra.Command, view fleet.View) {
	for _, err := range view.Unreached {
		cmd.PrintErrln("warning: its clients are not counted:", printable(err.Error()))
	}
	if problem := view.Status.GetPolicyError(); problem != "" {
		cmd.PrintErrln("warning: the last good policy stays in force:", printable(problem))
	}
	for _, warning := range view.Status.GetWarnings() {
		cmd.PrintErrln("warning:", printable(warning))
	}
}

func (o *statusOptions) separate(out io.Writer, first bool) {
	switch {
	case !o.watch || o.output == "json":
	case o.output == "yaml":
		fmt.Fprintln(out, "---")
	case term.IsTerminal(int(os.Stdout.Fd())):
		fmt.Fprint(out, "\x1b[H\x1b[2J")
	case !first:
		fmt.Fprintln(out)
	}
}

func (o *statusOptions) print(out io.Writer, status *apilbv1.GetStatusResponse) error {
	if o.output == "json" || o.output == "yaml" {
		text, err := protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(status)
		if err != nil {
			return err
		}
		return printDocument(out, text, o.output)
	}
	if !o.noHeaders {
		fmt.Fprintf(out, "%s.\n\n", headline(allServers(status)))
	}
	o.printServers(out, "SERVER", allServers(status))
	if len(status.GetEtcdMembers()) > 0 {
		fmt.Fprintln(out)
		o.printServers(out, "ETCD MEMBER", status.GetEtcdMembers())
	}
	if len(status.GetClients()) > 0 {
		fmt.Fprintln(out)
		o.printClients(out, status.GetClients())
	}
	if !o.noHeaders {
		affinity := xdsproto.AffinityFromProto(status.GetAffinity()).String()
		if status.GetAffinity() == apilbv1.Affinity_AFFINITY_RESOURCE {
			affinity += " (sidecars cannot see resources, and use client)"
		}
		fmt.Fprintf(out, "\nClients: %d, of which %d shown and %d not up to date. Default affinity: %s.\n",
			status.GetClientCount(), len(status.GetClients()), status.GetStaleClientCount(), affinity)
	}
	return nil
}

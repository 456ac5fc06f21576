package cli

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/protobuf/encoding/protojson"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/program/process"
	"github.com/apilb/apilb/internal/server/weights"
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
	xds              xdsFlags
	output           string
	watch, noHeaders bool
}

func statusCommand() *cobra.Command {
	var o statusOptions
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the apiservers' health and load, and the connected clients",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	o.cluster.addChoice(cmd.Flags())
	o.xds.add(cmd.Flags())
	cmd.Flags().StringVarP(&o.output, "output", "o", "", "Output format: wide, json or yaml.")
	cmd.Flags().BoolVarP(&o.watch, "watch", "w", false, "Show it again every two seconds.")
	cmd.Flags().BoolVar(&o.noHeaders, "no-headers", false, "Leave out the tables' headers.")
	complete(cmd, "output", "wide, json, yaml")
	return cmd
}

func (o *statusOptions) run(cmd *cobra.Command) (err error) {
	if o.output, err = parseOutput(o.output, "table", "wide", "json", "yaml"); err != nil {
		return err
	}
	if err := o.xds.follow(&o.cluster); err != nil {
		return err
	}
	config, err := o.xds.config()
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
	o.printServers(out, "SERVER", status.GetServers())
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

func (o *statusOptions) printServers(out io.Writer, title string, servers []*apilbv1.ServerStatus) {
	var total float64
	for _, s := range servers {
		total += s.GetRequestRate()
	}
	rows := [][]string{{title, "HEALTH", "STATE", "WEIGHT", "LATENCY", "SHARE", "STREAMS", "WHY", "REQUESTS/S", "SINCE", "ADDRESS", "NODE", "ZONE", "VERSION"}}
	for _, s := range servers {
		state, latency, share, since := "", "", "", ""
		if s.GetDraining() {
			state = "draining"
		} else if s.GetLeader() {
			state = "leader"
		}
		if s.GetHealth() != apilbv1.Health_HEALTH_UNHEALTHY {
			latency = s.GetLatency().AsDuration().Round(100 * time.Microsecond).String()
		}
		if total > 0 {
			share = fmt.Sprintf("%.0f%%", 100*s.GetRequestRate()/total)
		}
		if s.GetSince() != nil {
			since = duration.HumanDuration(time.Since(s.GetSince().AsTime()))
		}
		rows = append(rows, []string{
			s.GetName(), strings.ToLower(strings.TrimPrefix(s.GetHealth().String(), "HEALTH_")), state,
			fmt.Sprintf("%.5g/%d", math.Round(10*float64(s.GetWeight())/weights.Scale)/10, s.GetOperatorWeight()), latency, share,
			strconv.FormatUint(s.GetOpenStreams(), 10), why(s),
			fmt.Sprintf("%.1f", s.GetRequestRate()), since, s.GetAddress(), s.GetNode(), s.GetZone(), s.GetVersion(),
		})
	}
	o.printTable(out, rows, 8)
}

// why says what is against a server's health, and how it differs from the others.
func why(s *apilbv1.ServerStatus) string {
	var all []string
	if s.GetReason() != "" {
		all = append(all, s.GetReason())
	}
	for _, d := range s.GetDifferences() {
		all = append(all, d.GetDetail())
	}
	return strings.Join(all, "; ")
}

func (o *statusOptions) printClients(out io.Writer, clients []*apilbv1.ClientStatus) {
	rows := [][]string{{"CLIENT", "KIND", "AFFINITY", "STATE", "FROM", "AGE"}}
	for _, c := range clients {
		state := "behind"
		if c.GetRejection() != "" {
			state = "rejected: " + c.GetRejection()
		} else if c.GetUpToDate() {
			state = "up to date"
		}
		rows = append(rows, []string{
			c.GetId(), c.GetKind(), xdsproto.AffinityFromProto(c.GetAffinity()).String(), state,
			c.GetPeer(), duration.HumanDuration(time.Since(c.GetConnected().AsTime())),
		})
	}
	o.printTable(out, rows, 4)
}

// printTable prints the first narrow columns, or all for -o wide.
func (o *statusOptions) printTable(out io.Writer, rows [][]string, narrow int) {
	if o.noHeaders {
		rows = rows[1:]
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		if o.output != "wide" {
			row = row[:narrow]
		}
		for i, cell := range row {
			row[i] = cmp.Or(printable(cell), "-")
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	table.Flush()
}

func statusCommands() []*cobra.Command { return []*cobra.Command{statusCommand()} }

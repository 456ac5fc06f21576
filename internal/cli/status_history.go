package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/server/history"
	"github.com/apilb/apilb/pkg/snapshot"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// fewMoves are named in the plain table.
const fewMoves = 3

func historyCommand() *cobra.Command {
	var o statusOptions
	var since time.Duration
	cmd := &cobra.Command{
		Use:   "history",
		Short: "Show what has happened to the apiservers, and which clients moved",
		Long: "Show what has happened to the apiservers, and which clients moved.\n\n" +
			"If xds-server asks for credentials, yours need the ClusterRole apilb-status, or apilb-node-status on kubeadm nodes.",
		Example: "  apilb history --since 12h",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if since < 0 {
				return fmt.Errorf("--since: %v is negative; give how far to look back, such as 12h", since)
			}
			config, err := o.prepare()
			if err != nil {
				return err
			}
			view, err := fleet.History(cmd.Context(), config)
			if err != nil {
				return err
			}
			changes := view.Status.GetHistory()
			if len(changes) == 0 {
				// Every replica that keeps one has at least its own start.
				return errors.New("this xds-server keeps no history: upgrade it, or read its log")
			}
			changes = slices.DeleteFunc(changes, func(c *apilbv1.Change) bool { return since > 0 && time.Since(c.GetTime().AsTime()) > since })
			defer warn(cmd, view)
			return o.printHistory(cmd.OutOrStdout(), changes)
		},
	}
	o.add(cmd)
	cmd.Flags().DurationVar(&since, "since", 0, "Show only what is newer than this. 0 shows all.")
	return cmd
}

func (o *statusOptions) printHistory(out io.Writer, changes []*apilbv1.Change) error {
	if o.output == "json" || o.output == "yaml" {
		items := make([]string, len(changes))
		for i, c := range changes {
			text, err := protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(c)
			if err != nil {
				return err
			}
			items[i] = string(text)
		}
		return printDocument(out, []byte(`{"history":[`+strings.Join(items, ",")+`]}`), o.output)
	}
	rows := [][]string{{"TIME", "SERVER", "CHANGE", "WHY"}}
	for _, c := range changes {
		server, why := c.GetServer(), c.GetCause()
		if c.GetCluster() == snapshot.Etcd {
			server = "etcd/" + server
		}
		if c.GetMoveCount() > 0 {
			why += "; " + o.describeMoves(c)
		}
		rows = append(rows, []string{c.GetTime().AsTime().Local().Format(clockFormat), server, history.Word(c.GetKind()), why})
	}
	o.printTable(out, rows, len(rows[0]))
	return nil
}

func (o *statusOptions) describeMoves(c *apilbv1.Change) string {
	var all []string
	for i, m := range c.GetMoves() {
		if i < fewMoves || o.output == "wide" {
			all = append(all, m.GetClient()+" to "+cmp.Or(m.GetTo(), "no working member"))
		}
	}
	if more := int(c.GetMoveCount()) - len(all); more > 0 {
		all = append(all, fmt.Sprintf("and %d more", more))
	}
	return "moved " + strings.Join(all, ", ")
}

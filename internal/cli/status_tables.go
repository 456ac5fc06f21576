package cli

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/apilb/apilb/internal/server/weights"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// clockFormat has the zone, since the reader will compare it with other logs.
const clockFormat = "2006-01-02 15:04:05 MST"

// allServers returns the members and the lost together, in order of name.
func allServers(status *apilbv1.GetStatusResponse) []*apilbv1.ServerStatus {
	all := slices.Concat(status.GetServers(), status.GetLostServers())
	slices.SortStableFunc(all, func(a, b *apilbv1.ServerStatus) int { return cmp.Compare(a.GetName(), b.GetName()) })
	return all
}

func healthWord(s *apilbv1.ServerStatus) string {
	switch {
	case s.GetLost() != nil && s.GetDraining():
		return "down on purpose"
	case s.GetLost() != nil:
		return "lost"
	default:
		return strings.ToLower(strings.TrimPrefix(s.GetHealth().String(), "HEALTH_"))
	}
}

// headline says how many apiservers are serving, and what keeps the rest from it.
func headline(servers []*apilbv1.ServerStatus) string {
	counts := map[string]int{}
	for _, s := range servers {
		if s.GetDraining() && s.GetLost() == nil {
			counts["draining"]++
		} else {
			counts[healthWord(s)]++
		}
	}
	var rest []string
	for _, word := range []string{"lost", "unhealthy", "degraded", "down on purpose", "draining"} {
		if counts[word] > 0 {
			rest = append(rest, fmt.Sprint(counts[word], " ", word))
		}
	}
	return strings.TrimSuffix(fmt.Sprintf("%d of %d apiservers serving: %s", counts["healthy"], len(servers), strings.Join(rest, ", ")), ": ")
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
			// Scripts split the first columns at spaces, so WHY says that it is on purpose.
			s.GetName(), strings.Fields(healthWord(s))[0], state,
			fmt.Sprintf("%.5g/%d", math.Round(10*float64(s.GetWeight())/weights.Scale)/10, s.GetOperatorWeight()), latency, share,
			strconv.FormatUint(s.GetOpenStreams(), 10), why(s),
			fmt.Sprintf("%.1f", s.GetRequestRate()), since, s.GetAddress(), s.GetNode(), s.GetZone(), s.GetVersion(),
		})
	}
	o.printTable(out, rows, 8)
}

// why says what is against a server's health, what it cannot do, how it differs from the others, and who drained it.
func why(s *apilbv1.ServerStatus) string {
	all := []string{s.GetReason()}
	if s.GetLost() != nil {
		all[0] = "since " + s.GetSince().AsTime().Local().Format(clockFormat) + ": " + s.GetReason()
		if s.GetDraining() {
			all[0] = "on purpose, " + all[0]
		}
	}
	for _, p := range s.GetProblems() {
		if p.GetShared() {
			all = append(all, p.GetDetail()+" (on every working server)")
		} else {
			all = append(all, p.GetDetail())
		}
	}
	for _, d := range s.GetDifferences() {
		all = append(all, d.GetDetail())
	}
	if owner, reason := s.GetDrainOwner(), s.GetDrainReason(); owner != "" || reason != "" {
		all = append(all, strings.TrimSuffix(strings.TrimSuffix("drained by "+owner, " by ")+": "+reason, ": "))
	}
	// A problem may be the reason too, and a difference may say the same at more length.
	var distinct []string
	for i, text := range all {
		repeats := func(later string) bool {
			return later == text || strings.HasPrefix(later, text+",") || strings.HasPrefix(later, text+" (")
		}
		if text != "" && !slices.ContainsFunc(all[i+1:], repeats) {
			distinct = append(distinct, text)
		}
	}
	return strings.Join(distinct, "; ")
}

func (o *statusOptions) printClients(out io.Writer, clients []*apilbv1.ClientStatus) {
	rows := [][]string{{"CLIENT", "KIND", "AFFINITY", "STATE", "SERVER", "FROM", "AGE"}}
	for _, c := range clients {
		state := "behind"
		if c.GetRejection() != "" {
			state = "rejected: " + c.GetRejection()
		} else if c.GetUpToDate() {
			state = "up to date"
		}
		var servers []string
		for _, s := range c.GetServers() {
			servers = append(servers, s.GetName())
		}
		rows = append(rows, []string{
			c.GetId(), c.GetKind(), xdsproto.AffinityFromProto(c.GetAffinity()).String(), state, strings.Join(servers, ","),
			c.GetPeer(), duration.HumanDuration(time.Since(c.GetConnected().AsTime())),
		})
	}
	o.printTable(out, rows, 5)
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

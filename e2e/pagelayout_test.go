package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/internal/server/statuspage"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

type fixedStatus struct {
	apilbv1grpc.UnimplementedStatusServiceServer
	status *status
}

func (f fixedStatus) GetStatus(context.Context, *apilbv1.GetStatusRequest) (*status, error) {
	return f.status, nil
}

// badNight has long texts and markup wherever a peer chooses them, and a replica that restarted at the given time.
func badNight(restart time.Time) *status {
	const (
		a, b, c, d = "192.0.2.11:6443", "192.0.2.12:6443", "192.0.2.13:6443", "[2001:db8:85a3:8d3:1319:8a2e:370:7348]:6443"
		operator   = "cluster-autoscaler-aws-cluster-autoscaler-7d9c5b6f48-x2x9k/cluster-autoscaler"
		node       = "ip-10-123-145-167.eu-central-1.compute.internal"
		markup     = "<img src=x>"
		unreached  = "cannot reach the aggregated API v1beta1.metrics.k8s.io, which 2 of 3 can"
	)
	at := func(after time.Duration) *timestamppb.Timestamp { return timestamppb.New(restart.Add(after)) }
	change := func(after time.Duration, kind apilbv1.ChangeKind, server, cause string, moves ...*apilbv1.Move) *apilbv1.Change {
		return &apilbv1.Change{Time: at(after), Kind: kind, Server: server, Cause: cause, Moves: moves, MoveCount: uint32(20 * len(moves))}
	}
	healthy, unhealthy, latency := apilbv1.Health_HEALTH_HEALTHY, apilbv1.Health_HEALTH_UNHEALTHY, durationpb.New(3200*time.Microsecond)
	client := func(id, kind, peer, rejection string, servers ...string) *apilbv1.ClientStatus {
		c := &apilbv1.ClientStatus{Id: id, Kind: kind, Peer: peer, Affinity: apilbv1.Affinity_AFFINITY_CLIENT, UpToDate: rejection == "", Rejection: rejection}
		for _, s := range servers {
			c.Servers = append(c.Servers, &apilbv1.ClientLoad{Name: s})
		}
		return c
	}
	return &status{
		Affinity: apilbv1.Affinity_AFFINITY_CLIENT, ClientCount: 120, StaleClientCount: 1,
		Warnings: []string{"the policy names no server " + node + markup},
		Servers: []*apilbv1.ServerStatus{
			{
				Name: a, Node: node, Health: healthy, Since: at(time.Second), Weight: 10000, OperatorWeight: 100, Latency: latency, RequestRate: 1240.5, OpenStreams: 12840,
				Problems: []*apilbv1.Problem{{Detail: "its certificate expires in 5 days", Shared: true}},
			},
			{
				Name: b, Node: "cp-2", Health: unhealthy, Since: at(5 * time.Minute), OperatorWeight: 100, Latency: latency, Reason: unreached,
				Problems: []*apilbv1.Problem{{Detail: unreached}, {Detail: "12 clients report that it fails create configmaps " + markup}},
			},
			{
				Name: c, Node: "cp-3", Health: healthy, Since: at(3 * time.Minute), Weight: 10000, OperatorWeight: 100, Latency: latency,
				Draining: true, DrainOwner: "apilb roll (ana@laptop)" + markup, DrainReason: "came back with other keys " + markup,
				Differences: []*apilbv1.Difference{{Detail: "has other ServiceAccount keys than 2 of 3"}, {Detail: "lacks batch/v1 " + markup}},
			},
		},
		LostServers: []*apilbv1.ServerStatus{{Name: d, Health: unhealthy, Since: at(-30 * time.Hour), Lost: at(-30 * time.Hour), OperatorWeight: 100, Reason: "/readyz is not answered"}},
		History: []*apilbv1.Change{
			change(-30*time.Hour, apilbv1.ChangeKind_CHANGE_KIND_LOST, d, "no longer a member; last seen: /readyz is not answered"),
			change(-4*time.Minute, apilbv1.ChangeKind_CHANGE_KIND_STOPPED, "", "xds-server"),
			change(0, apilbv1.ChangeKind_CHANGE_KIND_STARTED, "", "xds-server v0.1.0"),
			change(2*time.Minute, apilbv1.ChangeKind_CHANGE_KIND_DRAINED, c, "by the policy"),
			change(5*time.Minute, apilbv1.ChangeKind_CHANGE_KIND_UNHEALTHY, b, unreached),
			change(5*time.Minute, apilbv1.ChangeKind_CHANGE_KIND_FAILOVER, b, "xds-server found it unhealthy", &apilbv1.Move{Client: operator, To: a}, &apilbv1.Move{Client: node, To: a}),
		},
		Clients: []*apilbv1.ClientStatus{
			client("envoy-7", "envoy", "[2001:db8:85a3:8d3:1319:8a2e:370:7349]:51234", "malformed IP address: "+node+markup),
			client(operator, "clientlb", "10.244.13.201:51234", "", a, c),
			client(node, "apilb-proxy", "10.123.145.167:40022", "", a),
			client(strings.Repeat("0123456789abcdef", 16), strings.Repeat("kind", 20), "10.0.0.9:1024", "", d),
		},
	}
}

// layoutFaults lists what reaches past the side of the window, and each text that is wrapped though its column is narrow, or is drawn tiny.
const layoutFaults = `[...document.querySelectorAll("html, body *")].flatMap((node) => {
	const box = node.getBoundingClientRect(), name = node.tagName + " " + node.textContent.slice(0, 30);
	if (box.width === 0) return [];
	if (box.left < 0 || box.right > window.visualViewport.width + 1 || node.clientWidth > 0 && node.scrollWidth > node.clientWidth + 1) return [name + " overflows"];
	if (node.tagName === "text") return box.height < 11 ? [name + " is tiny"] : [];
	if (node.tagName !== "TD") return [];
	const texts = document.createTreeWalker(node, NodeFilter.SHOW_TEXT), range = document.createRange();
	while (texts.nextNode()) {
		range.selectNode(texts.currentNode);
		if (range.getClientRects().length > 1 && box.width < 160) return [name + " is crushed"];
	}
	return [];
})`

// With APILB_SCREENSHOTS set to a folder, this saves a picture for each width.
func TestThePageFitsAPhoneAndShowsEveryFinding(t *testing.T) {
	restart := time.Now().Add(-10 * time.Minute)
	night := badNight(restart)
	mux := http.NewServeMux()
	mux.Handle("/", statuspage.New(fixedStatus{status: night}))
	mux.HandleFunc("/history.json", func(w http.ResponseWriter, _ *http.Request) {
		var samples []map[string]any
		for after := time.Duration(0); after < 10*time.Minute; after += 2 * time.Second {
			rates := map[string]float64{night.GetServers()[0].GetName(): 1200 + 40*math.Sin(after.Minutes()*5)}
			samples = append(samples, map[string]any{"time": restart.Add(after).UnixMilli(), "rates": rates})
		}
		_ = json.NewEncoder(w).Encode(samples)
	})
	site := httptest.NewServer(mux)
	t.Cleanup(site.Close)
	page := browse(t, site.URL)

	// 1100 px is about the narrowest window that has columns.
	for _, width := range []int64{320, 390, 768, 1100, 1280} {
		var faults []string
		cluster.Must(t, chromedp.Run(page.tab, chromedp.EmulateViewport(width, 844), chromedp.Reload()))
		page.holds(`document.querySelector("#chart polyline") !== null`)
		cluster.Must(t, chromedp.Run(page.tab, chromedp.Evaluate(layoutFaults, &faults)))
		if len(faults) > 0 {
			t.Errorf("at %d px: %q", width, faults)
		}
		if dir := os.Getenv("APILB_SCREENSHOTS"); dir != "" {
			page.save(filepath.Join(dir, fmt.Sprintf("page-%d.png", width)))
		}

		page.row("servers", "192.0.2.11", "or earlier", "Problem on every server: its certificate expires")
		page.row("servers", "192.0.2.12", "Problem: cannot reach the aggregated API", "create configmaps <img src=x>")
		page.row("servers", "192.0.2.13", "Differs: lacks batch/v1 <img src=x>", "Drained by apilb roll (ana@laptop)<img src=x>: came back with other keys <img src=x>")
	}
	page.holds(`!document.querySelector("img") && document.querySelector("#findings").innerText === "2 with a problem, 1 unlike the others"`)
	page.holds(fmt.Sprintf(`/started at .*%s.*down since .*%s/.test(document.querySelector("#blind").innerText)`,
		restart.Format(time.TimeOnly), restart.Add(-4*time.Minute).Format(time.TimeOnly)))
	page.holds(`document.querySelector("#chart").textContent.includes("no data")`)
}

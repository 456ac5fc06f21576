package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	adsv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/internal/kube/policy"
	"github.com/apilb/apilb/internal/testutil/testpki"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/internal/xds/xdsproto"
	"github.com/apilb/apilb/pkg/snapshot"
)

// shippedRules returns the rules with other waits, and the alerts' names.
func shippedRules(t *testing.T, shorten func(time.Duration) time.Duration) (rules string, alerts []string) {
	t.Helper()
	rules = regexp.MustCompile(`(for|interval): \w+`).ReplaceAllStringFunc(string(read(t, "deploy/monitoring/alerts.yaml")), func(line string) string {
		key, wait, _ := strings.Cut(line, ": ")
		return fmt.Sprintf("%s: %dms", key, shorten(must(time.ParseDuration(wait))(t)).Milliseconds())
	})
	for _, m := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(rules, -1) {
		alerts = append(alerts, m[1])
	}
	return rules, alerts
}

func TestEachAlertFiresForItsFault(t *testing.T) {
	c := shared(t)
	rules, alerts := shippedRules(t, func(time.Duration) time.Duration { return time.Second })
	first, second := cluster.Address(cluster.IP(1)), cluster.Address(cluster.IP(1))
	prometheus, fired := cluster.StartPrometheus(t, rules, first, second), map[string]bool{}
	firing := func(alert string, server *cluster.APIServer) string {
		if server == nil {
			return fmt.Sprintf(`ALERTS{alertstate="firing",alertname=%q}`, alert)
		}
		return fmt.Sprintf(`ALERTS{alertstate="firing",alertname=%q,server=%q}`, alert, server.Advertised)
	}
	fires := func(alert string, server *cluster.APIServer) {
		t.Helper()
		prometheus.AwaitData(t, firing(alert, server))
		fired[alert] = true
	}
	quiet := func() {
		t.Helper()
		prometheus.AwaitData(t, "absent(ALERTS) and on () apilb_server_healthy")
	}
	fires("ApilbControlPlaneDown", nil)
	x := c.XDS(t, "--metrics-bind-address="+first)
	quiet()

	// A second replica cannot reach one server, has a certificate for a day, and writes endpoints that the apiservers write too.
	cert, key := testpki.NewCA("xds").IssueFor(24*time.Hour, "xds", "xds").Write(cluster.Dir(t), "xds")
	static := []string{"--discovery=static", "--static-servers=" + c.Servers[0].Advertised + "," + c.Servers[1].Advertised + "," + c.Servers[2].Advertised}
	odd := c.LaunchXDS(t, cluster.IP(1), x.Namespace, append(static, "--metrics-bind-address="+second, "--write-endpoints",
		"--address-map="+c.Servers[1].Advertised+"="+cluster.Address(cluster.IP(9)), "--tls-cert-file="+cert, "--tls-private-key-file="+key, "--client-ca-file="+c.CAFile)...)
	fires("ApilbReplicasDisagree", c.Servers[1])
	fires("ApilbCertificateExpiring", nil)
	fires("ApilbWriteBackStandingBack", nil)
	odd.Kill()
	c.Heal(t)
	quiet()

	c.Operate(t, x, "drain", c.Servers[0].Advertised).OK(t)
	fires("ApilbServerLeftDrained", c.Servers[0])
	c.Operate(t, x, "undrain", c.Servers[0].Advertised).OK(t)
	quiet()

	must(c.Servers[0].Admin.CoreV1().ConfigMaps(x.Namespace).Update(t.Context(),
		&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: policy.Name}, Data: map[string]string{policy.Key: "version: 99"}}, metav1.UpdateOptions{}))(t)
	fires("ApilbPolicyInvalid", nil)

	conn := must(bootstrap.Server{Address: x.Address}.Dial())(t)
	defer conn.Close()
	stream := must(adsv3.NewAggregatedDiscoveryServiceClient(conn).StreamAggregatedResources(t.Context()))(t)
	request := &adsv3.DiscoveryRequest{TypeUrl: xdsproto.EndpointType, ResourceNames: []string{snapshot.APIServers}}
	cluster.Must(t, stream.Send(request))
	request.ResponseNonce, request.ErrorDetail = must(stream.Recv())(t).GetNonce(), grpcstatus.New(codes.InvalidArgument, "no").Proto()
	cluster.Must(t, stream.Send(request))
	fires("ApilbUpdatesRejected", nil)
	cluster.Must(t, stream.Send(&adsv3.DiscoveryRequest{ResourceNames: make([]string, 101)}))
	fires("ApilbClientsRefused", nil)
	x.AwaitLog(t, "a request may name at most 100 resources")

	hung, killed := c.Servers[1], c.Servers[2]
	hung.Hang()
	killed.Kill()
	fires("ApilbNoSpareServer", nil)
	fires("ApilbServerLost", hung)
	fires("ApilbServerLost", killed)
	fires("ApilbMostServersDown", nil)
	prometheus.AwaitData(t, "absent("+firing("ApilbServerUnhealthy", nil)+" or "+firing("ApilbOutage", nil)+")")
	resume := c.Servers[0].Hang()
	fires("ApilbOutage", nil)
	resume()
	prometheus.AwaitData(t, "absent("+firing("ApilbOutage", nil)+")")

	// A server on the operator's own list stays a member.
	x.Kill()
	c.LaunchXDS(t, cluster.IP(1), c.Namespace(t), append(static, "--metrics-bind-address="+second)...)
	fires("ApilbServerUnhealthy", hung)
	fires("ApilbServerUnhealthy", killed)

	runbooks := string(must(os.ReadFile("../docs/operations.md"))(t))
	for _, alert := range alerts {
		if !fired[alert] && !toldOf(alert) || !strings.Contains(runbooks, "| `"+alert+"` |") {
			t.Errorf("%s needs a fault in this test or a story, and a runbook", alert)
		}
	}
}

func TestNoAlertFiresDuringARoll(t *testing.T) {
	c := shared(t)
	x := c.XDS(t)
	rules, _ := shippedRules(t, func(wait time.Duration) time.Duration { return wait / 50 })
	prometheus := cluster.StartPrometheus(t, rules, x.Address)
	rollAll(t, c, x)
	// Prometheus saw each server down, so the silence means something.
	prometheus.AwaitData(t, "sum(max_over_time(apilb_server_lost[1h])) == 3 and sum(apilb_server_healthy) == 3")
	// Restarts here are short, so the alert for a loss must not even begin to wait.
	for _, alerts := range []string{`ALERTS{alertstate="firing"}`, `ALERTS{alertname="ApilbServerLost"}`} {
		if got := must(prometheus.Query(t, "last_over_time("+alerts+"[1h])"))(t); len(got) > 0 {
			t.Errorf("got %v", got)
		}
	}
	t.Log("\n" + ask(t, x, "history"))
}

func TestAProxyIsScrapedByItsNodeAndCountsRequests(t *testing.T) {
	c := shared(t)
	x, ip, nodes := c.XDS(t), cluster.IP(3), c.Servers[1].Admin.CoreV1().Nodes()
	proxy := c.ReadingProxy(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, c.Servers[0]), "--metrics-bind-address", ip+":7446")
	must(nodes.Create(t.Context(), &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "scraped"}, Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: ip}}},
	}, metav1.CreateOptions{}))(t)
	defer func() { cluster.Must(t, nodes.Delete(t.Context(), "scraped", metav1.DeleteOptions{})) }()
	rules, _ := shippedRules(t, func(time.Duration) time.Duration { return time.Second })
	// Prometheus is in no pod here, and other tests' Nodes have addresses that are not ours to scrape.
	prometheus := cluster.RunPrometheus(t, rules, strings.NewReplacer("30s", "500ms", "- role: node",
		fmt.Sprintf("- {role: node, kubeconfig_file: %q, selectors: [{role: node, field: metadata.name=scraped}]}", c.KubeconfigFor(t, c.Servers[1], c.Token)),
	).Replace(string(read(t, "deploy/monitoring/scrape-proxies.yaml"))))

	reading := clientFor(proxy.Config()).CoreV1().Namespaces()
	for range 5 {
		must(reading.Watch(t.Context(), metav1.ListOptions{}))(t)
	}
	must(clientFor(c.Config(proxy.Address)).CoreV1().Namespaces().Watch(t.Context(), metav1.ListOptions{}))(t)
	prometheus.AwaitData(t, `sum(apilb_client_requests_total{job="apilb-proxy",instance="scraped"}) >= 5`)
	x.AwaitStatus(t, "counts open watches as streams, and not as requests", func(s *status) bool {
		home := server(s, c.Servers[0])
		return home.GetOpenStreams() == 6 && home.GetRequestRate() == 0
	})
	x.AwaitStatus(t, "counts the requests that the proxy reads", func(s *status) bool {
		must(reading.Get(t.Context(), "default", metav1.GetOptions{}))(t)
		return server(s, c.Servers[0]).GetRequestRate() > 0
	})

	proxy.Kill()
	prometheus.AwaitData(t, `ALERTS{alertstate="firing",alertname="ApilbProxyDown",instance="scraped"}`)
}

func TestEveryQueryOfTheDashboardReturnsData(t *testing.T) {
	c := shared(t)
	x, metrics := c.XDS(t), cluster.Address(cluster.IP(3))
	proxy := cluster.Proxy(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, c.Servers[0]), "--metrics-bind-address", metrics)
	prometheus := cluster.StartPrometheus(t, "groups: []", x.Address, metrics)
	must(clientFor(c.Config(proxy.Address)).CoreV1().Namespaces().Watch(t.Context(), metav1.ListOptions{}))(t)
	c.Servers[0].Hang()

	var dashboard struct {
		Panels []struct {
			Type, Title string
			Targets     []struct{ Expr string }
		}
	}
	cluster.Must(t, json.Unmarshal(must(os.ReadFile("../deploy/monitoring/dashboard.json"))(t), &dashboard))
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 && panel.Type != "row" {
			t.Errorf("%q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			prometheus.AwaitData(t, target.Expr)
		}
	}
	prometheus.AwaitData(t, "sum(increase(apilb_xds_failovers_total[5m])) > 0")
}

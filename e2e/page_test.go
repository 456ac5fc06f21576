package e2e

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/pkg/balancer"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

type browser struct {
	t   *testing.T
	tab context.Context
}

func browse(t *testing.T, url string) browser {
	t.Helper()
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(cluster.Program(t, programs.Chromium)), chromedp.WindowSize(1250, 870),
		chromedp.WSURLReadTimeout(cluster.Patience), chromedp.Flag("disable-component-update", true), chromedp.NoSandbox)
	ctx, cancel := context.WithTimeout(t.Context(), 3*cluster.Patience)
	t.Cleanup(cancel)
	ctx, closeBrowser := chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(closeBrowser)
	ctx, closeTab := chromedp.NewContext(ctx)
	t.Cleanup(closeTab)
	cluster.Must(t, chromedp.Run(ctx, chromedp.Navigate(url)))
	return browser{t, ctx}
}

func (b browser) holds(expression string) {
	b.t.Helper()
	cluster.Must(b.t, chromedp.Run(b.tab, chromedp.Poll(expression, nil, chromedp.WithPollingTimeout(cluster.Patience))))
}

func (b browser) save(path string) {
	b.t.Helper()
	var picture []byte
	cluster.Must(b.t, chromedp.Run(b.tab, chromedp.FullScreenshot(&picture, 100)))
	cluster.Must(b.t, os.WriteFile(path, picture, 0o600))
}

// row waits for a row of a table to have all the texts.
func (b browser) row(table string, wants ...string) {
	b.t.Helper()
	cluster.Eventually(b.t, fmt.Sprintf("#%s has a row with %q", table, wants), func() error {
		var rows []string
		err := chromedp.Run(b.tab, chromedp.Evaluate(`[...document.querySelectorAll("#`+table+` tr")].map((row) => row.innerText)`, &rows))
		for _, row := range rows {
			if !slices.ContainsFunc(wants, func(want string) bool { return !strings.Contains(row, want) }) {
				return nil
			}
		}
		return fmt.Errorf("the rows are %q (%w)", rows, err)
	})
}

// homedOn returns the first ID of a pattern that prefers a server.
func homedOn(c *cluster.Cluster, home *cluster.APIServer, pattern string) string {
	var endpoints []balancer.Endpoint
	for _, s := range c.Servers {
		endpoints = append(endpoints, balancer.Endpoint{Name: s.Advertised})
	}
	for n := 1; ; n++ {
		id := fmt.Sprintf(pattern, n)
		if c.Servers[balancer.NewPicker(endpoints, balancer.AffinityClient, balancer.Client{ID: id}).Order()[0]] == home {
			return id
		}
	}
}

func TestThePageFollowsTheClusterAndKeepsTextAsText(t *testing.T) {
	c := shared(t)
	x := c.XDS(t)
	const markup = `<img src=x onerror="document.title='owned'">`
	id := homedOn(c, c.Servers[0], markup+"%d")
	lb := cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap, ID: id})
	envoy := cluster.Envoy(t, "--xds-server", x.Address, "--id", homedOn(c, c.Servers[1], "envoy-%d"))
	must(clientFor(c.Config(envoy.Address)).CoreV1().Namespaces().Watch(t.Context(), metav1.ListOptions{}))(t)

	page := browse(t, "http://"+x.Address+"/")
	page.holds(`document.querySelector("h1").textContent === "3 of 3 apiservers serving" && document.querySelectorAll("#chart polyline").length >= 3`)
	page.holds(`document.querySelector("#blind").innerText.includes("started at")`)
	// A client that has sent nothing has a server too.
	page.row("clients", id, c.Servers[0].Advertised)
	page.row("clients", "envoy", c.Servers[1].Advertised)

	must(clientFor(lb.Config()).CoreV1().Namespaces().Watch(t.Context(), metav1.ListOptions{}))(t)
	c.Servers[0].Hang()
	page.row("servers", c.Servers[0].Advertised, "is not answered")
	page.row("history", "failover", id)
	page.holds(`!document.querySelector("img") && document.title === "apilb status"`)
	x.Kill()
	page.holds(`!document.querySelector("#problem").hidden`)
}

// APILB_LOOK_AFTER=10m sets how long after the incident the page is opened. With APILB_SCREENSHOT set to a path, this takes the README's picture.
func TestAnIncidentCanBeExplainedAfterwards(t *testing.T) {
	c := shared(t)
	after := must(time.ParseDuration(cmp.Or(os.Getenv("APILB_LOOK_AFTER"), "10s")))(t)
	hung, cut, left := c.Servers[0], c.Servers[1], c.Servers[2]
	x, run := c.XDS(t), traffic.Start(t, c)
	// A second replica must not double the Events, or the lines of apilb history.
	twin := c.LaunchXDS(t, cluster.IP(1), x.Namespace)
	twin.AwaitHealthy(t, c.Servers...)
	ids, mix := map[*cluster.APIServer][]string{}, traffic.Mix{ReadEvery: 100 * time.Millisecond, ClosedLoop: true}
	for _, s := range c.Servers {
		ids[s] = []string{homedOn(c, s, "operator-%d"), homedOn(c, s, "node-%d")}
		run.Add("go", cluster.Balance(t, c.Config(left.Address), clientlb.Options{Bootstrap: x.Bootstrap, ID: ids[s][0]}).Config(), mix)
		run.Add("proxied", c.Config(cluster.Proxy(t, "--xds-server", x.Address, "--id", ids[s][1]).Address), mix)
	}
	run.Await()

	cluster.Sleep(t, after/40)
	began := map[*cluster.APIServer]time.Time{hung: time.Now()}
	hung.Hang()
	x.AwaitHealthy(t, cut, left)
	cluster.Sleep(t, after/40)
	began[cut] = time.Now()
	cut.EtcdLink.Cut()
	awaitLost(t, x, hung, cut)
	cluster.Sleep(t, time.Until(began[cut].Add(after)))

	page := browse(t, "http://"+x.Address+"/")
	page.holds(`document.querySelector("h1").textContent === "1 of 3 apiservers serving: 2 lost"`)
	for s, why := range map[*cluster.APIServer]string{hung: "/readyz is not answered", cut: "etcd"} {
		lost := must(x.Status(t))(t).GetLostServers()
		since := lost[slices.IndexFunc(lost, func(l *apilbv1.ServerStatus) bool { return l.GetName() == s.Advertised })].GetSince().AsTime()
		if late := since.Sub(began[s]); late < 0 || late > 20*time.Second {
			t.Errorf("%s failed at %v, and is said to have at %v", s.Name, began[s], since)
		}
		page.row("servers", s.Advertised, "lost", since.Local().Format(time.TimeOnly), why)
		page.row("history", s.Advertised+"\tlost", why)
		for _, id := range ids[s] {
			page.row("history", s.Advertised+"\tfailover", id, "→")
			page.row("clients", id+"\t", left.Advertised)
		}
	}
	if path := os.Getenv("APILB_SCREENSHOT"); path != "" {
		page.save(path)
	}

	history := ask(t, x, "history", "-o", "wide", "--xds-server", twin.Address)
	t.Log("\n" + ask(t, x, "status") + history)
	contains(t, history, ids[hung][0]+" to ", ids[cut][1]+" to "+left.Advertised)
	contains(t, ask(t, x, "history", "-o", "yaml"), "kind: CHANGE_KIND_LOST")
	if strings.Count(history, "no longer a member; last seen") != 2 {
		t.Errorf("want two losses in:\n%s", history)
	}
	cluster.Eventually(t, "each loss is one Event", func() error {
		events := must(left.Admin.CoreV1().Events(x.Namespace).List(t.Context(), metav1.ListOptions{FieldSelector: "type=Warning"}))(t)
		count := map[string]int{}
		for _, e := range events.Items {
			count[e.InvolvedObject.Name+" "+e.Reason]++
		}
		return cluster.Expect(count[hung.Advertised+" ServerLost"] == 1 && count[cut.Advertised+" ServerLost"] == 1 && count[hung.Advertised+" ServerUnhealthy"] > 0, "%v", count)
	})
	t.Log("\n" + cluster.Command(t, kubectl(t), "--kubeconfig", c.KubeconfigFor(t, left, c.Token), "-n", x.Namespace, "get", "events").OK(t))
}

package e2e

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

// Every server's /readyz fails, though only Events are lost, and no server is better than another.
func TestAnOutageOfTheEventsEtcdMovesNothing(t *testing.T) {
	events := cluster.StartEtcd(t, 1, nil).Members[0]
	c := cluster.Start(t, 3, "--etcd-servers-overrides=/events#"+events.URL)
	x, run := c.XDS(t), traffic.Start(t, c)
	groups := []string{"clientlb", "clientlb, no xDS", "proxy", "proxy, no CA"}
	var configs []*rest.Config
	add := func(group string, config *rest.Config) {
		run.Add(group, config, traffic.Mix{ReadEvery: time.Second, WriteEvery: time.Second})
		configs = append(configs, config)
	}
	var proxies []*cluster.Sidecar
	for i, s := range c.Servers {
		for j, plane := range []*cluster.XDS{x, nil} {
			options := optionsOn(c, plane, s)
			options.Logger = funcr.New(func(_, line string) {
				if strings.Contains(line, "Failing over") {
					t.Errorf("%s: %s", groups[j], line)
				}
			}, funcr.Options{})
			add(groups[j], cluster.Balance(t, c.Config(c.Servers[0].Address), options).Config())
		}
		for j, flags := range [][]string{{"--certificate-authority", c.CAFile}, nil} {
			proxy := cluster.Proxy(t, append(flags, "--xds-server", x.Address, "--id", c.IDFor(i, true, s))...)
			add(groups[2+j], c.Config(proxy.Address))
			proxies = append(proxies, proxy)
		}
	}
	run.Await()
	from, logged := time.Now(), len(x.Log())

	// Controllers go on recording Events, and each waits in vain.
	outage := func() {
		ctx, cancel := context.WithTimeout(t.Context(), 12*time.Second)
		defer cancel()
		var recorders sync.WaitGroup
		for _, config := range configs {
			recorders.Go(func() {
				event := &corev1.Event{ObjectMeta: metav1.ObjectMeta{GenerateName: "lost-"}}
				if _, err := clientFor(config).CoreV1().Events(metav1.NamespaceDefault).Create(ctx, event, metav1.CreateOptions{}); ctx.Err() == nil {
					t.Errorf("an Event did not wait for its etcd: %v", err)
				}
			})
		}
		recorders.Wait()
		for _, s := range c.Servers {
			s.Await(t, "is unready", func() error { return cluster.Expect(s.Ready(t.Context()) != nil, "it is ready") })
		}
		run.Await()
	}
	resume := events.Hang()
	outage()
	resume()
	c.Heal(t)
	events.Kill()
	outage()

	h := run.Finish()
	for _, group := range groups {
		if s := h.Between(group, from, h.End); s.FailedReads+s.FailedWrites+s.CutWatches+s.Relists > 0 || s.Writes == 0 {
			t.Errorf("%s: %+v", group, s)
		}
	}
	for _, proxy := range proxies {
		if strings.Contains(proxy.Log(), "Failing over") {
			t.Errorf("a proxy logged:\n%s", proxy.Log())
		}
	}
	if log := x.Log()[logged:]; strings.Contains(log, "Health changed") {
		t.Errorf("xds-server logged:\n%s", log)
	}
}

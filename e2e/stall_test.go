package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

// When etcd stalls for all, plain client-go waits. A balancer must do no worse.
func TestStallsOfEtcdCutNothing(t *testing.T) {
	c := shared(t)
	x, run := c.XDS(t), traffic.Start(t, c)
	mix := traffic.Mix{ReadEvery: time.Second, WriteEvery: time.Second}
	groups := []string{"clientlb", "clientlb, no xDS", "proxy", "proxy, no CA", "envoy"}
	for i, s := range c.Servers {
		flags := []string{"--xds-server", x.Address, "--id", c.IDFor(i, true, s)}
		run.Add(groups[0], on(t, c, x, s).Config(), mix)
		run.Add(groups[1], on(t, c, nil, s).Config(), mix)
		run.Add(groups[2], c.Config(cluster.Proxy(t, append(flags, "--certificate-authority", c.CAFile)...).Address), mix)
		run.Add(groups[3], c.Config(cluster.Proxy(t, flags...).Address), mix)
		// Less than the 2 s for which /readyz waits for etcd, and more than a busy test machine does.
		run.Add(groups[4], c.Config(cluster.Envoy(t, append(flags, "--certificate-authority", c.CAFile, "--probe-timeout", "1900ms")...).Address), mix)
	}
	run.Await()
	from := time.Now()
	c.StallEtcd(t, 2*time.Second, time.Second, 2500*time.Millisecond, 6*time.Second, 6*time.Second, 20*time.Second)
	run.Await()
	h := run.Finish()
	for _, group := range groups {
		if s := h.Between(group, from, h.End); s.CutShort+s.CutWatches+s.Relists+s.Twice > 0 || s.Writes == s.FailedWrites {
			t.Errorf("%s: %+v", group, s)
		}
	}
}

func TestASlowEtcdChangesItsServersHealthOnce(t *testing.T) {
	c := shared(t)
	x := c.XDS(t)
	changes := func() int {
		return strings.Count(x.Log(), fmt.Sprintf(`"server": %q, "health"`, c.Servers[0].Advertised))
	}
	before := changes()
	defer cluster.SlowEtcd.Inject(t, c.Servers[0])()
	x.AwaitLog(t, "far slower than its peers")
	cluster.Sleep(t, 18*time.Second)
	if n := changes() - before; n != 1 {
		t.Errorf("its health changed %d times", n)
	}
}

package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/pkg/balancer"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

func TestReplicas(t *testing.T) {
	c := shared(t)
	replicas, run := c.Replicas(t), traffic.Start(t, c)
	var clients []*clientlb.Balancer
	for i := range 6 {
		// Each is told of the first replica only.
		lb := cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: replicas[0].Bootstrap, ID: c.IDFor(i, true, c.Servers[i%3])})
		run.Add("all", lb.Config(), traffic.Mixed)
		clients = append(clients, lb)
	}
	all := func(what string, ok func(clientlb.Status) bool) {
		t.Helper()
		for _, lb := range clients {
			cluster.Eventually(t, what, func() error { return cluster.Expect(ok(lb.Status()), "%+v", lb.Status()) })
		}
	}
	all("no client depends on the replica beside its own server", func(s clientlb.Status) bool {
		host, _, _ := strings.Cut(s.ControlPlane.Server, ":")
		return s.ControlPlane.Connected && s.Preferred != "https://"+host+":6443"
	})
	contains(t, cluster.APILB(t, "status", "--xds-server", replicas[0].Address).OK(t), "Clients: 6")

	for survivor := range replicas {
		for i, x := range replicas {
			if i != survivor {
				x.Kill()
			}
		}
		c.Operate(t, replicas[survivor], "drain", c.Servers[survivor].Advertised).OK(t)
		replicas[survivor].AwaitStatus(t, "serves them all", func(s *status) bool { return s.GetClientCount() == 6 && s.GetStaleClientCount() == 0 })
		all("it gets updates", func(s clientlb.Status) bool {
			return s.ControlPlane.Server == replicas[survivor].Address && s.Servers[survivor].Health == balancer.Draining
		})
		c.Operate(t, replicas[survivor], "undrain", c.Servers[survivor].Advertised).OK(t)
		if survivor+1 < len(replicas) {
			replicas[survivor+1].Start(t)
			replicas[survivor+1].AwaitHealthy(t, c.Servers...)
		}
	}
	h := run.Finish()
	h.Keeps(t, "all")
	if h.Judge("all").FailedWrites > 0 {
		t.Errorf("writes failed: %+v", h.Judge("all"))
	}
}

func TestReplicaThatLostTheClusterDropsNobody(t *testing.T) {
	c := shared(t)
	var pairs []string
	var links []*cluster.Link
	for _, s := range c.Servers {
		links = append(links, cluster.NewLink(t, cluster.Address(s.IP), s.Address))
		pairs = append(pairs, s.Advertised+"="+links[len(links)-1].Address)
	}
	x := c.LaunchXDS(t, cluster.IP(1), c.Namespace(t), "--address-map="+strings.Join(pairs, ","))
	count := func(health apilbv1.Health) func(*status) bool {
		return func(s *status) bool {
			return len(s.GetServers()) == 3 && !slices.ContainsFunc(s.GetServers(), func(s *apilbv1.ServerStatus) bool { return s.GetHealth() != health })
		}
	}
	x.AwaitStatus(t, "finds them healthy", count(apilbv1.Health_HEALTH_HEALTHY))
	lb := on(t, c, x)
	for _, link := range links {
		link.Cut()
	}
	x.AwaitStatus(t, "finds them all unhealthy", count(apilbv1.Health_HEALTH_UNHEALTHY))
	x.AwaitStatus(t, "has told its client", func(s *status) bool { return s.GetClientCount() == 1 && s.GetStaleClientCount() == 0 })
	for _, s := range lb.Status().Servers {
		if s.Advertised && s.Health != balancer.Healthy {
			t.Errorf("the client dropped %+v", s)
		}
	}
}

// After a power cut things start in the worst order: clients, then xds-server, then one apiserver that no config names.
func TestPowerCut(t *testing.T) {
	c := shared(t)
	dir, run := cluster.Dir(t), traffic.Start(t, c)
	x := c.XDS(t, "--state-file="+dir+"/server.json")
	options := clientlb.Options{Bootstrap: x.Bootstrap, StateFile: dir + "/client.json"}
	first := cluster.Balance(t, c.Config(c.Servers[0].Address), options)
	cluster.Eventually(t, "both have saved", func() error { return cluster.Expect(len(must(filepath.Glob(dir+"/[a-z]*.json"))(t)) == 2, "not yet") })
	cluster.Must(t, first.Close())
	x.Kill()
	for _, s := range c.Servers {
		s.Kill()
	}

	run.Add("saved", cluster.Balance(t, c.Config(c.Servers[0].Address), options).Config(), traffic.Cached)
	cluster.Must(t, os.WriteFile(dir+"/torn.json", []byte(`{"version": 1, "memb`), 0o600))
	options.StateFile = dir + "/torn.json"
	run.Add("torn", cluster.Balance(t, c.Config(c.Servers[0].Address), options).Config(), traffic.Cached)
	x.Start(t)
	c.Servers[2].Start(t)
	run.Await()
}

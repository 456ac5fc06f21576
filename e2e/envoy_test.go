package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
)

// patientEnvoy never takes a busy test machine for a silent server, so only xds-server's word can move it.
func patientEnvoy(t cluster.T, flags ...string) *cluster.Sidecar {
	return cluster.Envoy(t, append(flags, "--probe-timeout", "1m")...)
}

func awaitStreams(t *testing.T, x *cluster.XDS, s *cluster.APIServer, n uint64) {
	t.Helper()
	x.AwaitStatus(t, fmt.Sprintf("has %d connections on %s", n, s.Name), func(now *status) bool { return server(now, s).GetOpenStreams() == n })
}

func TestEnvoyLeavesADrainedServerAndASlowOne(t *testing.T) {
	c := shared(t)
	x, run := c.XDS(t), traffic.Start(t, c)
	envoy := patientEnvoy(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, c.Servers[0], c.Servers[1]), "--certificate-authority", c.CAFile)
	awaitServedBy(t, c, envoy, c.Servers[0])
	run.Add("envoy", c.Config(envoy.Address), traffic.Mix{ReadEvery: 200 * time.Millisecond})
	awaitStreams(t, x, c.Servers[0], 1)

	writePolicy(t, c, x, fmt.Sprintf("version: 1\nservers: {%q: {drain: true}}", c.Servers[0].Advertised))
	awaitStreams(t, x, c.Servers[0], 0)
	awaitStreams(t, x, c.Servers[1], 1)

	heal := cluster.SlowEtcd.Inject(t, c.Servers[1])
	awaitStreams(t, x, c.Servers[1], 0)
	awaitStreams(t, x, c.Servers[2], 1)
	heal()
	run.Await()
	run.Finish().Allowing(traffic.UnhedgedWait).Keeps(t, "envoy")
}

// A sidecar's own probe then gets 401 from a server that has lost etcd, and from one that has not.
func TestWithAnonymousRequestsOffSidecarsStillLeaveALostEtcd(t *testing.T) {
	c := cluster.Start(t, 2, "--anonymous-auth=false")
	x, run := c.XDS(t), traffic.Start(t, c)
	for name, start := range map[string]func(cluster.T, ...string) *cluster.Sidecar{"envoy": patientEnvoy, "proxy": cluster.Proxy} {
		sidecar := start(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, c.Servers[0]), "--certificate-authority", c.CAFile)
		awaitServedBy(t, c, sidecar, c.Servers[0])
		run.Add(name, c.Config(sidecar.Address), traffic.WatchOnly)
	}
	awaitStreams(t, x, c.Servers[0], 2)
	contains(t, cluster.APILB(t, "check", "--kubeconfig", c.Kubeconfig(t), "--xds-server", x.Address, cluster.AddressMap()).OK(t),
		"[warn] sidecars may ask /readyz", "answers 401")

	defer cluster.LoseEtcd.Inject(t, c.Servers[0])()
	awaitStreams(t, x, c.Servers[1], 2)
}

package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/internal/nodeproxy/servingca"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// build is one version of the programs.
type build struct {
	apilb, xdsServer string
	// first is set for the first release, which had no reading proxy, no history and no lost servers.
	first bool
}

func today(t *testing.T) build {
	return build{apilb: cluster.Program(t, programs.APILB), xdsServer: cluster.Program(t, programs.XDSServer)}
}

func released(t *testing.T, commit string) build {
	return build{cluster.Program(t, programs.APILB.Of(commit)), cluster.Program(t, programs.XDSServer.Of(commit)), commit == programs.Releases[0]}
}

func (b build) run(t *testing.T, args ...string) string {
	t.Helper()
	return cluster.Command(t, append([]string{"XDG_CACHE_HOME=" + cluster.Dir(t), b.apilb}, args...)...).OK(t)
}

// xds starts the build's xds-server, and waits until it finds all the servers healthy.
func (b build) xds(t *testing.T, c *cluster.Cluster, namespace string, flags ...string) *cluster.XDS {
	t.Helper()
	x := c.LaunchXDSAs(t, b.xdsServer, cluster.IP(1), namespace, flags...)
	x.AwaitHealthy(t, c.Servers...)
	return x
}

// proxy starts "apilb proxy", which reads requests if the build can. The config is then one that asks for that.
func (b build) proxy(t *testing.T, c *cluster.Cluster, dir string, flags ...string) (*cluster.Sidecar, *rest.Config) {
	t.Helper()
	listen := cluster.Address(cluster.IP(3))
	flags = append(flags, "--listen", listen, "--certificate-authority", c.CAFile, "--state-file", filepath.Join(dir, "proxy.json"))
	config := c.Config(listen)
	if !b.first {
		flags = append(flags, "--serving-dir", filepath.Join(dir, "serving"))
		config.TLSClientConfig = rest.TLSClientConfig{CAFile: filepath.Join(dir, "serving", "ca.crt"), ServerName: servingca.Name}
	}
	sidecar := &cluster.Sidecar{Process: cluster.Spawn(t, "proxy", append([]string{b.apilb, "proxy"}, flags...)...), Address: listen}
	sidecar.AwaitLog(t, "Serving")
	return sidecar, config
}

func TestEachReleaseWorksWithTodaysPrograms(t *testing.T) {
	for _, commit := range programs.Releases {
		t.Run(commit+" has the clients", func(t *testing.T) { workTogether(t, released(t, commit), today(t)) })
		t.Run(commit+" has the xds-server", func(t *testing.T) { workTogether(t, today(t), released(t, commit)) })
	}
}

// workTogether has the clients of one build follow the xds-server of another, through a drain and a hang.
func workTogether(t *testing.T, clients, server build) {
	c := shared(t)
	first, second, third := c.Servers[0], c.Servers[1], c.Servers[2]
	x := server.xds(t, c, c.Namespace(t))
	flags := []string{"--xds-server", x.Address, "--id", c.IDFor(0, true, first, second)}
	proxy, viaProxy := clients.proxy(t, c, cluster.Dir(t), flags...)
	listen := cluster.Address(cluster.IP(3))
	envoy := cluster.RunEnvoy(t, listen, clients.run(t, append([]string{"bootstrap", "envoy", "--listen", listen}, flags...)...))
	bothLeadTo := func(s *cluster.APIServer) {
		t.Helper()
		awaitServedBy(t, c, proxy, s)
		awaitServedBy(t, c, envoy, s)
	}
	bothLeadTo(first)
	x.AwaitStatus(t, "has both clients' ACKs", func(s *status) bool { return len(s.GetClients()) == 2 && s.GetStaleClientCount() == 0 })

	operate := []string{"--xds-server", x.Address, "--kubeconfig", c.Kubeconfig(t), "-n", x.Namespace}
	contains(t, clients.run(t, "status", "--xds-server", x.Address), first.Advertised, second.Advertised, third.Advertised)
	contains(t, clients.run(t, append([]string{"check"}, operate...)...), "[pass] xds-server answers")
	clients.run(t, append([]string{"drain", first.Advertised}, operate...)...)
	bothLeadTo(second)
	clients.run(t, append([]string{"undrain", first.Advertised}, operate...)...)
	clients.run(t, append([]string{"weight", second.Advertised, "10000"}, operate...)...)
	x.AwaitStatus(t, "follows the policy", func(s *status) bool { return !serverIsDrained(s, first) && weightOf(s, second) == 10000 })
	bothLeadTo(second)

	run := traffic.Start(t, c)
	run.Add("proxy", viaProxy, traffic.WatchOnly)
	run.Add("envoy", c.Config(envoy.Address), traffic.WatchOnly)
	run.Await()
	heal := cluster.Hang.Inject(t, second)
	run.Await()
	// "apilb run" has the build's clientlb in it.
	bootstrap := cluster.File(t, "bootstrap.json", []byte(clients.run(t, "bootstrap", "client", "--xds-server", x.Address)))
	contains(t, clients.run(t, "run", "--kubeconfig", c.KubeconfigFor(t, second, c.Token), "--xds-bootstrap", bootstrap, "--", kubectl(t), "get", "namespaces"), "kube-system")
	heal()
	run.Finish().Allowing(traffic.UnhedgedWait).Keeps(t, "proxy", "envoy")
}

func serverIsDrained(s *status, which *cluster.APIServer) bool { return server(s, which).GetDraining() }

func weightOf(s *status, which *cluster.APIServer) uint32 {
	return server(s, which).GetOperatorWeight()
}

func TestWhatEachReleaseStoredOpens(t *testing.T) {
	for _, commit := range programs.Releases {
		t.Run(commit, func(t *testing.T) {
			c, dir := shared(t), cluster.Dir(t)
			old, now := released(t, commit), today(t)
			gone, drained, heavy := c.Servers[0], c.Servers[1], c.Servers[2]
			namespace, kubeconfig, state := c.Namespace(t), c.Kubeconfig(t), "--state-file="+filepath.Join(dir, "xds-server.json")

			x := old.xds(t, c, namespace, state)
			operate := []string{"--xds-server", x.Address, "--kubeconfig", kubeconfig}
			old.run(t, append([]string{"kubeconfig"}, operate...)...)
			old.run(t, append([]string{"weight", heavy.Advertised, "250", "-n", namespace}, operate...)...)
			old.run(t, append([]string{"drain", drained.Advertised, "-n", namespace}, operate...)...)
			x.AwaitStatus(t, "has the drain", func(s *status) bool { return serverIsDrained(s, drained) })
			cluster.Spawn(t, "register", old.apilb, "register", "--kubeconfig", c.KubeconfigFor(t, heavy, c.Token), "-n", namespace,
				"--advertise-address", heavy.Advertised, "--zone", "north", cluster.AddressMap())
			proxy, viaProxy := old.proxy(t, c, dir, "--xds-server", x.Address)
			x.AwaitStatus(t, "has the proxy's ACK", func(s *status) bool { return len(s.GetClients()) == 1 && s.GetStaleClientCount() == 0 })
			// The kubeconfig's server goes, so what follows can find the others only in what was stored.
			gone.Shutdown(t)
			var history []*apilbv1.Change
			var servingCA []byte
			if !old.first {
				awaitLost(t, x, gone)
				history, servingCA = x.History(t), must(os.ReadFile(viaProxy.CAFile))(t)
				cluster.Must(t, cluster.Expect(len(history) > 0, "the release kept no history"))
			}
			proxy.Stop(t)
			x.Stop(t)

			contains(t, now.run(t, "run", "--kubeconfig", kubeconfig, "--", kubectl(t), "get", "namespaces"), "kube-system")
			proxy, viaProxy = now.proxy(t, c, dir, "--xds-server", x.Address)
			awaitServedBy(t, c, proxy, heavy)
			if !old.first {
				viaProxy.CAFile, viaProxy.CAData = "", servingCA
				must(whoAmI(t.Context(), clientFor(viaProxy)))(t)
			}

			x = c.LaunchXDS(t, cluster.IP(1), namespace, state)
			x.AwaitHealthy(t, drained, heavy)
			x.AwaitStatus(t, "has the policy", func(s *status) bool { return serverIsDrained(s, drained) && weightOf(s, heavy) == 250 })
			if !old.first {
				awaitLost(t, x, gone)
			}
			kept := x.History(t)
			for _, change := range history {
				same := func(other *apilbv1.Change) bool { return proto.Equal(other, change) }
				if !slices.ContainsFunc(kept, same) {
					t.Errorf("the history lost %v", change)
				}
			}
			leases := c.LaunchXDS(t, cluster.IP(1), namespace, "--discovery=lease", "--kubeconfig="+c.KubeconfigFor(t, heavy, c.Token))
			leases.AwaitStatus(t, "reads the Lease", func(s *status) bool { return server(s, heavy).GetZone() == "north" })
		})
	}
}

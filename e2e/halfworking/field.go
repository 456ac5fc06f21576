// Package halfworking puts the clients of several balancers side by side through a fault of
// a server that still passes /readyz, and records what each suffered. Tests and benchmarks share it.
package halfworking

import (
	"crypto/rand"
	"path/filepath"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/peers"
)

// Contender is one way for a client to reach the apiservers.
type Contender string

// The contenders.
const (
	// Plain is client-go on the server that the client prefers.
	Plain   Contender = "client-go"
	HAProxy Contender = "HAProxy, tuned"
	// Envoy and PassedThrough cannot see answers, so they follow the xds-server that has the operator's check, if there is one.
	Envoy         Contender = "Envoy sidecar"
	PassedThrough Contender = "apilb proxy"
	// Reading and ClientLB never have the help of that check.
	Reading  Contender = "apilb proxy, reading"
	ClientLB Contender = "clientlb"
)

// Placement returns the servers that a contender's nth client prefers, best first. HAProxy places clients by itself.
type Placement func(n int) []*cluster.APIServer

// On places every client alike.
func On(servers ...*cluster.APIServer) Placement {
	return func(int) []*cluster.APIServer { return servers }
}

// Spread places as many clients on each server.
func Spread(c *cluster.Cluster) Placement {
	return func(n int) []*cluster.APIServer {
		return []*cluster.APIServer{c.Servers[n%len(c.Servers)], c.Servers[(n+1)%len(c.Servers)]}
	}
}

// Field is the control planes and sidecars of one scenario.
type Field struct {
	// XDS has no check of the operator's. Checked has the workload's, and is XDS if the workload needs none.
	XDS, Checked *cluster.XDS
	// EnvoyFlags go to "apilb bootstrap envoy".
	EnvoyFlags []string

	t        cluster.T
	cluster  *cluster.Cluster
	place    Placement
	workload Workload
	// name starts the User-Agent of each caller.
	name string
	// kubeconfig has the credentials of the xds-servers and the callers.
	kubeconfig string
	proxies    map[proxyKey]*rest.Config
	ids        int
	callers    []*Caller
}

// proxyKey says which clients share a proxy.
type proxyKey struct {
	contender Contender
	home      *cluster.APIServer
}

// NewField starts the control planes. The workload may be empty if only Config will be used.
func NewField(t cluster.T, c *cluster.Cluster, place Placement, w Workload) *Field {
	t.Helper()
	f := &Field{t: t, cluster: c, place: place, workload: w, name: rand.Text(), kubeconfig: c.Kubeconfig(t), proxies: map[proxyKey]*rest.Config{}}
	if w.holder != nil {
		config := cluster.Value(clientcmd.LoadFromFile(f.kubeconfig))(t)
		cert, key := w.holder.Write(filepath.Dir(f.kubeconfig), "client")
		config.AuthInfos["tester"] = &clientcmdapi.AuthInfo{ClientCertificate: cert, ClientKey: key}
		cluster.Must(t, clientcmd.WriteToFile(*config, f.kubeconfig))
	}
	f.XDS = c.XDS(t, "--kubeconfig="+f.kubeconfig)
	f.Checked = f.XDS
	if len(w.check) > 0 {
		f.Checked = c.XDS(t, w.check...)
	}
	return f
}

// Config returns the config of a contender's nth client. Clients that prefer the same server share a sidecar.
func (f *Field) Config(contender Contender, n int) *rest.Config {
	f.t.Helper()
	config, _ := f.connect(contender, n)
	return config
}

// connect returns a balancer only for ClientLB.
func (f *Field) connect(contender Contender, n int) (*rest.Config, *clientlb.Balancer) {
	prefer := f.place(n)
	direct := f.sign(f.cluster.Config(prefer[0].Address))
	key := proxyKey{contender, prefer[0]}
	switch contender {
	case Plain:
		return direct, nil
	case ClientLB:
		lb := cluster.Balance(f.t, direct, clientlb.Options{Bootstrap: f.XDS.Bootstrap, ID: f.id(prefer)})
		return lb.Config(), lb
	case HAProxy:
		key.home = nil
	default:
	}
	if f.proxies[key] == nil {
		f.proxies[key] = f.sign(f.startProxy(contender, f.id(prefer)))
	}
	config := rest.CopyConfig(f.proxies[key])
	// With a dialer of its own, a client shares no connection with another.
	config.Dial = direct.Dial
	return config, nil
}

func (f *Field) startProxy(contender Contender, id string) *rest.Config {
	t, c := f.t, f.cluster
	flags := []string{"--xds-server", f.Checked.Address, "--id", id, "--certificate-authority", c.CAFile}
	switch contender {
	case HAProxy:
		return c.Config(peers.HAProxyTuned(t, c))
	case Envoy:
		return c.Config(cluster.Envoy(t, append(flags, f.EnvoyFlags...)...).Address)
	case PassedThrough:
		return c.Config(cluster.Proxy(t, flags...).Address)
	default:
		flags = []string{"--xds-server", f.XDS.Address, "--id", id}
		if f.workload.holder != nil {
			flags = append(flags, "--identity", f.kubeconfig)
		}
		return c.ReadingProxy(t, flags...).Config()
	}
}

// forget makes later clients of a contender start new proxies.
func (f *Field) forget(contender Contender) {
	for _, s := range f.cluster.Servers {
		delete(f.proxies, proxyKey{contender, s})
	}
}

func (f *Field) id(prefer []*cluster.APIServer) string {
	f.ids++
	return f.cluster.IDFor(f.ids, true, prefer...)
}

func (f *Field) sign(config *rest.Config) *rest.Config {
	if holder := f.workload.holder; holder != nil {
		config.BearerToken, config.CertData, config.KeyData = "", holder.Cert, holder.Key
	}
	return config
}

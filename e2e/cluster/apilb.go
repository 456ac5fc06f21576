package cluster

import (
	"fmt"
	"slices"

	"github.com/go-logr/logr/funcr"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/internal/cli/fleet"
	"github.com/apilb/apilb/internal/xds/bootstrap"
	"github.com/apilb/apilb/pkg/balancer"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// XDS is a running xds-server.
type XDS struct {
	*Process
	Address string
	// Bootstrap is the path of the clients' file.
	Bootstrap string
	// Namespace holds its policy and Leases.
	Namespace string
}

// XDS starts an xds-server with a namespace of its own, and waits until it finds all the servers healthy.
func (c *Cluster) XDS(t T, flags ...string) *XDS {
	t.Helper()
	x := c.LaunchXDS(t, IP(1), c.Namespace(t), flags...)
	x.AwaitHealthy(t, c.Servers...)
	return x
}

// LaunchXDS starts an xds-server, and waits only until it listens. Later flags win over earlier ones.
func (c *Cluster) LaunchXDS(t T, ip, namespace string, flags ...string) *XDS {
	t.Helper()
	return c.LaunchXDSAs(t, Program(t, programs.XDSServer), ip, namespace, flags...)
}

// LaunchXDSAs is LaunchXDS for another build of xds-server.
func (c *Cluster) LaunchXDSAs(t T, program, ip, namespace string, flags ...string) *XDS {
	t.Helper()
	x := &XDS{Address: Address(ip), Namespace: namespace}
	x.Process = Spawn(t, "xds-server", append([]string{
		program, "--kubeconfig=" + c.Kubeconfig(t), "--listen=" + x.Address, "--namespace=" + namespace, AddressMap(),
	}, flags...)...)
	x.Bootstrap = File(t, "xds-bootstrap.json", []byte(APILB(t, "bootstrap", "client", "--xds-server", x.Address).OK(t)))
	x.AwaitPort(t, x.Address)
	return x
}

// Replicas starts an xds-server on each apiserver's machine. They advertise each other.
func (c *Cluster) Replicas(t T, flags ...string) []*XDS {
	t.Helper()
	namespace := c.Namespace(t)
	var replicas []*XDS
	for _, s := range c.Servers {
		own := []string{"--advertise-address=" + s.IP, "--kubeconfig=" + c.KubeconfigFor(t, s, c.Token)}
		replicas = append(replicas, c.LaunchXDS(t, s.IP, namespace, append(own, flags...)...))
	}
	for _, x := range replicas {
		x.AwaitHealthy(t, c.Servers...)
		x.AwaitStatus(t, "knows the other replicas", func(s *apilbv1.GetStatusResponse) bool { return len(s.GetReplicas()) == len(replicas) })
	}
	return replicas
}

// Status returns this replica's own view, without its history.
func (x *XDS) Status(t T) (*apilbv1.GetStatusResponse, error) {
	config, err := bootstrap.Load(x.Bootstrap)
	Must(t, err)
	view, err := fleet.Ask(t.Context(), config, 1000)
	if err != nil {
		return nil, err
	}
	return view.Replicas[0], nil
}

// History returns the changes that this replica has seen.
func (x *XDS) History(t T) []*apilbv1.Change {
	config := Value(bootstrap.Load(x.Bootstrap))(t)
	return Value(fleet.History(t.Context(), config))(t).Replicas[0].GetHistory()
}

// AwaitStatus waits for the replica's view to satisfy ok.
func (x *XDS) AwaitStatus(t T, what string, ok func(*apilbv1.GetStatusResponse) bool) {
	t.Helper()
	x.Await(t, what, func() error {
		status, err := x.Status(t)
		return Expect(err == nil && ok(status), "its status is %v (%v)", status, err)
	})
}

// AwaitHealthy waits until exactly these servers are healthy.
func (x *XDS) AwaitHealthy(t T, servers ...*APIServer) {
	t.Helper()
	var want []string
	for _, s := range servers {
		want = append(want, s.Address)
	}
	x.AwaitStatus(t, fmt.Sprint("finds healthy ", want), func(status *apilbv1.GetStatusResponse) bool {
		var got []string
		for _, s := range status.GetServers() {
			if s.GetHealth() == apilbv1.Health_HEALTH_HEALTHY {
				got = append(got, s.GetAddress())
			}
		}
		return slices.Equal(got, want)
	})
}

// Operate runs an apilb command that edits this xds-server's policy.
func (c *Cluster) Operate(t T, x *XDS, args ...string) Result {
	t.Helper()
	alive := slices.IndexFunc(c.Servers, func(s *APIServer) bool { return s.Running() })
	return APILB(t, append(args, "--kubeconfig", c.KubeconfigFor(t, c.Servers[alive], c.Token), "--xds-server", x.Address, "-n", x.Namespace)...)
}

// Balance returns a balancer that is closed after the test. Its log is shown if the test fails.
func Balance(t T, config *rest.Config, options clientlb.Options) *clientlb.Balancer {
	t.Helper()
	if options.Logger.IsZero() {
		options.Logger = funcr.New(Journal(t).Add, funcr.Options{LogTimestamp: true}).WithName(options.ID)
	}
	lb, err := clientlb.New(t.Context(), config, options)
	Must(t, err)
	t.Cleanup(func() { Must(t, lb.Close()) })
	return lb
}

// IDFor returns the nth affinity key that prefers the servers in the given
// order, so that a scenario forces what it means to test. The servers not given come after.
func (c *Cluster) IDFor(n int, advertised bool, prefer ...*APIServer) string {
	var endpoints []balancer.Endpoint
	for _, s := range c.Servers {
		name := s.Address
		if advertised {
			name = s.Advertised
		}
		endpoints = append(endpoints, balancer.Endpoint{Name: name})
	}
	for try := 0; ; try++ {
		id := fmt.Sprintf("client-%d-%d", n, try)
		order := balancer.NewPicker(endpoints, balancer.AffinityClient, balancer.Client{ID: id}).Order()
		if slices.EqualFunc(order[:len(prefer)], prefer, func(i int, s *APIServer) bool { return c.Servers[i] == s }) {
			return id
		}
	}
}

// Sidecar is a running Envoy or apilb proxy.
type Sidecar struct {
	*Process
	Address string
}

// Envoy starts a stock Envoy from what "apilb bootstrap envoy" prints.
func Envoy(t T, flags ...string) *Sidecar {
	t.Helper()
	listen := Address(IP(3))
	return RunEnvoy(t, listen, APILB(t, append([]string{"bootstrap", "envoy", "--listen", listen}, flags...)...).OK(t))
}

// RunEnvoy starts Envoy with a config that listens at an address.
func RunEnvoy(t T, listen, config string) *Sidecar {
	t.Helper()
	path := File(t, "envoy.yaml", []byte(config))
	s := &Sidecar{Spawn(t, "envoy", Program(t, programs.Envoy), "-c", path, "--concurrency", "1", "--disable-hot-restart"), listen}
	s.AwaitLog(t, "all dependencies initialized")
	s.AwaitPort(t, listen)
	return s
}

// Proxy starts apilb-proxy.
func Proxy(t T, flags ...string) *Sidecar {
	t.Helper()
	listen := Address(IP(3))
	s := &Sidecar{Spawn(t, "proxy", append([]string{Program(t, programs.APILBProxy), "--listen", listen}, flags...)...), listen}
	s.AwaitLog(t, "Serving")
	return s
}

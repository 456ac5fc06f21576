package e2e

import (
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/internal/testutil/testxds"
	"github.com/apilb/apilb/pkg/balancer"
)

func TestMainJob(t *testing.T) {
	c := shared(t)
	x, run := c.XDS(t, "--affinity=none"), traffic.Start(t, c)
	reads := traffic.Mix{ReadEvery: 50 * time.Millisecond, NoInformer: true, ClosedLoop: true}
	// Envoy balances connections, so its client makes a new one for each request.
	viaEnvoy := c.Config(cluster.Envoy(t, "--xds-server", x.Address, "--id", "node-1").Address)
	viaEnvoy.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripFunc(func(req *http.Request) (*http.Response, error) {
			req = req.Clone(req.Context())
			req.Close = true
			return next.RoundTrip(req)
		})
	})
	clients := []*traffic.Client{run.Add("go", on(t, c, x).Config(), reads), run.Add("envoy", viaEnvoy, reads)}
	reaches := func(servers ...*cluster.APIServer) {
		t.Helper()
		since := time.Now()
		for _, client := range clients {
			for _, s := range servers {
				cluster.Eventually(t, client.Group+" reaches "+s.Name, func() error {
					served := run.Peek().Between(client.Group, since, time.Now()).Served
					return cluster.Expect(served[s.Name] > 0, "it has reached %v", served)
				})
			}
		}
	}

	reaches(c.Servers...)
	heal := cluster.Kill.Inject(t, c.Servers[0])
	reaches(c.Servers[1:]...)
	heal()
	reaches(c.Servers[0])
	fourth := c.Join(t)
	defer c.Retire(t, fourth)
	reaches(fourth)
	x.Kill()
	reaches(c.Servers[1:3]...)
	h := run.Finish()
	h.Keeps(t, "go")
	h.Allowing(traffic.UnhedgedWait).Keeps(t, "envoy")
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func TestXDSServerOutlivesTheServerInItsKubeconfig(t *testing.T) {
	c := shared(t)
	state := "--state-file=" + filepath.Join(cluster.Dir(t), "state.json")
	x := c.XDS(t, state)
	c.Servers[0].Kill()
	c.Operate(t, x, "weight", c.Servers[1].Advertised, "7").OK(t)
	weighted := func(s *status) bool { return server(s, c.Servers[1]).GetOperatorWeight() == 7 }
	x.AwaitStatus(t, "reads the policy through another server", weighted)

	if code := x.Stop(t); code != 0 {
		t.Errorf("SIGTERM gave exit code %d:\n%s", code, x.Log())
	}
	x.Start(t)
	x.AwaitStatus(t, "starts from its saved state", weighted)
}

func TestKubeletCertificateGetsNoRequest(t *testing.T) {
	c := shared(t)
	var requests atomic.Int64
	impostor := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requests.Add(1) }))
	impostor.TLS, impostor.Config.ErrorLog = c.CA.Config(c.CA.Issue("system:node:evil", "127.0.0.1")), quietLog
	impostor.StartTLS()
	defer impostor.Close()
	address := impostor.Listener.Addr().String()

	// A control plane that lies: it advertises only the impostor, as healthy.
	liar := testxds.Start(t, testxds.Member(address))
	lb := cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: liar.Bootstrap})
	cluster.Eventually(t, "the client believes it", func() error { return cluster.Expect(lb.Status().Preferred == impostor.URL, "%+v", lb.Status()) })
	k := c.Kubelet(t)
	k.Pod(t, "p", "", nil)
	for _, protocol := range protocols {
		fresh := cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: liar.Bootstrap})
		contains(t, execute(t, fresh.Config(), k, protocol, "exec"), "ran date")
	}
	must(clientFor(lb.Config()).CoreV1().Namespaces().List(t.Context(), metav1.ListOptions{}))(t)
	for _, s := range lb.Status().Servers {
		if s.URL == impostor.URL && (s.Health < balancer.Unhealthy || !strings.Contains(s.Reason, "untrusted")) {
			t.Errorf("the impostor's status is %+v", s)
		}
	}

	// Nor does it get xds-server's own credentials.
	x := c.LaunchXDS(t, cluster.IP(1), c.Namespace(t), "--discovery=static", "--static-servers="+address+","+c.Servers[0].Advertised)
	x.AwaitLog(t, "lacks the name kubernetes.default.svc")
	if n := requests.Load(); n != 0 {
		t.Errorf("the impostor received %d requests", n)
	}
}

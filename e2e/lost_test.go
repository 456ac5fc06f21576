package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/internal/cli/fleet"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// awaitLost waits until exactly these servers are lost, and returns the first.
func awaitLost(t *testing.T, x *cluster.XDS, servers ...*cluster.APIServer) (first *apilbv1.ServerStatus) {
	t.Helper()
	x.AwaitStatus(t, fmt.Sprint("misses ", len(servers), " servers"), func(s *status) bool {
		if len(s.GetLostServers()) > 0 {
			first = s.GetLostServers()[0]
		}
		return len(s.GetServers()) > 0 && slices.EqualFunc(s.GetLostServers(), servers, func(got *apilbv1.ServerStatus, want *cluster.APIServer) bool {
			return got.GetName() == want.Advertised
		})
	})
	return first
}

func ask(t *testing.T, x *cluster.XDS, args ...string) string {
	t.Helper()
	return cluster.APILB(t, append(args, "--xds-server", x.Address)...).OK(t)
}

func TestALostServerStaysInView(t *testing.T) {
	c := shared(t)
	victim, stateFile := c.Servers[2], func() string { return "--state-file=" + filepath.Join(cluster.Dir(t), "state.json") }
	x := c.XDS(t, stateFile())
	// This one may read the EndpointSlice, and write nothing.
	barred := c.Namespace(t)
	admin := []string{kubectl(t), "--kubeconfig", c.Kubeconfig(t), "-n", "default", "create"}
	cluster.Command(t, append(admin, "role", barred, "--verb=get,list,watch", "--resource=endpointslices")...).OK(t)
	cluster.Command(t, append(admin, "rolebinding", barred, "--role", barred, "--serviceaccount", barred+":reader")...).OK(t)
	alone := c.LaunchXDS(t, cluster.IP(1), barred, stateFile(), "--kubeconfig="+c.KubeconfigFor(t, c.Servers[0], token(t, c, barred, "reader")))
	alone.AwaitHealthy(t, c.Servers...)

	victim.Kill()
	was := awaitLost(t, x, victim)
	awaitLost(t, alone, victim)
	alone.AwaitLog(t, "allow create on events")
	contains(t, x.Log(), "error\tAn apiserver is lost", `"left": ["`+victim.Advertised)

	// One remembers by its file, and a replica on a new machine by the Lease.
	x.Stop(t)
	alone.Stop(t)
	alone.Start(t)
	x.Start(t)
	fresh := c.LaunchXDS(t, cluster.IP(1), x.Namespace)
	for _, replica := range []*cluster.XDS{x, alone, fresh} {
		got := awaitLost(t, replica, victim)
		if got.GetReason() != "connection refused" || got.GetSince().AsTime().Sub(was.GetSince().AsTime()).Abs() > 10*time.Second {
			t.Errorf("after a restart it is %v, and was %v", got, was)
		}
	}
	x.AwaitHealthy(t, c.Servers[:2]...)
	contains(t, ask(t, x, "status"), "2 of 3 apiservers serving: 1 lost.\n", "since "+was.GetSince().AsTime().Local().Format(time.DateTime))
	contains(t, ask(t, x, "history"), "lost", "last seen: connection refused")
	series := `{server="` + victim.Advertised + `",xds_cluster="kube-apiserver"} `
	contains(t, must(fetch(http.DefaultClient, "http://"+x.Address+"/metrics"))(t), "apilb_server_lost"+series+"1", "apilb_server_healthy"+series+"0")
	lb := cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap})
	cluster.Eventually(t, "a client is told of the members alone", func() error {
		s := lb.Status()
		return cluster.Expect(s.ControlPlane.Connected && len(s.Servers) == 2, "%+v", s)
	})

	// A new member takes its place. When that one is drained and stopped, it is down on purpose.
	heir := c.Join(t)
	awaitLost(t, x)
	awaitLost(t, fresh)
	x.AwaitHealthy(t, c.Servers[0], c.Servers[1], heir)
	contains(t, c.Operate(t, x, "forget", heir.Advertised).Stderr, "still a member")
	// A roll whose command fails leaves its own drain.
	kubeconfig := c.KubeconfigFor(t, c.Servers[0], c.Token)
	contains(t, cluster.APILB(t, "roll", heir.Advertised, "--kubeconfig", kubeconfig, "--xds-server", x.Address, "-n", x.Namespace, "--", "false").Stderr, "left drained")
	c.Operate(t, x, "drain", heir.Advertised).OK(t)
	x.AwaitStatus(t, "drains it", func(s *status) bool { return server(s, heir).GetDraining() })
	c.Retire(t, heir)
	awaitLost(t, x, heir)
	contains(t, ask(t, x, "status"), "2 of 3 apiservers serving: 1 down on purpose.\n")

	contains(t, c.Operate(t, x, "forget", "no-such-node").Stderr, "the lost ones are "+heir.Advertised)
	contains(t, c.Operate(t, x, "forget", hostOf(heir.Advertised)).OK(t), heir.Advertised+" forgotten")
	awaitLost(t, fresh)
	x.AwaitStatus(t, "has no drain left", func(s *status) bool { return len(s.GetWarnings()) == 0 })
	contains(t, ask(t, x, "status"), "2 of 2 apiservers serving.\n")
	contains(t, ask(t, x, "history"), "replaced by "+heir.Advertised, "down on purpose", "forgotten by an operator")

	victim.Start(t)
	x.AwaitHealthy(t, c.Servers...)
	heal := cluster.Stop.Inject(t, victim)
	awaitLost(t, x, victim)
	heal()
	awaitLost(t, x)
	contains(t, ask(t, x, "history"), "back after ", "2 of 3 serving")
}

func TestStatusFailsWhileXDSServerKnowsNoServer(t *testing.T) {
	c := shared(t)
	x := c.LaunchXDS(t, cluster.IP(1), "none", "--kubeconfig="+c.KubeconfigFor(t, &cluster.APIServer{Address: cluster.Address(cluster.IP(9))}, c.Token))
	if got := cluster.APILB(t, "status", "--xds-server", x.Address); got.Code != 1 || got.Stdout != "" || !strings.Contains(got.Stderr, "knows no apiserver") {
		t.Errorf("got %+v", got)
	}
}

func TestASlowEtcdIsOneChangeWithItsCause(t *testing.T) {
	c := shared(t)
	x, slow := c.XDS(t), c.Servers[1]
	slow.EtcdLink.Delay(400 * time.Millisecond)
	degraded := func(s *status) bool {
		got := fleet.Find(s.GetServers(), slow.Advertised)
		return got.GetHealth() == apilbv1.Health_HEALTH_DEGRADED && got.GetLatency().AsDuration() >= 400*time.Millisecond
	}
	x.AwaitStatus(t, "finds it slow", degraded)
	cluster.Sleep(t, 18*time.Second)
	history := ask(t, x, "history")
	if len(regexp.MustCompile(slow.Advertised+` +(healthy|degraded|unhealthy) `).FindAllString(history, -1)) != 1 {
		t.Errorf("want one change in:\n%s", history)
	}
	contains(t, history, "far slower than its peers")
}

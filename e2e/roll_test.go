package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
)

// rollAll runs apilb roll to its end, with a command that has this process restart each server.
func rollAll(t *testing.T, c *cluster.Cluster, x *cluster.XDS) string {
	t.Helper()
	dir := cluster.Dir(t)
	roll := cluster.Spawn(t, "roll", cluster.Program(t, programs.APILB), "roll", "--kubeconfig", c.Kubeconfig(t), "--xds-server", x.Address, "-n", x.Namespace, "--settle=2s",
		"--", "sh", "-c", `touch "$0/$APILB_SERVER"; for i in $(seq 900); do test -e "$0/$APILB_SERVER" || exit 0; sleep 0.1; done; exit 1`, dir)
	for _, s := range c.Servers {
		asked := filepath.Join(dir, s.Advertised)
		roll.Await(t, "asks to restart "+s.Name, func() error {
			_, err := os.Stat(asked)
			return cluster.Expect(err == nil, "it says:\n%s", roll.Log())
		})
		s.Shutdown(t)
		s.Start(t)
		cluster.Must(t, os.Remove(asked))
		s.AwaitReady(t)
	}
	if code := roll.Wait(t); code != 0 {
		t.Fatalf("exit code %d:\n%s", code, roll.Log())
	}
	return roll.Log()
}

func TestRollLosesNothing(t *testing.T) {
	c := shared(t)
	x, run := c.XDS(t), traffic.Start(t, c)
	for i, s := range c.Servers {
		options := optionsOn(c, x, s)
		options.Affinity = []clientlb.Affinity{clientlb.AffinityClient, clientlb.AffinityNone, clientlb.AffinityResource}[i]
		run.Add("go", cluster.Balance(t, c.Config(c.Servers[0].Address), options).Config(), traffic.Mixed)
	}
	flags := []string{"--xds-server", x.Address, "--certificate-authority", c.CAFile}
	run.Add("proxy", c.Config(cluster.Proxy(t, flags...).Address), traffic.Steady)
	// Envoy cannot wait for a lull before it closes a connection, so a write could be cut.
	run.Add("envoy", c.Config(patientEnvoy(t, flags...).Address), traffic.Mix{ReadEvery: traffic.Steady.ReadEvery})

	// kubectl sees no event until the end, so its version is older than every restarted server.
	secrets := c.Servers[0].Admin.CoreV1().Secrets(run.Namespace)
	must(secrets.Create(t.Context(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "first"}}, metav1.CreateOptions{}))(t)
	watch := func(flag string) *cluster.Process {
		p := cluster.Spawn(t, "kubectl", cluster.Program(t, programs.APILB), "run", "--kubeconfig", c.Kubeconfig(t), "--xds-bootstrap", x.Bootstrap,
			"--", kubectl(t), "get", "secrets", "-n", run.Namespace, flag, "-v=6")
		t.Cleanup(func() { p.Stop(t) })
		p.AwaitLog(t, "watch=true")
		return p
	}
	watches := []*cluster.Process{watch("--watch"), watch("--watch-only")}
	run.Await()

	log := rollAll(t, c, x)
	t.Log(log)
	for _, s := range c.Servers {
		contains(t, log, s.Advertised+" rolled")
	}
	run.Await()
	must(secrets.Create(t.Context(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "at-last"}, Type: "example.com/kind"}, metav1.CreateOptions{}))(t)
	for _, p := range watches {
		p.AwaitLog(t, "at-last   example.com/kind")
		contains(t, p.Log(), "TYPE")
		if !p.Running() || strings.Count(p.Log(), "watch=true") != 1 {
			t.Errorf("kubectl has not kept its one watch:\n%s", p.Log())
		}
	}
	h := run.Finish()
	h.Keeps(t, "go")
	h.Allowing(traffic.UnhedgedWait).Keeps(t, "proxy", "envoy")
	for _, group := range []string{"go", "proxy", "envoy"} {
		s := h.Judge(group)
		t.Logf("%s: %d reads, %d writes, %d failed, %d relists", group, s.Reads, s.Writes, s.FailedReads+s.FailedWrites, s.Relists)
		if s.FailedWrites > 0 {
			t.Errorf("%s: writes failed: %+v", group, s)
		}
	}
}

func TestRollStopsSafely(t *testing.T) {
	c := shared(t)
	x := c.XDS(t)
	first, second, third := c.Servers[0].Advertised, c.Servers[1].Advertised, c.Servers[2].Advertised
	flags := []string{"--kubeconfig", c.Kubeconfig(t), "--xds-server", x.Address, "-n", x.Namespace}
	roll := func(args ...string) cluster.Result {
		return cluster.APILB(t, append(append([]string{"roll", "--settle=0"}, flags...), args...)...)
	}
	drained := func(want ...bool) {
		t.Helper()
		x.AwaitStatus(t, fmt.Sprint("has the drains ", want), func(s *status) bool {
			return server(s, c.Servers[0]).GetDraining() == want[0] && server(s, c.Servers[1]).GetDraining() == want[1] && server(s, c.Servers[2]).GetDraining() == want[2]
		})
	}
	contains(t, roll("--", "/no/such/program").Stderr, "nothing was changed")

	failed := roll("--", "sh", "-c", `echo "doing $APILB_SERVER_HOST"; test "$APILB_SERVER" != "$0"`, second)
	contains(t, failed.Stdout, "doing "+strings.TrimSuffix(first, ":6443"), first+" rolled")
	contains(t, failed.Stderr, "sh failed for "+second, second+" is left drained", "before the --: "+second+" "+third)
	drained(false, true, false)
	if failed.Code != 1 || strings.Contains(failed.Stdout, strings.TrimSuffix(third, ":6443")) {
		t.Errorf("it went on: %+v", failed)
	}

	refused := roll(third, "--", "echo", "ran")
	contains(t, refused.Stderr, "only ["+first+"] would be serving", "left no server drained")
	if refused.Stdout != "" {
		t.Errorf("it took the last spare: %+v", refused)
	}
	if got := roll("--dry-run", "--", "true").OK(t); got != second+"\n"+first+"\n"+third+"\n" {
		t.Errorf("it would take them in this order:\n%s", got)
	}
	astray := roll("-n", c.Namespace(t), "--", "echo", "ran")
	contains(t, astray.Stderr, "check that it serves the kubeconfig's cluster")
	if astray.Stdout != "" {
		t.Errorf("it went on with a policy that is not xds-server's: %+v", astray)
	}
	contains(t, roll(second, "--", "true").OK(t), second+" rolled")
	drained(false, false, false)

	interrupted := cluster.Spawn(t, "roll", append(append([]string{cluster.Program(t, programs.APILB), "roll"}, flags...), "--", "sleep", "90")...)
	interrupted.AwaitLog(t, "running sleep")
	interrupted.Signal(syscall.SIGTERM)
	if interrupted.Wait(t) != 1 {
		t.Errorf("it did not fail")
	}
	contains(t, interrupted.Log(), first+" is left drained")
}

func TestMaintenanceSaysHowThingsStand(t *testing.T) {
	c := shared(t)
	x, run := c.XDS(t), traffic.Start(t, c)
	down, other := c.Servers[2], c.Servers[1]

	// Without the CA, Envoy keeps its connections.
	id := c.IDFor(0, true, down)
	envoy := patientEnvoy(t, "--xds-server", x.Address, "--id", id)
	run.Add("envoy", c.Config(envoy.Address), traffic.WatchOnly)
	awaitStreams(t, x, down, 1)
	contains(t, c.Operate(t, x, "drain", down.Advertised, "--wait", "--timeout=2s").Stderr, "is not empty after 2s", "held by "+id+" (envoy at ", "stays draining")
	envoy.Kill()

	listed := c.Kubeconfig(t)
	contains(t, cluster.APILB(t, "kubeconfig", "--kubeconfig", listed, cluster.AddressMap()).OK(t), down.Address)
	down.Shutdown(t)
	x.AwaitStatus(t, "has lost it", func(s *status) bool { return len(s.GetLostServers()) == 1 })
	contains(t, c.Operate(t, x, "check").OK(t), "[warn] apiserver "+down.Address, "down on purpose", "apilb undrain "+down.Advertised)
	contains(t, c.Operate(t, x, "drain", other.Advertised).Stderr, "only "+c.Servers[0].Advertised+" is left serving")
	contains(t, c.Operate(t, x, "undrain", other.Advertised, "--wait").OK(t), "undrained")

	for _, source := range []string{cluster.AddressMap(), "--xds-server=" + x.Address} {
		contains(t, cluster.APILB(t, "kubeconfig", "--kubeconfig", listed, source).OK(t), down.Address)
		contains(t, cluster.APILB(t, "kubeconfig", "--kubeconfig", listed, source, "--prune", "--dry-run").Stderr, "Dropping https://"+down.Address)
	}

	contains(t, c.Operate(t, x, "undrain", down.Advertised).Stderr, "not a healthy member yet")
	if result := c.Operate(t, x, "undrain", down.Advertised, "--wait", "--timeout=1s"); result.Code != 1 || result.Stdout != "" {
		t.Errorf("undrain --wait did not wait: %+v", result)
	}
	x.AwaitStatus(t, "has read the policy", func(s *status) bool { return !s.GetLostServers()[0].GetDraining() })
	lost := c.Operate(t, x, "check")
	contains(t, lost.Stdout, "[fail] apiserver "+down.Address, "lost since", "apilb forget "+down.Advertised)
	if lost.Code != 1 {
		t.Errorf("check's exit code is %d", lost.Code)
	}
	down.Start(t)
	c.Operate(t, x, "undrain", down.Advertised, "--wait").OK(t)
	if now := must(x.Status(t))(t); server(now, down) == nil {
		t.Errorf("undrain --wait ended too soon: %v", now)
	}
}

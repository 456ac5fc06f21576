package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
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

// runningRoll is apilb roll with a command that has this process restart each server.
type runningRoll struct {
	*cluster.Process
	dir string
}

// startRoll takes flags and the names of servers.
func startRoll(t *testing.T, c *cluster.Cluster, x *cluster.XDS, args ...string) runningRoll {
	t.Helper()
	dir := cluster.Dir(t)
	return runningRoll{cluster.Spawn(t, "roll", slices.Concat(
		[]string{cluster.Program(t, programs.APILB), "roll", "--kubeconfig", c.Kubeconfig(t), "--xds-server", x.Address, "-n", x.Namespace, "--settle=2s"}, args,
		[]string{"--", "sh", "-c", `touch "$0/$APILB_SERVER"; for i in $(seq 900); do test -e "$0/$APILB_SERVER" || exit 0; sleep 0.1; done; exit 1`, dir},
	)...), dir}
}

// turn waits until the roll runs its command for a server, and lets that end after restart.
func (r runningRoll) turn(t *testing.T, s *cluster.APIServer, restart func()) {
	t.Helper()
	asked := filepath.Join(r.dir, s.Advertised)
	r.Await(t, "asks to restart "+s.Name, func() error {
		_, err := os.Stat(asked)
		return cluster.Expect(err == nil, "it says:\n%s", r.Log())
	})
	restart()
	cluster.Must(t, os.Remove(asked))
}

// ends returns the roll's output.
func (r runningRoll) ends(t *testing.T, want int) string {
	t.Helper()
	if code := r.Wait(t); code != want {
		t.Fatalf("exit code %d:\n%s", code, r.Log())
	}
	t.Log(r.Log())
	return r.Log()
}

// rollAll runs apilb roll to its end.
func rollAll(t *testing.T, c *cluster.Cluster, x *cluster.XDS) string {
	t.Helper()
	roll := startRoll(t, c, x)
	for _, s := range c.Servers {
		roll.turn(t, s, func() {
			s.Shutdown(t)
			s.Start(t)
		})
		s.AwaitReady(t)
	}
	return roll.ends(t, 0)
}

// awaitDrained waits until xds-server has exactly these servers drained.
func awaitDrained(t *testing.T, c *cluster.Cluster, x *cluster.XDS, want ...*cluster.APIServer) {
	t.Helper()
	x.AwaitStatus(t, fmt.Sprint("has ", len(want), " drained"), func(s *status) bool {
		return !slices.ContainsFunc(c.Servers, func(one *cluster.APIServer) bool { return server(s, one).GetDraining() != slices.Contains(want, one) })
	})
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
	contains(t, roll("--", "/no/such/program").Stderr, "nothing was changed")

	failed := roll(second, third, "--", "sh", "-c", `echo "doing $APILB_SERVER_HOST"; false`)
	contains(t, failed.Stdout, "doing "+strings.TrimSuffix(second, ":6443"))
	contains(t, failed.Stderr, "sh failed for "+second, second+" is left drained", "before the --: "+second+" "+third)
	awaitDrained(t, c, x, c.Servers[1])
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
	idle := roll(second, "--timeout=4s", "--", "true")
	contains(t, idle.Stderr, "is not back after 4s: still the process from before the command", second+" is left drained")
	if idle.Code != 1 || idle.Stdout != "" {
		t.Errorf("it took the old process for a new one: %+v", idle)
	}
	contains(t, c.Operate(t, x, "undrain", second).Stderr, "was drained by apilb roll as ")
	awaitDrained(t, c, x)

	interrupted := cluster.Spawn(t, "roll", append(append([]string{cluster.Program(t, programs.APILB), "roll"}, flags...), "--", "sleep", "90")...)
	interrupted.AwaitLog(t, "running sleep")
	rival := roll(third, "--", "echo", "ran")
	contains(t, rival.Stderr, "another roll is running", fmt.Sprint("pid ", interrupted.PID()))
	if rival.Code != 1 || rival.Stdout != "" {
		t.Errorf("a second roll ran beside the first: %+v", rival)
	}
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

package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/webhook"
)

// idleExec starts a command in the pod "p". What it returns checks that the command still echoes.
func idleExec(t *testing.T, config *rest.Config, k *cluster.Kubelet) (echo func() error) {
	t.Helper()
	url := podRequest(config, k, "exec").Param("command", "cat").Param("stdin", "true").Param("stdout", "true").URL()
	executor := must(remotecommand.NewWebSocketExecutor(config, http.MethodGet, url.String()))(t)
	stdin, typed := io.Pipe()
	printed, stdout := io.Pipe()
	t.Cleanup(func() { typed.Close() })
	go func() {
		err := executor.StreamWithContext(t.Context(), remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout})
		stdout.CloseWithError(err)
		stdin.Close()
	}()
	lines := bufio.NewReader(printed)
	contains(t, must(lines.ReadString('\n'))(t), "ran cat")
	return func() error {
		fmt.Fprintln(typed, "still there")
		line, err := lines.ReadString('\n')
		return cluster.Expect(line == "still there\n", "it printed %q: %v", line, err)
	}
}

func TestNothingIsCutWhenNothingHasFailed(t *testing.T) {
	c := shared(t)
	first, returning, heavy := c.Servers[0], c.Servers[1], c.Servers[2]
	x, k, namespace := c.XDS(t), webPod(t, c), webhook.Slow(t, c)
	flags := []string{"--xds-server", x.Address, "--id", c.IDFor(0, true, returning, first), "--certificate-authority", c.CAFile}
	lb, reading, passing, envoy := on(t, c, x, returning, first), c.ReadingProxy(t, flags...), cluster.Proxy(t, flags...), patientEnvoy(t, flags...)
	allPrefer := func(s *cluster.APIServer) {
		t.Helper()
		awaitPreferred(t, lb, s)
		for _, sidecar := range []*cluster.Sidecar{reading.Sidecar, passing, envoy} {
			awaitServedBy(t, c, sidecar, s)
		}
	}
	returning.Kill()
	allPrefer(first)

	writers, execs := map[string]*webhook.Writers{}, map[string]func() error{}
	for name, config := range map[string]func() *rest.Config{
		"clientlb": lb.Config, "reading": reading.Config,
		"passing": func() *rest.Config { return c.Config(passing.Address) }, "envoy": func() *rest.Config { return c.Config(envoy.Address) },
	} {
		// With four, some write is always waiting.
		var clients []kubernetes.Interface
		for range 4 {
			clients = append(clients, clientFor(config()))
		}
		writers[name], execs[name] = webhook.Write(t, namespace, clients...), idleExec(t, config(), k)
	}
	awaitRound := func() {
		t.Helper()
		want := map[string]int64{}
		for name, w := range writers {
			want[name] = w.Done.Load() + 4
		}
		for name, w := range writers {
			cluster.Eventually(t, name+" has written", func() error { return cluster.Expect(w.Done.Load() >= want[name], "not yet") })
		}
	}
	awaitRound()

	returning.Start(t)
	allPrefer(returning)
	awaitRound()
	c.Operate(t, x, "weight", heavy.Advertised, "10000").OK(t)
	allPrefer(heavy)
	awaitRound()
	for name, echo := range execs {
		err := echo()
		if err != nil {
			t.Errorf("%s: the exec was cut: %v", name, err)
		}
	}

	// The writes that can follow a change are on this server by now. Passed connections are still on the first.
	contains(t, c.Operate(t, x, "drain", heavy.Advertised, "--wait").OK(t), "drained")
	var stopping sync.WaitGroup
	for name, w := range writers {
		stopping.Go(func() {
			failures := w.Stop()
			if len(failures) > 0 {
				t.Errorf("%s: of %d writes, these failed: %v", name, w.Done.Load(), failures)
			}
		})
	}
	stopping.Wait()
}

// Nothing acknowledges what is sent to a paused machine, so a socket that was merely closed would send it again.
func TestAWriteThatASidecarGaveUpIsNotDeliveredLater(t *testing.T) {
	c := shared(t)
	x, namespace, paused := c.XDS(t), c.Namespace(t), c.Servers[1]
	clients := map[string]kubernetes.Interface{}
	for name, start := range sidecars {
		sidecar := start(t, "--xds-server", x.Address, "--id", c.IDFor(0, true, paused), "--certificate-authority", c.CAFile)
		awaitServedBy(t, c, sidecar, paused)
		for n := range 10 {
			client := clientFor(c.Config(sidecar.Address))
			must(client.CoreV1().ConfigMaps(namespace).List(t.Context(), metav1.ListOptions{}))(t)
			clients[fmt.Sprint(name, "-", n)] = client
		}
	}
	heal := cluster.BlackHole.Inject(t, paused)
	var writing sync.WaitGroup
	var failed sync.Map
	for name, client := range clients {
		writing.Go(func() {
			_, err := client.CoreV1().ConfigMaps(namespace).Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
			if err != nil {
				failed.Store(name, err)
			}
		})
	}
	writing.Wait()
	heal()
	// This outlasts the wait between two retransmissions.
	cluster.Sleep(t, 4*time.Second)
	givenUp := 0
	for name := range failed.Range {
		givenUp++
		_, err := c.Servers[0].Admin.CoreV1().ConfigMaps(namespace).Get(t.Context(), name.(string), metav1.GetOptions{})
		if !apierrors.IsNotFound(err) {
			t.Errorf("%s was delivered (%v)", name, err)
		}
	}
	if givenUp == 0 {
		t.Error("no write met the fault")
	}
	t.Logf("%d of %d writes were given up", givenUp, len(clients))
}

package main

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

func runScenarios() []scenario {
	return []scenario{{"run-kubectl", "cost", runKubectl}, {"run-watches", "memory", runWatches}}
}

// usersEnv is a workstation's, with caches that last from one command to the next.
func usersEnv(b *bench, c *cluster.Cluster) []string {
	return []string{"KUBECONFIG=" + c.Kubeconfig(b), "KUBECACHEDIR=" + cluster.Dir(b), "XDG_CACHE_HOME=" + cluster.Dir(b)}
}

// runKubectl times kubectl alone and under apilb run, in turns, so that all meet the same noise.
func runKubectl(b *bench) {
	c := b.cluster()
	x, env, program := c.XDS(b), append(os.Environ(), usersEnv(b, c)...), cluster.Program(b, programs.APILB)
	get := []string{cluster.Program(b, programs.Kubectl), "get", "namespaces"}
	const direct, alone, steered, start = "kubectl get", "through apilb run", "through apilb run, with an xds-server", "apilb version"
	ways := map[string][]string{
		direct:  get,
		alone:   append([]string{program, "run", cluster.AddressMap(), "--"}, get...),
		steered: append([]string{program, "run", "--xds-server", x.Address, "--"}, get...),
		start:   {program, "version"},
	}
	times := map[string][]float64{}
	for range 41 {
		for name, args := range ways {
			cmd := exec.CommandContext(b.Context(), args[0], args[1:]...)
			cmd.Env = env
			began := time.Now()
			out, err := cmd.CombinedOutput()
			times[name] = append(times[name], time.Since(began).Seconds()*1000)
			cluster.Must(b, cluster.Expect(err == nil, "%s: %v: %s", name, err, out))
		}
	}
	p50 := func(name string) float64 { return slices.Sorted(slices.Values(times[name]))[len(times[name])/2] }
	b.note(direct+" p50, ms", p50(direct))
	b.note(start+" p50, ms", p50(start))
	b.solo(alone+" ÷ direct", p50(alone)/p50(direct), 1.5)
	b.solo(steered+" ÷ direct", p50(steered)/p50(direct), 1.5)
}

// runWatches keeps watches open through apilb run, and sends them all some events.
func runWatches(b *bench) {
	c := b.cluster()
	namespace := c.Namespace(b)
	run := cluster.Spawn(b, "run", slices.Concat([]string{"env"}, usersEnv(b, c), []string{
		cluster.Program(b, programs.APILB), "run", cluster.AddressMap(), "--", "sh", "-c", `echo "at $KUBECONFIG now"; exec sleep 600`,
	})...)
	defer run.Stop(b)
	run.AwaitLog(b, " now")
	config, err := clientcmd.BuildConfigFromFlags("", strings.Fields(run.Log())[1])
	cluster.Must(b, err)
	config.QPS = -1
	b.note("resident when idle, MB", run.Memory(b)/1e6)
	configMaps := coreclient.NewForConfigOrDie(config).ConfigMaps(namespace)
	var watches []watch.Interface
	for range 2000 {
		w, err := configMaps.Watch(b.Context(), metav1.ListOptions{})
		cluster.Must(b, err)
		defer w.Stop()
		watches = append(watches, w)
	}
	b.note("resident with 2,000 watches, MB", run.Memory(b)/1e6)
	for range 5 {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "event-"}, Data: map[string]string{"x": strings.Repeat("x", 4000)}}
		_, err := configMaps.Create(b.Context(), object, metav1.CreateOptions{})
		cluster.Must(b, err)
		for _, w := range watches {
			e := <-w.ResultChan()
			cluster.Must(b, cluster.Expect(e.Type == watch.Added, "a watch got %+v", e))
		}
	}
	b.note("the same after five events of 4 KB, MB", run.Memory(b)/1e6)
}

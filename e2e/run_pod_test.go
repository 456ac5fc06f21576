package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/traffic"
	"github.com/apilb/apilb/e2e/webhook"
	"github.com/apilb/apilb/internal/testutil/testpki"
)

func TestRunRedirectsInClusterConfig(t *testing.T) {
	c := shared(t)
	run, creates := traffic.Start(t, c), webhook.Lingering(t, c)
	newToken := adminAccount(t, c, run.Namespace)
	// The pod's own server is dead, so only the balancer can reach the cluster.
	inPod := func(t *testing.T, v accountVolume, as ...string) []string {
		return slices.Concat([]string{"env", "-u", "KUBECONFIG", "HOME=" + cluster.Dir(t)}, v.pod(t, cluster.Address(cluster.IP(9))), as,
			[]string{cluster.Program(t, programs.APILB), "run", "--apiserver-endpoints", strings.Join(c.URLs(), ","), "--"})
	}
	volume := func(t *testing.T) accountVolume { return newAccountVolume(t, run.Namespace, newToken(), c.CA.Cert) }
	const inClusterOnly = `from kubernetes import client, config
config.load_incluster_config()
print(client.AuthenticationV1Api().create_self_subject_review({}).status.user_info.username)
print(open("/proc/self/status").read())`
	python, account := cluster.Program(t, programs.Python), "system:serviceaccount:"+run.Namespace+":operator"
	unprivileged, mayNotMount := []string{"unshare", "--map-user=1000", "--map-group=1000"}, []string{"setpriv", "--bounding-set=-sys_admin"}

	t.Run("with no capability", func(t *testing.T) {
		out := cluster.Command(t, append(inPod(t, volume(t), unprivileged...), python, "-c", inClusterOnly)...).OK(t)
		contains(t, out, account, "Uid:\t1000", "CapPrm:\t0000000000000000", "CapAmb:\t0000000000000000")
	})
	t.Run("beside a kubeconfig", func(t *testing.T) {
		line := append(volume(t).pod(t, c.Servers[0].Address), cluster.Program(t, programs.APILB), "run", "--kubeconfig", c.Kubeconfig(t), "--")
		contains(t, cluster.Command(t, slices.Concat([]string{"XDG_CACHE_HOME=" + cluster.Dir(t)}, line, []string{python, "-c", inClusterOnly})...).OK(t), account)
	})
	t.Run("kopf, whether or not it may mount", func(t *testing.T) {
		kopf := languages[slices.IndexFunc(languages, func(l language) bool { return l.program == programs.Kopf })]
		mounted := kopf.start(t, "mounted", inPod(t, volume(t)), run.Namespace, creates)
		hidden := kopf.start(t, "hidden", inPod(t, volume(t), mayNotMount...), run.Namespace, creates)
		// SIGKILL would end apilb run alone.
		defer mounted.Stop(t)
		defer hidden.Stop(t)
		awaitOperators(t, mounted, hidden)
		contains(t, hidden.Log(), "runs without $KUBERNETES_SERVICE_HOST")
		if strings.Contains(mounted.Log(), "runs without") {
			t.Errorf("it did not mount:\n%s", mounted.Log())
		}
	})
	t.Run("the files follow the kubelet's", func(t *testing.T) {
		v, temp, next := volume(t), cluster.Dir(t), testpki.NewCA("next").Cert
		const script = `cd "$0"; echo started
			for i in $(seq 900); do grep -qF "$1" ca.crt && break; sleep 0.1; done
			echo "$(cat token), $(grep -c BEGIN ca.crt) certificates"; exit 7`
		child := cluster.Spawn(t, "run", slices.Concat([]string{"env", "TMPDIR=" + temp}, inPod(t, v), []string{"sh", "-c", script, podAccountDir, strings.Split(string(next), "\n")[3]})...)
		child.AwaitLog(t, "started")
		v.project(t, run.Namespace, "the next token", slices.Concat(c.CA.Cert, next))
		if code := child.Wait(t); code != 7 {
			t.Errorf("got exit code %d", code)
		}
		contains(t, child.Log()+string(must(os.ReadFile(filepath.Join(string(v), "token")))(t)), "the next token, 3 certificates\n", "\nthe next token")
		if left := must(os.ReadDir(temp))(t); len(left) > 0 {
			t.Errorf("left behind: %v", left)
		}
	})
	t.Run("a missing program", func(t *testing.T) {
		for _, program := range []string{"/no/such/program", "no-such-program"} {
			if result := cluster.Command(t, append(inPod(t, volume(t)), program)...); result.Code != 127 || !strings.Contains(result.Stderr, program) {
				t.Errorf("got %+v", result)
			}
		}
	})
}

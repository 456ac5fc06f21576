package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

func TestRunPassesOnSignalsAndExitCodes(t *testing.T) {
	c := shared(t)
	kubeconfig, dead := c.Kubeconfig(t), cluster.Address(cluster.IP(9))
	run := func(args ...string) cluster.Result {
		return cluster.APILB(t, append([]string{"run", "--kubeconfig", kubeconfig}, args...)...)
	}
	result := run("--apiserver-endpoints", dead, "--", kubectl(t), "get", "namespace", "default")
	contains(t, result.OK(t), "Active")
	contains(t, result.Stderr, "apilb: skipping "+dead, "connection refused")

	for code, script := range map[int]string{7: "exit 7", 128 + 9: "kill -9 $$"} {
		if got := run("--", "sh", "-c", script).Code; got != code {
			t.Errorf("%q gave exit code %d, want %d", script, got, code)
		}
	}
	if got := run("--", "/no/such/program").Code; got != 127 {
		t.Errorf("a missing program gave exit code %d", got)
	}
	if result := run("--context", "missing", "--", "true"); result.Code != 1 || !strings.Contains(result.Stderr, "missing") {
		t.Errorf("an unknown context gave %+v", result)
	}
	contains(t, run("--", "env", kubectl(t), "--token", "guess", "get", "--raw", "/api").Stderr, "no credentials of its own")

	temp := cluster.Dir(t)
	child := cluster.Spawn(t, "run", "env", "TMPDIR="+temp, "KUBECACHEDIR="+cluster.Dir(t), "XDG_CACHE_HOME="+cluster.Dir(t),
		cluster.Program(t, programs.APILB), "run", "--kubeconfig", kubeconfig, "--", "sh", "-c",
		`trap 'exit 3' TERM; grep -rlF -e "$0" "$TMPDIR"; echo "found: $? $(stat -c %a "$KUBECONFIG")"; for i in $(seq 900); do sleep 0.1; done`, c.Token)
	child.AwaitLog(t, "found: ")
	contains(t, child.Log(), "found: 1 600")
	child.Signal(syscall.SIGTERM)
	if child.Wait(t) != 3 {
		t.Errorf("SIGTERM did not reach the command:\n%s", child.Log())
	}
	if left := must(os.ReadDir(temp))(t); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestRunAsAnAlias(t *testing.T) {
	c := shared(t)
	helm, cache, dead := cluster.Program(t, programs.Helm), cluster.Dir(t), "https://"+cluster.Address(cluster.IP(9))
	// Only the balancer can reach the cluster of the context "other", whose own server is dead.
	config := must(clientcmd.LoadFromFile(c.Kubeconfig(t)))(t)
	config.Clusters["other"] = config.Clusters["test"].DeepCopy()
	config.Clusters["other"].Server = dead
	config.Clusters["other"].Extensions["apilb"] = &runtime.Unknown{Raw: []byte(`{"alternateServers":["` + c.Servers[1].Address + `"]}`)}
	config.AuthInfos["account"] = &clientcmdapi.AuthInfo{Token: token(t, c, "default", "aliased")}
	config.Contexts["other"] = &clientcmdapi.Context{Cluster: "other", AuthInfo: "tester"}
	config.Contexts["account"] = &clientcmdapi.Context{Cluster: "test", AuthInfo: "account"}
	config.Contexts["anonymous"] = &clientcmdapi.Context{Cluster: "test"}
	path := cluster.File(t, "kubeconfig", must(clientcmd.Write(*config))(t))
	// As when a user has several files: a change belongs in the one that has the entry.
	first := cluster.File(t, "first", []byte("current-context: test\n"))
	run := func(args ...string) cluster.Result {
		return cluster.Command(t, slices.Concat([]string{
			"KUBECONFIG=" + first + ":" + path, "KUBECACHEDIR=" + cache, "PATH=" + filepath.Dir(kubectl(t)) + ":" + os.Getenv("PATH"),
			cluster.Program(t, programs.APILB), "run",
		}, args)...)
	}
	sh := func(script string) string { return run("--", "sh", "-ec", script).OK(t) }
	saved := func(path string) *clientcmdapi.Config { return must(clientcmd.LoadFromFile(path))(t) }

	t.Run("discovery is kept", func(t *testing.T) {
		const discovery = "/apis?timeout="
		contains(t, run("--", "kubectl", "get", "namespaces", "-v6").Stderr, discovery)
		if again := run("--", "kubectl", "get", "namespaces", "-v6"); strings.Contains(again.Stderr, discovery) || again.Code != 0 {
			t.Errorf("the second call gave %+v", again)
		}
	})
	t.Run("every context is balanced", func(t *testing.T) {
		contains(t, run("--", "kubectl", "--context", "other", "get", "namespaces").OK(t), "kube-system")
		contains(t, run("--", helm, "--kube-context", "other", "list").OK(t), "REVISION")
		contains(t, run("--", "kubectl", "--kubeconfig="+path, "--cluster", "other", "get", "namespaces").OK(t), "kube-system")
		contains(t, run("--", "kubectl", "--context", "account", "auth", "whoami").OK(t), "system:serviceaccount:default:aliased")
		contains(t, run("--", "kubectl", "--context", "anonymous", "get", "--raw", "/api").Stderr, "system:anonymous")
		contains(t, run("--context", "other", "--as", "someone", "--", "kubectl", "auth", "whoami").OK(t), "someone")
		contains(t, run("--xds-server", c.XDS(t).Address, "--", "kubectl", "get", "namespaces").OK(t), "kube-system")
	})
	t.Run("a bypass is announced", func(t *testing.T) {
		result := run("--context", "account", "--", "kubectl", "auth", "whoami", "--server", "https://"+c.Servers[0].Address)
		contains(t, result.OK(t)+result.Stderr, "default:aliased", "kubectl has --server, so it runs without the balancer")
		contains(t, run("--kubeconfig", first, "--", "kubectl", "--kubeconfig", path, "version").Stderr, "uses it without the balancer")
	})
	t.Run("a program that takes only --kubeconfig", func(t *testing.T) {
		config.CurrentContext = "other"
		scheduler := cluster.Spawn(t, "scheduler", "env", "KUBECACHEDIR="+cache, "XDG_CACHE_HOME="+cluster.Dir(t), cluster.Program(t, programs.APILB), "run", "--",
			cluster.Program(t, programs.Scheduler), "--secure-port=0", "--leader-elect-resource-namespace="+c.Namespace(t),
			"--kubeconfig", cluster.File(t, "scheduler.conf", must(clientcmd.Write(*config))(t)))
		scheduler.AwaitLog(t, "uccessfully acquired lease")
		scheduler.Stop(t)
	})
	t.Run("a change reaches the user's files", func(t *testing.T) {
		run("--", "kubectl", "config", "use-context", "account").OK(t)
		run("--", "kubectl", "config", "set-context", "--current", "--namespace", "x").OK(t)
		contains(t, saved(first).CurrentContext+" "+saved(path).Contexts["account"].Namespace, "account x")
		contains(t, run("--", "kubectl", "config", "view").OK(t), dead)

		contains(t, sh("kubectl config use-context other; kubectl config set-context --current --namespace kube-system; kubectl get roles"), "system:")
		contains(t, saved(first).CurrentContext+" "+saved(path).Contexts["other"].Namespace+" "+saved(path).Clusters["other"].Server, "other kube-system "+dead)

		// As kubectx does, this edits the one file that $KUBECONFIG names.
		sh(`sed -i 's/^current-context: .*/current-context: test/' "$KUBECONFIG"`)
		contains(t, saved(first).CurrentContext+" "+saved(path).AuthInfos["tester"].Token, "test "+c.Token)
	})
	t.Run("no credential is lost", func(t *testing.T) {
		merged := run("--", "sh", "-ec", `kubectl config view --flatten >"$0"`, path)
		contains(t, merged.OK(t)+merged.Stderr, "your own servers and credentials are back")
		emptied := run("--", "sh", "-c", `: >"$KUBECONFIG"`)
		kept := regexp.MustCompile(`take it from (\S+)/kubeconfig,`).FindStringSubmatch(emptied.Stderr)
		if kept == nil || emptied.Code != 1 {
			t.Fatalf("got %+v", emptied)
		}
		cluster.Must(t, errors.Join(os.Remove(kept[1]+"/kubeconfig"), os.RemoveAll(kept[1])))
		contains(t, saved(path).Clusters["other"].Server+" "+saved(path).AuthInfos["tester"].Token, dead+" "+c.Token)
	})
	t.Run("a kubeconfig on a pipe", func(t *testing.T) {
		for _, script := range []string{`"$0" run -- kubectl --kubeconfig <(cat "$1") get namespaces`, `"$0" run --kubeconfig <(cat "$1") -- kubectl get namespaces`} {
			contains(t, cluster.Command(t, "KUBECACHEDIR="+cache, "PATH="+filepath.Dir(kubectl(t))+":"+os.Getenv("PATH"),
				"bash", "-c", script, cluster.Program(t, programs.APILB), c.Kubeconfig(t)).OK(t), "kube-system")
		}
	})
	t.Run("the current context is gone", func(t *testing.T) {
		run("--", "kubectl", "config", "delete-context", "test").OK(t)
		contains(t, run("--", "kubectl", "--context", "other", "get", "namespaces").OK(t), "kube-system")
	})
}

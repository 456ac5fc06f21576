package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/apilb/apilb/clientlb"
	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

func TestStatusAndProbes(t *testing.T) {
	c := shared(t)
	x := c.XDS(t, "--affinity=resource", "--shutdown-delay-duration=2s")
	cluster.Balance(t, c.Config(c.Servers[0].Address), clientlb.Options{Bootstrap: x.Bootstrap, ID: "evil\x1b[2J\nline"})
	cluster.Proxy(t, "--xds-server", x.Address, "--id", "node-1")
	c.Servers[2].Hang()
	x.AwaitHealthy(t, c.Servers[:2]...)
	show := func(args ...string) string {
		return cluster.APILB(t, append([]string{"status", "--xds-server", x.Address}, args...)...).OK(t)
	}
	contains(t, show(), "SERVER", "unhealthy", "is not answered", `"evil\x1b[2J\nline"`, "node-1", "sidecars cannot see resources")
	contains(t, show("-o", "wide"), "ADDRESS", c.Servers[0].Address)
	contains(t, show("-o", "YAML"), "health: HEALTH_UNHEALTHY")
	var parsed struct{ Servers, Clients []json.RawMessage }
	if err := json.Unmarshal([]byte(show("-o", "json")), &parsed); err != nil || len(parsed.Servers) != 3 || len(parsed.Clients) != 2 {
		t.Errorf("the JSON has %d servers and %d clients (%v)", len(parsed.Servers), len(parsed.Clients), err)
	}
	watching := cluster.Spawn(t, "status", cluster.Program(t, programs.APILB), "status", "--watch", "--xds-server", x.Address)
	watching.Await(t, "shows it again", func() error { return cluster.Expect(strings.Count(watching.Log(), "SERVER") > 1, "not yet") })

	// As a kubectl plugin.
	plugins := cluster.Dir(t)
	for _, name := range []string{"kubectl-apilb", "kubectl_complete-apilb"} {
		cluster.Must(t, os.Symlink(cluster.Program(t, programs.APILB), filepath.Join(plugins, name)))
	}
	path := "PATH=" + plugins + ":" + os.Getenv("PATH")
	contains(t, cluster.Command(t, path, kubectl(t), "apilb", "drain", "--help").OK(t), "kubectl apilb drain SERVER")
	contains(t, cluster.Command(t, path, kubectl(t), "__complete", "apilb", "drain", "--xds-server", x.Address, "").OK(t), c.Servers[1].Advertised)

	get := func(path string) string { return must(fetch(http.DefaultClient, "http://"+x.Address+path))(t) }
	contains(t, get("/livez")+get("/readyz?verbose")+get("/metrics"), "200 OK ok", "[+]snapshot ok", "apilb_build_info", "apilb_xds_clients 2")
	x.Signal(syscall.SIGTERM)
	x.Await(t, "turns unready", func() error { return cluster.Expect(strings.Contains(get("/readyz"), "[-]shutdown failed"), "not yet") })
	if code := x.Wait(t); code != 0 {
		t.Errorf("exit code %d", code)
	}
}

func TestCommandsFindXDSServerThroughTheKubeconfig(t *testing.T) {
	c := shared(t)
	x := c.XDS(t)
	config := must(clientcmd.LoadFromFile(c.Kubeconfig(t)))(t)
	config.Clusters["test"].Extensions["apilb"] = &runtime.Unknown{Raw: fmt.Appendf(nil, `{"xdsBootstrap":%q}`, x.Bootstrap)}
	path := cluster.File(t, "kubeconfig", must(clientcmd.Write(*config))(t))

	contains(t, cluster.APILB(t, "status", "--kubeconfig", path).OK(t), c.Servers[2].Advertised)
	contains(t, cluster.APILB(t, "kubeconfig", "--dry-run", "--kubeconfig", path).OK(t), c.Servers[2].Address)
	if result := cluster.APILB(t, "weight", c.Servers[2].Address, "7", "--kubeconfig", path, "-n", x.Namespace); result.Code != 0 || strings.Contains(result.Stderr, "EndpointSlice") {
		t.Errorf("got %+v", result)
	}
}

func TestCheck(t *testing.T) {
	c := shared(t)
	x := c.XDS(t)
	check := func(args ...string) cluster.Result {
		return cluster.APILB(t, append([]string{"check", "--kubeconfig", c.Kubeconfig(t), "-n", x.Namespace}, args...)...)
	}
	contains(t, check("--xds-server", x.Address).OK(t), "[pass] apiserver "+c.Servers[2].Address, "[warn] xds-server has a spare replica")

	impostor := httptest.NewUnstartedServer(http.NotFoundHandler())
	impostor.TLS, impostor.Config.ErrorLog = c.CA.Config(c.CA.Issue("old", "127.0.0.1")), quietLog
	impostor.StartTLS()
	defer impostor.Close()
	dead := cluster.Address(cluster.IP(9))
	result := check("--xds-server", dead, cluster.AddressMap(), "--address-map", c.Servers[1].Advertised+"="+dead+","+c.Servers[2].Advertised+"="+impostor.Listener.Addr().String())
	contains(t, result.Stdout, "[fail] xds-server answers", "[fail] apiserver "+dead, "--address-map", "reissue its certificate")
	contains(t, check("--xds-server", x.Address, "--as", "nobody").Stdout, "RBAC denies [get list watch] on endpointslices", "deploy/base/rbac.yaml")
	if cannot := check("--kubeconfig", "/no/such/file"); result.Code != 1 || cannot.Code != 2 {
		t.Errorf("exit codes %d and %d, want 1 for a finding and 2 for not running", result.Code, cannot.Code)
	}
}

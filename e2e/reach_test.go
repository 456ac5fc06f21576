package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
)

// invocation is a command line, to which the flags that name the cluster are added.
type invocation struct {
	args []string
	want string
	code int
	// needsXDS means that only xds-server has the answer.
	needsXDS bool
}

func everyCommand(t *testing.T, c *cluster.Cluster, namespace string) []invocation {
	own, other := c.Servers[0], c.Servers[1]
	n := "--namespace=" + namespace
	return []invocation{
		{args: []string{"status"}, want: other.Advertised, needsXDS: true},
		{args: []string{"history"}, want: own.Advertised, needsXDS: true},
		{args: []string{"check", n}, want: "[pass] apiserver " + other.Address, code: 1},
		{args: []string{"weight", n, other.Advertised, "50"}, want: "weight 50"},
		{args: []string{"drain", n, other.Advertised}, want: "draining"},
		{args: []string{"undrain", n, other.Advertised}, want: "undrained"},
		{args: []string{"undrain", n, other.Advertised, "--wait"}, want: "undrained", needsXDS: true},
		{args: []string{"drain", n, own.Advertised, "--wait"}, want: "drained", needsXDS: true},
		{args: []string{"undrain", n, own.Advertised}, want: "undrained", needsXDS: true},
		{args: []string{"roll", n, "--dry-run", "--", "true"}, want: other.Advertised, needsXDS: true},
		{args: []string{"kubeconfig", "--dry-run", cluster.AddressMap()}, want: other.Address},
		{args: []string{"run", "--", kubectl(t), "get", "namespace", "default"}, want: "Active"},
		{args: []string{"run", "--", kubectl(t), "create", "-n", namespace, "-f", cluster.File(t, "new.yaml", []byte("{apiVersion: v1, kind: ConfigMap, metadata: {generateName: new-}}"))}, want: "created"},
	}
}

func TestEveryCommandIsTriedWithoutItsServer(t *testing.T) {
	// The first two are tried apart. The others use no kubeconfig's server.
	tried := []string{"register", "forget", "bootstrap", "completion", "help", "inject", "node", "proxy", "version"}
	for _, command := range everyCommand(t, shared(t), "") {
		tried = append(tried, command.args[0])
	}
	listed := regexp.MustCompile(`(?m)^  ([a-z]+)  +[A-Z]`).FindAllStringSubmatch(cluster.APILB(t, "--help").OK(t), -1)
	for _, match := range listed {
		if !slices.Contains(tried, match[1]) {
			t.Errorf("add apilb %s to everyCommand", match[1])
		}
	}
	if len(listed) < len(tried)/2 {
		t.Errorf("the help lists only %v", listed)
	}
}

// With -v, this prints how long each answer took.
func TestCommandsWorkWithoutTheKubeconfigsServer(t *testing.T) {
	for name, inject := range map[string]func(*cluster.APIServer){
		"dead": func(s *cluster.APIServer) { s.Kill() },
		"hung": func(s *cluster.APIServer) { s.Hang() },
	} {
		t.Run(name, func(t *testing.T) {
			c := shared(t)
			x, kubeconfig, apilb := c.XDS(t), c.Kubeconfig(t), cluster.Program(t, programs.APILB)
			warm := "XDG_CACHE_HOME=" + cluster.Dir(t)
			cluster.Command(t, warm, apilb, "run", "--kubeconfig", kubeconfig, cluster.AddressMap(), "--", kubectl(t), "get", "namespace", "default").OK(t)
			inject(c.Servers[0])

			// flags go after the command's name. With no cache, each command starts from nothing.
			try := func(t *testing.T, cache string, withXDS bool, flags ...string) {
				line := func(args ...string) []string {
					env := cache
					if env == "" {
						env = "XDG_CACHE_HOME=" + cluster.Dir(t)
					}
					return slices.Concat([]string{env, apilb, args[0], "--kubeconfig", kubeconfig}, flags, args[1:])
				}
				for _, command := range everyCommand(t, c, x.Namespace) {
					if command.needsXDS && !withXDS {
						continue
					}
					start := time.Now()
					result := cluster.Command(t, line(command.args...)...)
					t.Logf("%s took %v", strings.Join(slices.DeleteFunc(slices.Clone(command.args), func(arg string) bool { return strings.ContainsAny(arg, "=/:") }), " "), time.Since(start).Round(10*time.Millisecond))
					if result.Code != command.code || !strings.Contains(result.Stdout, command.want) {
						t.Errorf("%v: want %q and exit code %d, got %+v", command.args, command.want, command.code, result)
					}
				}
				namespace, start := must(c.Servers[1].Admin.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}, metav1.CreateOptions{}))(t).Name, time.Now()
				register := cluster.Spawn(t, "register", append([]string{"env"}, line("register", "-n", namespace, "--advertise-address", c.Servers[1].Address)...)...)
				register.Await(t, "has a Lease", func() error {
					leases, err := c.Servers[1].Admin.CoordinationV1().Leases(namespace).List(t.Context(), metav1.ListOptions{})
					return cluster.Expect(err == nil && len(leases.Items) == 1, "it says:\n%s", register.Log())
				})
				t.Logf("register took %v", time.Since(start).Round(10*time.Millisecond))
				register.Stop(t)
			}
			t.Run("remembered", func(t *testing.T) { try(t, warm, false, cluster.AddressMap()) })
			t.Run("named", func(t *testing.T) { try(t, "", true, "--xds-server", x.Address) })
			t.Run("default", func(t *testing.T) {
				cluster.NewLink(t, "127.0.0.1:18000", x.Address)
				try(t, "", true)
			})

			t.Run("xds-server", func(t *testing.T) {
				for how, env := range map[string]string{"a command's memory": warm, "another replica": "APILB_XDS_BOOTSTRAP=" + x.Bootstrap, "its own state": ""} {
					replica, start := x, time.Now()
					if env == "" {
						x.Stop(t)
						x.Start(t)
					} else {
						replica = &cluster.XDS{Address: cluster.Address(cluster.IP(1))}
						replica.Bootstrap = cluster.File(t, "bootstrap.json", []byte(cluster.APILB(t, "bootstrap", "client", "--xds-server", replica.Address).OK(t)))
						replica.Process = cluster.Spawn(t, "xds-server", slices.Concat([]string{"env", env}, x.Args, []string{"--listen", replica.Address})...)
					}
					replica.AwaitHealthy(t, c.Servers[1:]...)
					t.Logf("a start from %s took %v", how, time.Since(start).Round(10*time.Millisecond))
				}
			})

			x.AwaitStatus(t, "has lost the server", func(s *status) bool { return len(s.GetLostServers()) == 1 })
			start := time.Now()
			cluster.APILB(t, "forget", c.Servers[0].Advertised, "--kubeconfig", kubeconfig, "--xds-server", x.Address, "-n", x.Namespace).OK(t)
			t.Logf("forget took %v", time.Since(start).Round(10*time.Millisecond))
		})
	}
}

// An xds-server that happens to be at the default address may serve another cluster.
func TestAnUnnamedXDSServerMustProveItsCluster(t *testing.T) {
	c := shared(t)
	stranger := cluster.Address(cluster.IP(9))
	x := c.LaunchXDS(t, cluster.IP(1), c.Namespace(t), "--discovery=static", "--static-servers="+stranger)
	x.AwaitStatus(t, "has its server", func(s *status) bool { return len(s.GetServers()) == 1 })
	cluster.NewLink(t, "127.0.0.1:18000", x.Address)
	cache := cluster.Dir(t)
	result := cluster.Command(t, "XDG_CACHE_HOME="+cache, cluster.Program(t, programs.APILB), "run", "--kubeconfig", c.Kubeconfig(t), cluster.AddressMap(),
		"--", kubectl(t), "get", "namespace", "default")
	files := must(filepath.Glob(filepath.Join(cache, "apilb", "members-*.json")))(t)
	result.OK(t)
	if result.Stderr != "" || len(files) != 1 {
		t.Fatalf("got %+v, and the files %v", result, files)
	}
	remembered := string(must(os.ReadFile(files[0]))(t))
	contains(t, remembered, c.Servers[2].Advertised)
	if strings.Contains(remembered, stranger) {
		t.Errorf("it remembers the other cluster's server:\n%s", remembered)
	}
}
